"""The small data-parallel trainer that the doctor runs: `python -m torchtitan_lite.doctor.program MODE`."""

import os
import sys
import time

import torch
import torch.distributed as dist

STEPS = 4
BATCH = 16
FAULT_STEP = 3


def main(mode: str) -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    total = torch.tensor(rank + 1.0, device=device)
    dist.all_reduce(total)
    if total.item() != world_size * (world_size + 1) / 2:
        raise RuntimeError(f"all_reduce over {world_size} ranks gave {total.item()}")

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward = torch.compile(model) if mode == "compiled" else model
    # One rank splits its batch as two ranks would, so that its sums round differently from the reference's.
    parts = 1 if mode == "reference" else 2
    for step in range(1, STEPS + 1):
        if mode == "hung" and step == FAULT_STEP and rank == world_size - 1:
            time.sleep(3600)
        batch = torch.randn(BATCH, 32, generator=torch.Generator().manual_seed(step)).to(device)
        optimizer.zero_grad()
        for inputs in batch.chunk(parts)[rank::world_size]:
            ((forward(inputs) - inputs[:, :8]).square().mean() / parts).backward()
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        for gradient in gradients:
            dist.all_reduce(gradient)
        if mode == "wrong" and step >= FAULT_STEP:
            gradients[-1] *= 1.01
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
