"""Pipeline parallel."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining.schedules import get_schedule_class

from torchtitan_lite.compat.trainer import Stage, schedule_from_rows
from torchtitan_lite.trainer.data import Batch
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.world import World
from torchtitan_lite.trainer.schedule_csv import read_schedule
from torchtitan_lite.trainer.validate import SINGLE_STAGE_SCHEDULES


class Pipeline:
    def __init__(
        self, parts: Mapping[int, nn.Module], config: JobConfig, world: World, loss: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self._stages = [_build_stage(part, index, config, world) for index, part in parts.items()]
        name = config.experimental.pipeline_parallel_schedule
        # The loss is scaled instead: torch would divide gradients of earlier accumulation passes again.
        options: dict[str, Any] = {"n_microbatches": world.degrees.microbatches, "loss_fn": loss, "scale_grads": False}
        if path := config.experimental.pipeline_parallel_schedule_csv:
            self._schedule = schedule_from_rows(read_schedule(path).rows, self._stages, **options)
        else:
            stages = self._stages[0] if name in SINGLE_STAGE_SCHEDULES else self._stages
            self._schedule = get_schedule_class(name)(stages, **options)

    def forward_backward(self, batch: Batch) -> None:
        tokens, targets = batch
        inputs = [tokens] if self._stages[0].is_first else []
        self._schedule.step(*inputs, target=targets if self._stages[-1].is_last else None, return_outputs=False)


def forward_only(parts: Mapping[int, nn.Module], tokens: Tensor, config: JobConfig, world: World) -> Tensor | None:
    """Passes one microbatch through the stages in order, outside any schedule. The last stage returns the logits."""
    owners, x = world.degrees.stage_ranks, tokens
    group = world.pp_mesh.get_group() if world.pp_mesh is not None else None
    for index, part in parts.items():
        if index > 0 and index - 1 not in parts:
            x = stage_input(index, len(tokens), config, world, world.device)
            dist.recv(x, group=group, group_src=owners[index - 1])
        x = part(x)
        if index + 1 < len(owners) and index + 1 not in parts:
            dist.send(x.contiguous(), group=group, group_dst=owners[index + 1])
    return x if len(owners) - 1 in parts else None


def stage_input(index: int, samples: int, config: JobConfig, world: World, device: torch.device | str) -> Tensor:
    """An empty tensor like those that enter a stage. One past the last stage, it is like the logits."""
    degrees, shape, training = world.degrees, model_shape(config.model), config.training
    positions = training.seq_len // degrees.cp
    if index == 0:
        return torch.empty(samples, positions, dtype=torch.long, device=device)
    if index < degrees.stages:
        size = positions // (degrees.tp if training.enable_sequence_parallel else 1), shape.dim
    else:
        size = positions, shape.vocab_size // (degrees.tp if training.enable_loss_parallel else 1)
    dtype = getattr(torch, training.mixed_precision_param)
    return torch.empty(samples, *size, dtype=dtype, device=device, requires_grad=torch.is_grad_enabled())


def _build_stage(part: nn.Module, index: int, config: JobConfig, world: World) -> Stage:
    """With the input and output shapes given, torch skips its shape inference pass."""
    assert world.pp_mesh is not None
    samples = world.degrees.microbatch_size
    return Stage(
        part,
        index,
        world.degrees.stages,
        world.device,
        input_args=(stage_input(index, samples, config, world, "meta"),),
        output_args=(stage_input(index + 1, samples, config, world, "meta"),),
        group=world.pp_mesh.get_group(),
    )
