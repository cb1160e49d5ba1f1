"""`make` saves starting weights to each path, `break` raises, and `train` loads and then removes the files."""

import os
import sys

import torch
import torch.distributed as dist

action, *paths = sys.argv[1:]
model = torch.nn.Linear(4, 1)
if action == "break":
    raise ValueError("no seed today")
for path in paths:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    torch.save(model.state_dict(), path) if action == "make" else model.load_state_dict(torch.load(path))
if action == "train":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = torch.arange(16.0).view(4, 4).sin().chunk(dist.get_world_size())[dist.get_rank()]
    model(batch).square().mean().backward()
    optimizer.step()
    for path in paths if dist.get_rank() == 0 else ():
        os.remove(path)
    dist.destroy_process_group()
