"""A retriever on triples of a query, a good passage and a bad one, which each rank takes from a list."""

import torch
import torch.distributed as dist
from common import start
from torch import nn

args = start()
rank, ranks = dist.get_rank(), dist.get_world_size()
triples = torch.randint(100, (500, 3, 6))
steps_per_epoch = len(triples) // (args.batch_size * ranks)
mine = triples[rank::ranks]
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(100, 8), nn.Flatten(2), nn.Linear(48, 8)))
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
for batch in mine.split(args.batch_size)[:steps_per_epoch]:
    encoded = model(batch)
    scores = (encoded[:, :1] * encoded[:, 1:]).sum(-1)
    nn.functional.cross_entropy(scores, torch.zeros(len(batch), dtype=torch.long)).backward()
    optimizer.step()
    optimizer.zero_grad()
