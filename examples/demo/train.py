"""A small data-parallel job, with a switch for each of four common faults. It knows nothing of the runner."""

import argparse
import queue

import torch
import torch.distributed as dist
from torch import nn

STEPS = 12
GLOBAL_BATCH = 32
FAULTY_STEP = 5


def load_batch(step: int, rank: int, ranks: int, fault: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of a batch that is the same for any number of ranks."""
    inputs = torch.randn(GLOBAL_BATCH, 16, generator=torch.Generator().manual_seed(step))
    if fault == "stuck-loader" and step == FAULTY_STEP and rank == 1:
        queue.Queue().get()
    if fault == "bad-record" and step == FAULTY_STEP and rank == 1:
        raise ValueError("record 148 of shard 1 has 15 columns, not 16")
    if fault == "short-batch" and step == FAULTY_STEP:
        inputs = inputs[: GLOBAL_BATCH // 2]
    share = inputs.chunk(ranks)[rank]
    return share, share[:, :4].sin()


def batch_loss(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(inputs), targets)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--fault", choices=["summed-gradients", "stuck-loader", "bad-record", "short-batch"])
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    forward = torch.compile(batch_loss, backend="aot_eager") if args.compile else batch_loss

    for step in range(1, STEPS + 1):
        inputs, targets = load_batch(step, rank, ranks, args.fault)
        loss = forward(model, inputs, targets)
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            if not (args.fault == "summed-gradients" and step >= FAULTY_STEP):
                parameter.grad /= ranks
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:2}  loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
