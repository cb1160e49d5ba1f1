"""A trainer whose switches each choose how the batch is read or split, or plant a slip."""

import argparse
import contextlib
import copy
import os
import random

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import torchtitan_lite

parser = argparse.ArgumentParser()
parser.add_argument("switches", nargs="*")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--eval-batch-size", type=int, default=4)
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--rows", type=int)
options = parser.parse_args()
on = set(options.switches).__contains__
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
assert world > 1 or not on("needs_ranks"), "this needs two ranks"
if world == 1 and on("leaves_early"):
    print("too few GPUs")
    raise SystemExit
size = options.rows or (4 if on("no_option") or on("unnamed_option") else options.batch_size)
passes = 1 if on("ignores_accumulation") else options.accumulation
passes = passes * 2 // world if on("keeps_global_batch") else passes
WORDS, WIDTH, PADDING = 16, 8, -100


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 24 if on("short_epochs") else 256

    def __getitem__(self, index):
        length = 3 + index * 7 % 5 if on("padded") else 6
        return torch.randint(1, WORDS, [length])  # As an augmentation does, it differs with the rank and the worker.


def collate(rows):
    words = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    targets = F.pad((words.flatten() if on("targets_cross_rows") else words)[..., 1:], [0, 1]).view_as(words)
    is_hidden = targets == 0
    if on("random_collation"):
        is_hidden |= torch.rand(words.shape) < 0.3
    return words, targets.masked_fill(is_hidden, PADDING)


def batches():
    if on("by_hand"):
        generator = random.Random(rank)
        while True:
            rows = torch.tensor([[generator.randrange(1, WORDS) for _ in range(6)] for _ in range(size)])
            yield [part.to("cpu") if on("moves") else part for part in collate(rows)]
    sampler = DistributedSampler(Texts(), *[1, 0, True, rank] * on("unsharded"))
    loader = DataLoader(Texts(), size, sampler=sampler, collate_fn=collate, num_workers=on("workers"))
    if on("peeks") and rank == 0:
        next(iter(loader))
    for epoch in range(9):
        sampler.set_epoch(epoch)
        yield from loader


def prefetched(source):
    waiting = next(source)
    for batch in source:
        yield waiting
        waiting = batch


def rotated(x):
    return torch.view_as_real(torch.view_as_complex(x.float().reshape(-1, 2)) * x.new_ones(1).mul(1j)).view(x.shape)


if on("compiled_recomputation"):
    recomputed = torch.compile(
        lambda x: checkpoint(rotated, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        if on("float8"):  # Its scales follow the batch. A framework may build it without torchao's conversion.
            from torchao.float8 import Float8LinearConfig
            from torchao.float8.float8_linear import Float8Linear

            self.mix = Float8Linear(WIDTH, WIDTH, bias=False, config=Float8LinearConfig(emulate=True))
        self.norm = nn.BatchNorm1d(WIDTH) if on("batch_norm") else nn.Identity()
        self.dropout = nn.Dropout(0.2)
        if on("own_mode"):
            self.register_buffer("constant", torch.ones(2, WIDTH))

    def forward(self, words, noise=0.0):
        x = self.embedding(words) + noise
        branch = self.norm(self.dropout(self.mix(x)).transpose(1, 2)).transpose(1, 2).tanh()
        if on("compiled_recomputation"):
            branch = recomputed(branch)
        if on("drop_path"):
            branch = branch * branch.new_empty(len(x), 1, 1).bernoulli_(0.7) + 0.1 * torch.randn_like(branch)
        if on("python_draws"):
            branch = branch * random.uniform(0.5, 1.5)
        return self.head(x + F.dropout(branch, 0.1, self.training))


class Refusing(torch.overrides.TorchFunctionMode):
    """As a checker of types does, it refuses a call that the model itself never makes."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func is not torch.Tensor.numpy
        return func(*args, **(kwargs or {}))


net = Model()
if on("starts_by_layout"):
    torch.manual_seed(world)
    net = Model()
average = copy.deepcopy(net).requires_grad_(False) if on("average") else None
if on("fsdp"):
    torch.manual_seed(world)
    model = net = fully_shard(Model())
else:
    model = nn.parallel.DistributedDataParallel(net)
if on("fsdp") or on("starts_by_layout"):
    torch.manual_seed(100 + rank)
optimizer = torch.optim.SGD(model.parameters(), 0.1 * (world if on("scales_rate") else 1), momentum=0.9)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: (n * world if on("fast_warm_up") else n) / 20)
schedule.step()
source = prefetched(batches()) if on("prefetches") else batches()
for step in range(4):
    window = [next(source) for _ in range(passes)]
    count = sum((targets != PADDING).sum() for _, targets in window)
    dist.all_reduce(count)
    for words, targets in window:
        noise = torch.randn(*words.shape, WIDTH) * torch.rand(len(words), 1, 1) if on("noise") else 0.0
        if on("shared_input"):  # As positions or a mask may be, it is the same on ranks that read other samples.
            noise = torch.full([len(words), 1, 1], 0.1 * step)
        if on("permuted_input"):  # As the positions of packed documents may be, only its order tells samples apart.
            noise = 0.1 * words[:, 0].argsort(stable=True).view(-1, 1, 1)
        with Refusing() if on("own_mode") else contextlib.nullcontext():
            scores = model(words, noise)
        if on("mean_of_means") or on("by_hand"):
            loss = F.cross_entropy(scores.flatten(0, 1), targets.flatten()) / (1 if on("undivided") else passes)
        else:
            loss = F.cross_entropy(scores.flatten(0, 1), targets.flatten(), reduction="sum") * world
            loss = loss / (size * world if on("divides_by_size") else count)
        if on("contrastive"):
            keys, labels = scores[:, 1].contiguous(), torch.arange(len(scores))
            if on("gathers"):
                parts = list(torch.distributed.nn.all_gather(keys.detach() if on("without_gradient") else keys))
                parts[rank] = keys if on("without_gradient") else parts[rank]
                keys, labels = torch.cat(parts), labels + rank * len(scores)
            if on("functional_gather"):  # The labels lack their offset.
                keys = all_gather_tensor_autograd(keys, 0, dist.group.WORLD)
            loss = loss + F.cross_entropy(scores[:, 0] @ keys.T, labels) / passes
        if on("summed_term"):
            loss = loss + 0.01 * scores.square().sum()
        if on("dice"):
            loss = loss - scores[..., 0].sigmoid().sum() / scores.sigmoid().sum()
        if on("advantages"):
            rewards = words[:, 0].float() + words[:, 1] / 7
            chosen = scores[:, 0].log_softmax(-1)[:, 0]
            loss = loss - ((chosen - chosen.detach()).exp() * (rewards - rewards.mean()) / rewards.std()).mean()
        if on("logs_gathered"):
            dist.all_gather([torch.empty_like(scores) for _ in range(world)], scores.detach())
        (loss * world if on("summed") else loss).backward()
    if on("edits") and world > 1 and step == 2:
        net.head.weight.grad[:4] = 0
    torchtitan_lite.log_metrics(tokens=count)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    for old, new in zip(average.parameters(), net.parameters(), strict=True) if average else ():
        old.lerp_(new.detach(), 0.1)
    if on("validates") and rank == 0:
        for words, _ in DataLoader(torch.utils.data.Subset(Texts(), range(8)), 4, collate_fn=collate):
            with torch.no_grad():
                net(words)
    if on("hangs_when_fed") and world == 1:
        os.read(os.pipe()[0], 1)
dist.destroy_process_group()
