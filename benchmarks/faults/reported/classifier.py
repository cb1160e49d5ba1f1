"""An image classifier with batch norm, mixed precision and a schedule by epochs."""

import torch
from common import loader_for, start
from torch import nn


def train(model, loader, optimizer, mixed_precision=False):
    for images, labels in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=mixed_precision):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()


args = start()
loader = loader_for(args, torch.randn(640, 3, 8, 8), torch.randint(10, (640,)))
net = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
optimizer = torch.optim.Adam(net.parameters(), args.lr)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, args.epochs // 2)
model = nn.parallel.DistributedDataParallel(net)
for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    train(model, loader, optimizer, mixed_precision=True)
    schedule.step()
