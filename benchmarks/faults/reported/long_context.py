"""A language model whose ranks each hold a part of every sequence."""

import torch
import torch.distributed as dist
from common import start
from torch import nn
from torch.distributed.nn.functional import all_gather

VOCABULARY, WIDTH, LENGTH = 50, 16, 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.qkv = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, position_ids):
        angles = position_ids[:, None] / 10 ** torch.linspace(0, 2, WIDTH // 2)
        hidden = self.words(ids) + torch.cat([angles.sin(), angles.cos()], 1)
        query, key, value = self.qkv(hidden).chunk(3, -1)
        key, value = torch.cat(all_gather(torch.cat([key, value], -1)), 1).chunk(2, -1)
        allowed = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()[first : first + part]
        return self.head(hidden + nn.functional.scaled_dot_product_attention(query, key, value, allowed))


args = start()
part = LENGTH // dist.get_world_size()
first = dist.get_rank() * part
texts = torch.randint(VOCABULARY, (256, LENGTH + 1))
model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
for batch in texts.split(args.batch_size):
    tokens = batch[:, first : first + part + 1]
    logits = model(tokens[:, :-1], torch.arange(first, first + part))
    nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
