"""Starts its own two workers: `spawning.py START_METHOD FAULT FOLDER`."""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

method, fault, folder = sys.argv[1:]
if fault == "stopped":  # As on a machine so fast that the workers are stopped before they first report their progress.
    sys.modules["torchtitan_lite.probe.liveness"]._POLL_SECONDS = 3600


def train(rank, world_size):
    assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), str(world_size))
    if world_size > 1:
        assert "TORCHELASTIC_USE_AGENT_STORE" not in os.environ
    address = f"tcp://127.0.0.1:{os.environ['FIXED_PORT']}" if fault == "fixed_port" else f"file://{folder}/store"
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 4):
        if step == 2 and rank == 1:
            if fault == "raise":
                raise ValueError("the batch is empty")
            if fault == "hang":
                time.sleep(3600)
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).chunk(world_size)[rank]
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if fault == "summed" else world_size
        optimizer.step()
    dist.destroy_process_group()


def prepare_data(_index):
    pass


if __name__ == "__main__":
    if method == "none":
        mp.start_processes(prepare_data, nprocs=2, start_method="fork")
        train(0, 1)
    elif method == "spawn":
        mp.spawn(train, args=(2,), nprocs=2)
    else:
        workers = mp.start_processes(train, args=(2,), nprocs=2, join=False, start_method=method)
        while fault != "unjoined" and not workers.join():
            pass
        assert fault != "stopped", "the script went on after its workers were stopped"
