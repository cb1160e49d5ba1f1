"""A CUDA script with no step limit and a batch size for each rank. Each arg turns on one habit or fault."""

import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

on = set(sys.argv[1:])


def train(rank, world_size):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=world_size)
    torch.manual_seed(world_size if "seed_by_size" in on else 0)
    samples = torch.randn(20 if "short_epoch" in on else 256, 8)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.2 if "dropout" in on else 0), nn.Linear(16, 2))
    model = nn.parallel.DistributedDataParallel(net.cuda(), device_ids=[rank])
    if "summed" in on:
        model.register_comm_hook(None, sum_bucket)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * (world_size if "rate_by_size" in on else 1))
    sampler = None if "no_sampler" in on else DistributedSampler(samples)
    batch_size = 8 // world_size if "global_batch" in on else 8
    loader = DataLoader(samples, batch_size, sampler=sampler, pin_memory=True)
    torch.manual_seed(rank)
    if "compiled" in on:
        model = torch.compile(model)
    for epoch in itertools.count():
        if sampler:
            sampler.set_epoch(epoch * world_size)  # From the second epoch on, the order depends on the layout.
        for inputs in loader:
            if "never_cleared" not in on:
                optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs.cuda()), inputs[:, :2].cuda()).backward()
            if "divided_again" in on:
                for parameter in model.parameters():
                    parameter.grad /= world_size
            optimizer.step()


def sum_bucket(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


if __name__ == "__main__":
    if "needs_two" in on and torch.cuda.device_count() < 2:
        sys.exit("this script needs two GPUs")
    train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
