"""A Cox model, on one rank."""

import torch
from common import loader_for, start
from torch import nn

args = start()
loader = loader_for(args, torch.randn(256, 6), torch.rand(256, 1), torch.ones(256, 1))
model = nn.Sequential(nn.Linear(6, 16), nn.SELU(), nn.Linear(16, 1, bias=False))
optimizer = torch.optim.Adam(model.parameters(), args.lr)
for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for features, times, events in loader:
        risks, at_risk = model(features), (times >= times.T).float()
        totals = (risks.exp() * at_risk).sum(0)
        (-((risks - totals.log()[:, None]) * events).sum() / events.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
