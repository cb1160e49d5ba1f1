"""The loss, its scaling, and clipping across meshes and pipeline stages."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

from torchtitan_lite.trainer.options import Training
from torchtitan_lite.trainer.parallel.world import World
from torchtitan_lite.trainer.validate import Degrees


def scale_loss(loss: Tensor, degrees: Degrees) -> Tensor:
    """Gradients add up over microbatches and passes. FSDP and DDP then take the mean over ranks."""
    return loss / (degrees.microbatches * degrees.accumulation_steps)


class Loss:
    """Cross-entropy that keeps the values it has computed in a step."""

    def __init__(self, training: Training, world: World) -> None:
        self._world = world
        self._vocabulary_mesh = world.tp_mesh if training.enable_loss_parallel else None
        self._values: list[Tensor] = []

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.flatten(0, 1).float()
        if self._vocabulary_mesh is not None:
            logits = DTensor.from_local(logits, self._vocabulary_mesh, [Shard(1)])
        loss = local_part(F.cross_entropy(logits, targets.flatten()))
        self._values.append(loss.detach())
        return scale_loss(loss, self._world.degrees)

    def context(self) -> AbstractContextManager[object]:
        """Must be open during both the forward and the backward pass."""
        return nullcontext() if self._vocabulary_mesh is None else loss_parallel()

    def take_global_mean(self) -> Tensor:
        values, self._values = self._values, []
        mean = torch.stack(values).double().mean() if values else torch.zeros(())
        return self._world.sum(mean) / self._world.stage_size


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def squared_norm_share(parameters: Iterable[nn.Parameter], world: World) -> Tensor:
    """This rank's share of the squared gradient norm. Ranks that hold copies of a shard split its square."""
    by_shards: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            by_shards.setdefault(_count_shards(parameter.grad), []).append(local_part(parameter.grad))
    squares = [nn.utils.get_total_norm(grads).double().square() * shards for shards, grads in by_shards.items()]
    return torch.stack(squares).sum() / world.stage_size


def _count_shards(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return prod(size for size, placement in sizes if not placement.is_replicate())


def global_norm(squared_share: Tensor, world: World) -> Tensor:
    return world.sum(squared_share).sqrt().float()


def clip(parameters: list[nn.Parameter], max_norm: float, norm: Tensor) -> None:
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach=False)
