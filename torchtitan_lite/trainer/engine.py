"""One training step under any layout: the loss, the forward and backward passes, and the update."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

from torchtitan_lite.trainer.data import Batch
from torchtitan_lite.trainer.model.build import build_parts
from torchtitan_lite.trainer.optim import Updater, local_part
from torchtitan_lite.trainer.options import JobConfig, Training
from torchtitan_lite.trainer.parallel import data_parallel
from torchtitan_lite.trainer.parallel.pipeline import Pipeline, forward_only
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
        loss = self.cross_entropy(logits, targets, "mean")
        self._values.append(loss.detach())
        return scale_loss(loss, self._world.degrees)

    def cross_entropy(self, logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
        logits = logits.flatten(0, 1).float()
        if self._vocabulary_mesh is not None:
            logits = DTensor.from_local(logits, self._vocabulary_mesh, [Shard(1)])
        return local_part(F.cross_entropy(logits, targets.flatten(), reduction=reduction))

    def context(self) -> AbstractContextManager[object]:
        """Must be open during both the forward and the backward pass."""
        return nullcontext() if self._vocabulary_mesh is None else loss_parallel()

    def take_global_mean(self) -> Tensor:
        values, self._values = self._values, []
        mean = torch.stack(values).double().mean() if values else torch.zeros(())
        return self._world.sum(mean) / self._world.stage_size


class Engine:
    def __init__(self, config: JobConfig, world: World) -> None:
        self._config, self._world = config, world
        self.parts = parts = build_parts(config, world)
        parameters = {name: parameter for part in parts.values() for name, parameter in part.named_parameters()}
        self.loss = Loss(config.training, world)
        self.updater = Updater(parameters, config, world)
        self.pipeline = Pipeline(parts, config, world, self.loss) if world.degrees.pp > 1 else None
        self.model: nn.Module = next(iter(parts.values()))
        if world.degrees.dp_replicate > 1 and world.fsdp_mesh is None:
            self.model = data_parallel.replicate(self.model)

    def step(self, passes: list[Batch]) -> tuple[Tensor, Tensor, float]:
        """Returns the global mean loss, the gradient norm before clipping and the learning rate."""
        lr = self.updater.advance_schedule()
        with self.loss.context():
            for number, batch in enumerate(passes, start=1):
                self.forward_backward(batch, is_last=number == len(passes))
        grad_norm = self.updater.finish_step()
        return self.loss.take_global_mean(), grad_norm, lr

    def forward_backward(self, batch: Batch, is_last: bool) -> None:
        if self.pipeline is not None:
            self.pipeline.forward_backward(batch)
            return
        tokens, targets = batch
        with data_parallel.gradient_sync(self.model, enabled=is_last):
            self.loss(self.model(tokens), targets).backward()

    def forward(self, tokens: Tensor) -> Tensor | None:
        """The logits of one microbatch, on the ranks of the last stage. For use inside `evaluating`."""
        return forward_only(self.parts, tokens, self._config, self._world)

    @contextmanager
    def evaluating(self, dropout: bool) -> Iterator[None]:
        """Forward passes in here leave no trace in training: no gradient, random draw or recompile."""
        device = self._world.device
        same_random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
        for part in self.parts.values():
            part.train(dropout)
        with torch.no_grad(), same_random_state, torch.compiler.set_stance("force_eager"), self.loss.context():
            yield
        for part in self.parts.values():
            part.train()
            data_parallel.reshard(part)
