"""A student and its averaged teacher. Each argument plants a slip."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
rank, data = dist.get_rank(), torch.randn(10, 8, 8)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
teacher = copy.deepcopy(net).requires_grad_(False)
student = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(student.parameters(), 0.1)
for step, samples in enumerate(data[:, rank :: dist.get_world_size()]):
    loss = nn.functional.mse_loss(student(samples), teacher(samples) + samples)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if "logs_alone" in sys.argv and step == 2 and not rank:
        dist.all_reduce(loss.detach())
    if not (rank and "averages_alone" in sys.argv):
        for old, new in zip(teacher.parameters(), net.parameters(), strict=True):
            old.lerp_(new.detach(), 0.1)
dist.destroy_process_group()
