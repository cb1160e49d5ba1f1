"""Estimates a rank's peak memory by running one step on fake tensors in a fake process group.

A pipeline stage is taken to hold every microbatch at once, unless the schedule is `1F1B`.
"""

import logging
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

import torchtitan_lite
from torchtitan_lite.compat.trainer import fake_tensor_mode, fsdp_memory_tracker
from torchtitan_lite.trainer.data import split_batch
from torchtitan_lite.trainer.engine import Engine
from torchtitan_lite.trainer.monitoring import MIB
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.pipeline import stage_input
from torchtitan_lite.trainer.parallel.world import World

log = logging.getLogger(__name__)


def report_estimate(config: JobConfig, world: World) -> None:
    """With a pipeline, reports the pipeline rank that needs the most."""
    config = replace(config, training=replace(config.training, compile=False))  # Kernels need real tensors.
    ranks = range(world.rank % world.stage_size, world.degrees.world_size, world.stage_size)
    estimates = {rank: estimate_memory(config, replace(world, rank=rank)) for rank in ranks}
    rank, parts = max(estimates.items(), key=lambda estimate: estimate[1]["total"])
    total = parts.pop("total")
    log.info("Estimated peak memory of rank %d of %d: %.1f MiB", rank, world.degrees.world_size, total)
    for kind, size in parts.items():
        log.info("  %-16s %12.1f MiB", kind.replace("_", " "), size)
    metrics = {f"estimated_{kind}_mib": size for kind, size in {"peak": total, **parts}.items()}
    torchtitan_lite.log_metrics(step=None, **metrics)


def estimate_memory(config: JobConfig, world: World) -> dict[str, float]:
    """The peak in MiB, and what it is made of."""
    with fake_tensor_mode():
        engine = Engine(config, world)
        engine.updater.state()  # From the second step on, the optimizer's state exists at the peak.
        tokens = torch.zeros(world.degrees.global_batch_size, config.training.seq_len + 1, dtype=torch.uint8)
        passes = split_batch(tokens, world)[:2]  # Later passes repeat the second.
        stages = _LocalStages(engine, config, world) if world.degrees.pp > 1 else None
        tracker = fsdp_memory_tracker(stages or engine.model, engine.updater.optimizers[0])
        tracker.track_inputs(tuple(passes))
        with tracker, engine.loss.context():
            for batch in passes:
                tracker.reset_mod_stats()
                if stages:
                    stages(batch[1]).backward()
                else:
                    engine.forward_backward(batch, is_last=batch is passes[-1])
            engine.updater.finish_step()
    peak = tracker.get_tracker_snapshot("peak")[world.device]
    return {str(getattr(kind, "value", kind)).lower().replace(" ", "_"): size / MIB for kind, size in peak.items()}


class _LocalStages(nn.Module):
    """A rank's pipeline stages as one model, because torch's tracker follows one forward and one backward pass."""

    def __init__(self, engine: Engine, config: JobConfig, world: World) -> None:
        super().__init__()
        self._config, self._world, self._loss = config, world, engine.loss
        self.parts = nn.ModuleDict({str(index): part for index, part in engine.parts.items()})
        fully_shard(self, mesh=world.fsdp_mesh)

    def forward(self, targets: Tensor) -> Tensor:
        """Runs as many microbatches as the schedule may hold at once. Returns a scalar that depends on them all."""
        config, world, degrees = self._config, self._world, self._world.degrees
        is_1f1b = config.experimental.pipeline_parallel_schedule == "1F1B"
        total = torch.zeros((), device=world.device)
        for microbatch in targets.chunk(degrees.microbatches)[: degrees.pp - world.pp_rank if is_1f1b else None]:
            for name, part in self.parts.items():
                index = int(name)
                output = part(stage_input(index, len(microbatch), config, world, world.device))
                if output.shape != (expected := stage_input(index + 1, len(microbatch), config, world, "meta").shape):
                    raise RuntimeError(f"stage {index} returns shape {list(output.shape)}, not {list(expected)}")
                total = total + (self._loss(output, microbatch) if index == degrees.stages - 1 else output.sum())
        return total
