"""Trains for two steps, after doing what its first argument says."""

import os
import sys
import time
from pathlib import Path

import torch

action, *arguments = sys.argv[1:]
if action == "fail":
    raise RuntimeError("planted: " + os.environ.get("MY_API_TOKEN", "no token"))
if action == "fail-once" and not Path(arguments[0]).exists():
    Path(arguments[0]).touch()
    raise RuntimeError("planted: the first attempt")
if action == "wait-unless" and not Path(arguments[0]).exists():
    Path(arguments[1]).write_text(str(os.getpid()))
    while not Path(arguments[0]).exists():
        time.sleep(0.1)
if action == "write":
    Path(arguments[0]).write_text("written by the test")

weight = torch.nn.Parameter(torch.ones(3))
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(2):
    (weight.square().sum() * (float(arguments[0]) if action == "scale" else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
