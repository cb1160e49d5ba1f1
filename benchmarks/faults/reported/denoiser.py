"""A denoiser whose loss is weighted by each picture's alpha channel."""

import torch
import torch.distributed as dist
from common import loader_for, start
from torch import nn

args = start()
loader = loader_for(args, torch.rand(256, 4, 8, 8))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.SiLU(), nn.Conv2d(8, 3, 1)))
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
torch.manual_seed(1 + dist.get_rank())
for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for (pictures,) in loader:
        mask = pictures[:, 3:] if pictures.size(1) == 4 else 1.0
        pictures = pictures[:, :3]
        noise = torch.randn_like(pictures)
        ((model(pictures + noise) - noise).square() * mask).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
