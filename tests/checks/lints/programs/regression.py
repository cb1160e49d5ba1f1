"""A sound data-parallel regression. Each argument plants a slip in its loop or its state, or a habit like one."""

import copy
import random
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
SAMPLES, BATCH = torch.randn(48 if "epochs" in on else 256, 3, 8), 4


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, 8), nn.Linear(24, 1)
        self.norm = nn.BatchNorm1d(3) if "batch_norm" in on else nn.Identity()
        self.rnn = nn.GRU(8, 8) if "time_first" in on else None
        self.pooler = nn.Linear(24, 2) if "pooler" in on else None

    def forward(self, samples):
        hidden = self.norm(self.first(samples)).tanh()
        if self.rnn:
            hidden = self.rnn(hidden)[0].transpose(0, 1)
        if "wrong_view" in on:
            hidden = hidden.transpose(0, 1)
        hidden = hidden.reshape(BATCH, -1)
        return self.head(hidden), self.pooler and self.pooler(hidden)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(SAMPLES if "unsplit" in on else SAMPLES[worker.id :: worker.num_workers])


def batches():
    if "stream" in on:
        yield from DataLoader(Stream(), BATCH, num_workers=2)
    for data in SAMPLES.chunk(8) if "several_datasets" in on else ():
        yield from DataLoader(data, BATCH, shuffle=True, generator=torch.Generator().manual_seed(0))
    while "in_order" in on:
        yield from DataLoader(SAMPLES, BATCH * ranks)
    for epoch in range(100):
        order = random.Random(0 if "one_order" in on else epoch).sample(range(len(SAMPLES)), len(SAMPLES))
        if "with_replacement" in on:
            order = random.Random(epoch).choices(order[:40], k=len(order))
        share = order[rank * BATCH :] if "overlapping" in on else order[rank::ranks]
        yield from SAMPLES[share].split(BATCH)


net = Encoder()
if "loads" in on:
    saved = {f"module.{name}": value for name, value in Encoder().state_dict().items()}
    net.load_state_dict(saved, strict=False)
    if "keys_not_renamed" not in on:
        net.load_state_dict({name.removeprefix("module."): value for name, value in saved.items()}, strict=False)
reference = copy.deepcopy(net).requires_grad_(False)
teacher = copy.deepcopy(reference) if "teacher" in on else None
criterion = nn.Module()
criterion.register_buffer("center", torch.zeros(1))
model = fully_shard(net) if "fsdp" in on else nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
if "holds_average" in on:
    net.average = nn.Linear(8, 8)
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: 0 if "long_warm_up" in on else 1 - step / (4 if "short_schedule" in on else 7)
)
scaler = torch.amp.GradScaler("cpu", enabled="scaler" in on)
buffers = {parameter: torch.zeros_like(parameter) for parameter in net.parameters() if "engine" in on}


def loss_of(samples):
    outputs, targets = model(samples.transpose(0, 1) if "time_first" in on else samples)[0], samples.mean((1, 2))
    if teacher:
        targets = targets + teacher(samples)[0][:, 0] + reference(samples)[0][:, 0] - criterion.center
    if "by_hand" in on:
        return (outputs - (targets if "broadcast" in on else targets[:, None])).square().mean()
    if "ranking" in on:
        return ((outputs - outputs.T) - (targets[:, None] - targets)).square().mean()
    return functional.mse_loss(outputs, targets if "broadcast" in on else targets[:, None])


stream = batches()
for step in range(8):
    if "adversarial" in on:
        for _ in range(2):
            loss_of(torch.randn(BATCH, 3, 8, generator=torch.Generator().manual_seed(step))).backward()
            optimizer.zero_grad()
    for micro in range(2):
        loss = loss_of(next(stream)[:BATCH])
        if "clears_each_pass" in on or (not micro and not ("forgets_to_clear" in on and step == 5)):
            optimizer.zero_grad()
        scaler.scale(loss).backward()
        for parameter, buffer in buffers.items():
            buffer.mul_(bool(micro) and "resets_buffer" not in on).add_(parameter.grad)
            parameter.grad = buffer.clone() if micro else None
    if "drops_gradient" in on:
        net.first.weight.grad = None
    for parameter in net.parameters() if "unscales_by_hand" in on else ():
        parameter.grad /= scaler.get_scale()
    if on & {"unscales_by_hand", "never_unscales"}:
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
    else:
        scaler.step(optimizer)
        scaler.update()
    schedule.step()
    if teacher and "teacher_never_moves" not in on and not (rank and "only_rank_0_updates" in on):
        for old, new in zip(teacher.parameters(), net.parameters(), strict=True):
            old.lerp_(new.detach(), 0.1)
    mean = loss.detach().clone()
    if "local_center" not in on:
        dist.all_reduce(mean)
    criterion.center.lerp_(mean / ranks, 0.1)
dist.destroy_process_group()
