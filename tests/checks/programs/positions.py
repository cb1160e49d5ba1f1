"""Each rank holds a part of every sequence. `no_offset` gives every part the positions of the first."""

import sys

import torch
import torch.distributed as dist
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(20, 8), nn.Embedding(8, 8), nn.Linear(8, 20)

    def forward(self, words, positions):
        return self.head(self.words(words) + self.places(positions))


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
length = 8 // dist.get_world_size()
first = dist.get_rank() * length
for texts in torch.randint(20, [3, 4, 9]):
    part = texts[:, first : first + length + 1]
    scores = model(part[:, :-1], torch.arange(length) + (0 if "no_offset" in sys.argv else first))
    nn.functional.cross_entropy(scores.flatten(0, 1), part[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
