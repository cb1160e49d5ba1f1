"""Gradient norms and clipping across meshes and stages, the optimizers, and the learning-rate schedule."""

from collections.abc import Iterable
from math import prod

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan_lite.compat.trainer import update_local_shards
from torchtitan_lite.trainer.options import JobConfig, Training
from torchtitan_lite.trainer.parallel import tensor
from torchtitan_lite.trainer.parallel.world import World

MOMENTS = ("exp_avg", "exp_avg_sq")


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def squared_norm_share(parameters: Iterable[nn.Parameter], world: World) -> Tensor:
    """This rank's share of the squared gradient norm. A shard's square is divided among its replicas."""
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


def lr_factor(step: int, training: Training) -> float:
    """Linear warm-up, then linear decay that reaches zero just after the last step."""
    if step <= training.warmup_steps:
        return step / training.warmup_steps
    return 1 - (step - training.warmup_steps) / (training.steps - training.warmup_steps + 1)


def build_optimizer(parameters: list[nn.Parameter], config: JobConfig) -> torch.optim.Optimizer:
    settings = config.optimizer
    kind, decay = (torch.optim.AdamW, 0.1) if settings.name == "AdamW" else (torch.optim.Adam, 0.0)
    foreach = parameters[0].is_cuda and not settings.fused if settings.foreach is None else settings.foreach
    # One fused or foreach call cannot span two meshes, and the experts have their own.
    by_mesh: dict[object, list[nn.Parameter]] = {}
    for parameter in parameters:
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    groups = [{"params": group} for group in by_mesh.values()]
    optimizer = kind(groups, settings.lr, betas=(0.9, 0.95), weight_decay=decay, fused=settings.fused, foreach=foreach)
    # On a small model, DTensor's dispatch costs more than the update. An implementation that is named runs through it.
    if settings.foreach is None and not settings.fused:
        update_local_shards(optimizer)
    return optimizer


class Updater:
    """Turns gradients into new weights: after the backward pass, or parameter by parameter inside it."""

    def __init__(self, parameters: dict[str, nn.Parameter], config: JobConfig, world: World) -> None:
        self.parameters = parameters
        self.schedule_position = 0
        self._config = config
        self._world = world
        self._early_squares: list[Tensor] = []
        if config.optimizer.early_step_in_backward:
            self._optimizer_of = {p: build_optimizer([p], config) for p in parameters.values()}
            for parameter in parameters.values():
                parameter.register_post_accumulate_grad_hook(self._step_early)
        else:
            self._optimizer_of = dict.fromkeys(parameters.values(), build_optimizer([*parameters.values()], config))
        self.optimizers = list(dict.fromkeys(self._optimizer_of.values()))

    def advance_schedule(self) -> float:
        self.schedule_position += 1
        lr = self._config.optimizer.lr * lr_factor(self.schedule_position, self._config.training)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
        return lr

    def finish_step(self) -> Tensor:
        """Returns the global gradient norm before clipping."""
        if self._config.optimizer.early_step_in_backward:
            squares, self._early_squares = self._early_squares, []
            return global_norm(torch.stack(squares).sum(), self._world)
        parameters = list(self.parameters.values())
        if self._world.tp_mesh is not None and self._world.fsdp_mesh is None:
            tensor.reduce_partial_gradients(parameters)
        norm = global_norm(squared_norm_share(parameters, self._world), self._world)
        if self._config.training.max_norm > 0:
            clip(parameters, self._config.training.max_norm, norm)
        self.optimizers[0].step()
        self.optimizers[0].zero_grad()
        return norm

    def _step_early(self, parameter: nn.Parameter) -> None:
        self._early_squares.append(squared_norm_share([parameter], self._world))
        self._optimizer_of[parameter].step()
        parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """The optimizers' live tensors, keyed by parameter name, so that stages never collide and any layout loads."""
        tensors = {}
        for name, parameter in self.parameters.items():
            state = self._optimizer_of[parameter].state[parameter]
            if not state:
                device = parameter.device if self._config.optimizer.fused else "cpu"
                state["step"] = torch.tensor(0.0, device=device)
                state.update({moment: torch.zeros_like(parameter) for moment in MOMENTS})
            tensors.update({f"optimizer.{name}.{key}": value for key, value in state.items()})
        return tensors
