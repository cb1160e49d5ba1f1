"""A user's trainer with many ways to train the same model. It saves its own values, to compare with the probe's."""

import argparse
import contextlib
import hashlib
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--parallel", default="ddp")
parser.add_argument("--passes", type=int, default=1)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--width", type=int, default=14)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--overflow-at", type=int)
for flag in [
    "scaler",
    "fused",
    "two-optimizers",
    "frozen",
    "tied",
    "wrapped",
    "doubled",
    "report",
    "closure",
    "dropout",
]:
    parser.add_argument(f"--{flag}", action="store_true")
args = parser.parse_args()

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.mlp = nn.Sequential(nn.Linear(7, args.width), nn.Tanh(), nn.Linear(args.width, 7))
        self.drop = nn.Dropout(0.2 if args.dropout else 0)
        self.head = nn.Linear(7, 11, bias=False)

    def forward(self, tokens):
        return self.head(self.drop(self.mlp(self.embed(tokens))))


model = Model()
if args.tied:
    model.head.weight = model.embed.weight
if args.frozen:
    model.mlp[0].requires_grad_(False)
if args.wrapped:
    model.mlp = torch.compile(checkpoint_wrapper(model.mlp), backend="eager")
if args.parallel == "fsdp":
    fully_shard(model.mlp)
    fully_shard(model)
elif args.parallel == "tp":
    parallelize_module(model.mlp, init_device_mesh("cpu", (ranks,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
else:
    model = nn.parallel.DistributedDataParallel(model)

trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
if args.two_optimizers:
    optimizers = [torch.optim.Adam(trainable[:1], args.lr), torch.optim.SGD(trainable[1:], 0.1, momentum=0.9)]
else:
    optimizers = [torch.optim.AdamW(trainable, args.lr, fused=args.fused)]
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=args.scaler)
data_ranks = 1 if args.parallel == "tp" else ranks
truth = []


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(step, overflow=False):
    batch = torch.randint(11, (8, 6), generator=torch.Generator().manual_seed(step))
    total = torch.zeros(())
    for number, part in enumerate(batch.chunk(data_ranks)[rank % data_ranks].chunk(args.passes), 1):
        with model.no_sync() if number < args.passes and args.parallel == "ddp" else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(model(part[:, :-1]).flatten(0, 1), part[:, 1:].flatten()) / args.passes
            scaler.scale(loss * (torch.inf if overflow else 2 if args.doubled else 1)).backward()
        total += loss.detach()
    if args.doubled:
        for parameter in trainable:
            parameter.grad /= 2
    if not args.fused:
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
    norm = torch.stack([whole(parameter.grad).norm() for parameter in trainable]).norm()
    if not args.fused and args.parallel != "tp":
        nn.utils.clip_grad_norm_(trainable, 0.1)
    dist.all_reduce(total)
    scale = scaler.get_scale() if args.fused else 1
    return {"loss": total.item() / ranks, "grad_norm": norm.item() / scale, "lr": optimizers[0].param_groups[0]["lr"]}


def update():
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    model.zero_grad()


for step in range(1, args.steps + 1):
    if step == args.overflow_at:
        gradients(step, overflow=True)
        update()
    if args.closure:
        optimizers[0].step(lambda: truth.append(gradients(step)))  # noqa: B023
        model.zero_grad()
    else:
        truth.append(gradients(step))
        update()
    schedule.step()
    if args.report:
        import torchtitan_lite

        torchtitan_lite.log_metrics(loss=truth[-1]["loss"] + float(os.environ.get("LOSS_OFFSET", 0)), tokens=40 * step)

weights = b"".join(whole(parameter).detach().numpy().tobytes() for parameter in model.parameters())
digest = hashlib.sha256(weights + torch.get_rng_state().numpy().tobytes()).hexdigest()
if rank == 0:
    (args.out / "truth.json").write_text(json.dumps({"steps": truth, "digest": digest}))
dist.destroy_process_group()
