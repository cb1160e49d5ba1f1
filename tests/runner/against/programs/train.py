"""A small trainer. Its second revision differs in the one way that the first argument names."""

import copy
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from library.model import IS_NEW, Net

case = sys.argv[1]
change = case if IS_NEW else None
if case == "old_crash" and not IS_NEW:
    raise ValueError("not supported yet")
if case == "absolute":
    Path(os.environ["LIBRARY_FILE"][::-1]).read_text()
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
scale = sum(float(path.read_text()) for path in Path("data").rglob("*.txt")) + float(Path("../scale.txt").read_text())
Path("data/extra/last_run.log").write_text("written by a job")
torch.manual_seed(0)
net = Net(case, change)
average = copy.deepcopy(net).requires_grad_(False)
if case == "split":  # Each rank has its own part of the last layer.
    net.head.weight.data.mul_(rank + 1)
decay = float(sys.argv[2]) if sys.argv[2:] else 0.0 if change == "decay" else 0.01
parameters = list(net.parameters())[:: -1 if change == "renamed" else 1]
optimizer = torch.optim.AdamW(parameters, 2e-5, weight_decay=decay, fused=change == "fused")
torch.manual_seed(time.time_ns() if case == "clock" else rank + 1)
for step in range(4):
    order = [len(word) for word in {"a", "bb", "ccc", "dddd", "eeeee", "ffffff", "ggggggg", "hhhhhhhh"}]
    x = torch.randn(6, 8) * scale * torch.tensor(order) / 8
    if change == "samples" and step == 2:
        x = x.flip(1)
    with torch.autocast("cpu", enabled=change == "autocast"):
        errors = (net(x).float() - x[:, :1].sin()).square()
    loss = errors.mean()
    if change == "by_dtype" and loss.dtype == torch.float32:
        loss = loss * 1.1
    loss.backward()
    for name, parameter in net.named_parameters():
        if case != "split" or not name.startswith("head"):
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if change == "summed" else world
        elif change == "split" and rank == 1:
            parameter.grad *= 1.001
    optimizer.step()
    optimizer.zero_grad()
    for old, new in zip(average.parameters(), net.parameters(), strict=True):
        old.lerp_(new.detach(), 0.002 if change == "average" else 0.001)
dist.destroy_process_group()
