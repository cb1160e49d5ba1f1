import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    batch = torch.randn(8, 4).chunk(ranks)[rank]
    (model(batch).square().mean() * float(sys.argv[1])).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
