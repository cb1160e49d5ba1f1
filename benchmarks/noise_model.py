"""A correct DDP script with a choice of model, precision, optimizer and rate. `benchmarks.noise` and tests run it."""

import argparse

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

MODELS = {
    "relu": lambda: [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)],
    "smooth": lambda: [nn.Linear(64, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 10)],
    "convolution": lambda: [
        *(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)),
    ],
    "dropout": lambda: [nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)],
    "batch_norm": lambda: [nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)],
}

parser = argparse.ArgumentParser()
parser.add_argument("model", choices=MODELS)
parser.add_argument("--precision", default="float32")
parser.add_argument("--optimizer", default="AdamW")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--by-hand", action="store_true", help="the same batches as DDP, with other rounding")
parser.add_argument("--plant", default="", help="for tests: a statement that runs before each update")
parser.add_argument("--tie", nargs=2, type=int, metavar=("STEP", "SIGN"), help="for tests: one input of a ReLU at 0")
parser.add_argument("--narrow", action="store_true", help="for tests: a parameter that stays in float32")
args = parser.parse_args()

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(args.seed)
net = nn.Sequential(*MODELS[args.model]())
if args.narrow:
    net.constant = nn.Parameter(torch.from_numpy(np.ones(1, np.float32)), requires_grad=False)
model = net if args.by_hand else nn.parallel.DistributedDataParallel(net)
options = {"momentum": 0.9} if args.optimizer == "SGD" else {}
optimizer = getattr(torch.optim, args.optimizer)(net.parameters(), lr=args.lr, **options)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=args.precision == "float16")


def put_next_to_zero(_module: nn.Module, _inputs: object, output: torch.Tensor) -> None:
    if step == args.tie[0]:
        # As rounding would: in float64 the error is too small to change the sign.
        output.data[0, 0] = 1e-10 + args.tie[1] * 0.01 * torch.finfo(output.dtype).eps


if args.tie:
    net[0].register_forward_hook(put_next_to_zero)
data = torch.Generator().manual_seed(args.seed)
teacher = torch.randn(64, 10, generator=data)
for step in range(1, args.steps + 1):
    batch = torch.randn(48, 64, generator=data)[rank::ranks]
    with torch.autocast("cpu", getattr(torch, args.precision), enabled=args.precision != "float32"):
        logits = model(batch)
    loss = nn.functional.cross_entropy(logits.float(), (batch @ teacher).argmax(1))
    if args.by_hand:
        # Scaling by a number that is no power of two makes every operator of the backward pass round differently.
        scaler.scale(loss * 0.7).backward()
        for parameter in filter(lambda parameter: parameter.requires_grad, net.parameters()):
            dist.all_reduce(parameter.grad.div_(0.7 * ranks))
    else:
        scaler.scale(loss).backward()
    if args.plant:
        exec(args.plant, {"step": step, "net": net, "optimizer": optimizer, "torch": torch})
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
dist.destroy_process_group()
