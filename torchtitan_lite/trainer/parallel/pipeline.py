"""Pipeline parallel."""

from collections.abc import Callable
from typing import Any

import torch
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
        self, parts: dict[int, nn.Module], config: JobConfig, world: World, loss: Callable[[Tensor, Tensor], Tensor]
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


def _build_stage(part: nn.Module, index: int, config: JobConfig, world: World) -> Stage:
    """With the input and output shapes given, torch skips its shape inference pass."""
    assert world.pp_mesh is not None
    degrees, shape, training = world.degrees, model_shape(config.model), config.training
    samples, positions = degrees.batch_size // degrees.microbatches, training.seq_len // degrees.cp

    def activations(*size: int) -> Tensor:
        dtype = getattr(torch, training.mixed_precision_param)
        return torch.empty(samples, *size, dtype=dtype, device="meta", requires_grad=True)

    tokens = torch.empty(samples, positions, dtype=torch.long, device="meta")
    hidden = activations(positions // degrees.tp, shape.dim)
    logits = activations(positions, shape.vocab_size // (degrees.tp if training.enable_loss_parallel else 1))
    return Stage(
        part,
        index,
        degrees.stages,
        world.device,
        input_args=(tokens if index == 0 else hidden,),
        output_args=(logits if index == degrees.stages - 1 else hidden,),
        group=world.pp_mesh.get_group(),
    )
