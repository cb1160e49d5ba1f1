"""Two tasks in a row, each with its own head, an auxiliary loss and a schedule by steps."""

import torch
from common import loader_for, start
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads, self.decoder = nn.Linear(12, 16), nn.Linear(16, 6), nn.Linear(16, 12)

    def forward(self, features, task):
        hidden = self.body(features).tanh()
        return self.heads(hidden).chunk(2, 1)[task], self.decoder(hidden)


args = start()
loaders = [loader_for(args, torch.randn(48, 12), torch.randint(3, (48,))) for _ in range(2)]
model = nn.parallel.DistributedDataParallel(Net(), find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
steps = args.epochs * sum(map(len, loaders))
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
for task, loader in enumerate(loaders):
    for epoch in range(args.epochs):
        loader.sampler.set_epoch(epoch)
        for features, labels in loader:
            logits, decoded = model(features, task)
            loss = nn.functional.mse_loss(decoded, features)
            loss = loss + nn.functional.cross_entropy(logits, labels)
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
