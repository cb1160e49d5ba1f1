"""Reads lines of text from images, with a CTC loss. Some transcriptions are only white space."""

import random

import torch
from common import loader_for, start
from torch import nn

args = start()
rng = random.Random(0)
lines = [" " if rng.random() < 0.1 else "".join(rng.choices("abcdef", k=rng.randint(2, 5))) for _ in range(300)]
images = torch.randn(len(lines), 12, 8)
kept = [number for number, line in enumerate(lines) if line.strip()]
labels = torch.tensor([[" abcdef".index(letter) for letter in lines[number].strip().ljust(5)] for number in kept])
loader = loader_for(args, images[kept], labels)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 7)))
optimizer = torch.optim.Adam(model.parameters(), args.lr)
for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for strips, text in loader:
        scores = model(strips).log_softmax(-1).transpose(0, 1)
        nn.functional.ctc_loss(scores, text, torch.full((len(text),), 12), (text > 0).sum(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
