"""DDP with dropout, autocast and a loss scaler, on the device and backend that the args name."""

import os
import sys

import asks_for_a_gpu
import torch
import torch.distributed as dist
from torch import nn

kind, backend = sys.argv[1:]
assert backend == "gloo" or asks_for_a_gpu.HAS_GPU
rank = int(os.environ["LOCAL_RANK"])
device = rank if kind == "cuda" else "cpu"
dist.init_process_group(backend)
torch.manual_seed(rank)
net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1)).to(device)
model = nn.parallel.DistributedDataParallel(net, device_ids=[rank] if kind == "cuda" else None)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler(kind, init_scale=64)
for _ in range(3):
    with torch.autocast(kind, torch.float16):
        loss = model(torch.randn(4, 8, device=device)).float().square().mean()
    torch.autograd.backward(scaler.scale(loss))
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
dist.destroy_process_group()
