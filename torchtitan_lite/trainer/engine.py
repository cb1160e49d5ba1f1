"""One training step under any layout."""

from torch import Tensor, nn

from torchtitan_lite.trainer.build import build_parts
from torchtitan_lite.trainer.data import Batch
from torchtitan_lite.trainer.gradients import Loss
from torchtitan_lite.trainer.optim import Updater
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel import data_parallel
from torchtitan_lite.trainer.parallel.pipeline import Pipeline
from torchtitan_lite.trainer.parallel.world import World


class Engine:
    def __init__(self, config: JobConfig, world: World) -> None:
        parts = build_parts(config, world)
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
