"""A script for the CPU that leaves choices to torch. Each arg turns on one habit or fault."""

import sys

import torch
import torch.distributed as dist
from torch import nn

on = set(sys.argv[1:])
device = "cuda" if "asks" in on and torch.cuda.is_available() else "cpu"
dist.init_process_group(None if "default_backend" in on else "nccl" if "nccl" in on else "gloo")
torch.manual_seed(0)
model = nn.Linear(8, 8)
if "default_mesh" in on:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
else:
    model = nn.parallel.DistributedDataParallel(model.cuda() if "hard_coded" in on else model.to(device))
if "cuda_graph" in on:
    torch.cuda.CUDAGraph()
if "cuda_operator" in on:
    torch.ops.aten._cudnn_init_dropout_state(0.5, True, 1, dtype=torch.uint8, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    inputs = torch.randn(8, 8).chunk(dist.get_world_size())[dist.get_rank()]
    optimizer.zero_grad()
    (model(inputs.to(device)) - inputs).square().mean().backward()  # On a GPU, the targets are on the wrong device.
    optimizer.step()
dist.destroy_process_group()
