"""Trains on GPUs. Each arg turns on one habit or fault."""

import os
import sys
from pathlib import Path

import asks_for_a_gpu
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.flop_counter import FlopCounterMode

on = set(sys.argv[2:])
assert asks_for_a_gpu.HAS_GPU
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank)
if "no_set_device" not in on:
    torch.cuda.set_device(device)
dist.init_process_group("nccl")
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16, bias=False), nn.Linear(16, 8)
        self.norm = nn.SyncBatchNorm(16) if "sync_norm" in on else nn.Identity()
        self.dropout = nn.Dropout(0.2 if "dropout" in on else 0)

    def forward(self, x):
        x = self.dropout(self.norm(self.first(x)).tanh())
        return self.last(x + torch.randn(x.shape).to(device) if "cpu_noise" in on else x)


net = Net().to(device)
if "fsdp1_under_two_names" in on:
    net.first = FullyShardedDataParallel(net.first)
    net.aliases = nn.ModuleList([net.first])
    model = FullyShardedDataParallel(net)
else:
    model = fully_shard(net) if "fsdp" in on else nn.parallel.DistributedDataParallel(net, device_ids=[rank])
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler(init_scale=64, enabled="amp" in on)
torch.manual_seed(1 + rank)
checkpoint, start = Path(sys.argv[1], f"{rank}.pt"), 0
if checkpoint.exists():
    start, weights, moments, random_state = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    if "loses_random_state" not in on:
        torch.cuda.set_rng_state(random_state, device)

if "counts_flops" in on:
    with torch.device("meta"), FlopCounterMode(display=False):
        Net()(torch.ones(2, 8)).sum().backward()

for step in range(start, 4):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))[rank::world]
    x = (x if "batch_on_cpu" in on else x.to(device)).requires_grad_("penalty" in on)
    with torch.autocast("cuda", enabled="amp" in on):
        output = (net if "batch_on_cpu" in on else model)(x)
        loss = nn.functional.mse_loss(output, x.detach())
    if "penalty" in on:
        loss = loss + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    if isinstance(model, FullyShardedDataParallel):
        model.clip_grad_norm_(0.1)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    scaler.step(optimizer)
    scaler.update()
    if "never_cleared" not in on:
        optimizer.zero_grad()
    if "saves" in on:
        torch.save([step + 1, model.state_dict(), optimizer.state_dict(), torch.cuda.get_rng_state(device)], checkpoint)
dist.destroy_process_group()
