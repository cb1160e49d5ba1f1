"""Trains a transformer of 1.8 million parameters, and writes its median step time into the file that it is given."""

import sys
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn

torch.manual_seed(0)
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(192, 4, 768, 0.0, batch_first=True), num_layers=4)
optimizer = torch.optim.AdamW(model.parameters())
inputs = torch.randn(8, 96, 192)
seconds = []
for _ in range(40):
    start = time.perf_counter()
    (model(inputs) - inputs).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.perf_counter() - start)
Path(sys.argv[1]).write_text(str(median(seconds)))
