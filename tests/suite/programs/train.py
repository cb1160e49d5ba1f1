"""Three data-parallel steps. With both --bucket and --overlap, the gradients are not divided by the ranks."""

import argparse

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--bucket", type=int, default=0)
parser.add_argument("--overlap", action="store_true")
parser.add_argument("--data-seed", type=int, default=0)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--crash", action="store_true")
parser.add_argument("--note", nargs="*", action="append")
args = parser.parse_args()

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
torch.manual_seed(args.data_seed)
for _ in range(3):
    model(torch.randn(12, 4).chunk(ranks)[rank]).square().mean().backward()
    if args.crash and rank == ranks - 1:
        raise ValueError(f"shard {rank} is damaged")
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= 1 if args.bucket and args.overlap else ranks
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
