"""Prints what it was started with, and trains. `SIZE` in the environment is the width of its layer."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
text = sys.stdin.read(200_000)
print("started with", __spec__ and __spec__.name, sys.argv[1:], len(text), text[-4:].strip())
torch.manual_seed(0)
width = int(os.environ.get("SIZE", 4))
model = nn.parallel.DistributedDataParallel(nn.Linear(width, width))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
time.sleep(float(os.environ.get("PAUSE", 0)))
torch.manual_seed(dist.get_rank())
while True:
    model(torch.randn(4, width)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
