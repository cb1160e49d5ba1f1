"""Residual MLP blocks under FSDP2 and tensor parallel, with distributed checkpoints."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torchtitan_lite import log_metrics

WIDTH = 32
GLOBAL_BATCH = 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.silu(self.up(self.norm(x))))


def build_model(mesh: DeviceMesh) -> nn.Module:
    # The weights are drawn whole and sharded afterwards, so they do not depend on the layout.
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    for block in model:
        if mesh["tp"].size() > 1:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    return model


def batch_of(step: int, mesh: DeviceMesh) -> torch.Tensor:
    """The ranks of one tensor-parallel group get the same share."""
    whole = torch.randn(GLOBAL_BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    return whole.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()].to(mesh.device_type)


def training_state(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--tp", type=int, default=1, help="the tensor-parallel degree; FSDP takes the other ranks")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--save", type=Path, metavar="DIR")
    parser.add_argument("--load", type=Path, metavar="DIR")
    args = parser.parse_args()

    shape = (int(os.environ["WORLD_SIZE"]) // args.tp, args.tp)
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", shape, mesh_dim_names=("dp", "tp"))
    model = build_model(mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    first = 1
    if args.load:
        state = training_state(model, optimizer, 0)
        dcp.load(state, checkpoint_id=args.load)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        first = state["step"] + 1

    for step in range(first, args.steps + 1):
        inputs = batch_of(step, mesh)
        loss = nn.functional.mse_loss(model(inputs), inputs.roll(1, dims=1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # Optional. The runner averages it over the ranks, and then holds the loss to a tolerance too.
        log_metrics(loss=loss, step=step)

    if args.save:
        dcp.save(training_state(model, optimizer, args.steps), checkpoint_id=args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
