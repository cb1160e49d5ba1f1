"""A sound DDP job whose gloo workers get a core only when nothing else wants it, as on a busy machine."""

import os
from pathlib import Path

import torch
import torch.distributed as dist


def main():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters())
    cores = sorted(os.sched_getaffinity(0))
    for task in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(task.name), {cores[dist.get_rank() % len(cores)]})
        if "gloo_runloop" in (task / "comm").read_text():
            os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.ones(2) + dist.get_rank()).sum().backward()
        optimizer.step()
    dist.destroy_process_group()


main()
