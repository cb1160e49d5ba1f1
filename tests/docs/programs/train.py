"""The `train.py` that samples in the docs name. It trains the same on 1, 2 or 4 ranks, and ignores unknown args."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

GLOBAL_BATCH = 16

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--steps", "--stop-after", type=int, default=8)
parser.add_argument("--save", type=Path, help="the folder to save to after every step")
parser.add_argument("--load", "--resume", type=Path, help="the folder to resume from")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--sample", type=Path, help="code to run after every step, with this script's variables")
args, _ = parser.parse_known_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
mse_loss = torch.compile(nn.functional.mse_loss, backend="eager") if args.compile else nn.functional.mse_loss

done = 0
if args.load:
    done, weights, optimizer_state = torch.load(args.load / "state.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(optimizer_state)

for step in range(done + 1, args.steps + 1):
    inputs = torch.randn(GLOBAL_BATCH, 8, generator=torch.Generator().manual_seed(step)).chunk(world_size)[rank]
    loss = mse_loss(model(inputs), inputs[:, :2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if args.save and rank == 0:
        args.save.mkdir(parents=True, exist_ok=True)
        torch.save((step, model.state_dict(), optimizer.state_dict()), args.save / "state.pt")
    global_loss, seen = loss.detach() / world_size, step * GLOBAL_BATCH
    dist.all_reduce(global_loss)
    if args.sample:
        exec(compile(args.sample.read_text(), args.sample, "exec"), dict(globals()))
dist.destroy_process_group()
