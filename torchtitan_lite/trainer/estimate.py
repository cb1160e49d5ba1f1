"""Estimates a rank's peak memory by running one step on fake tensors in a fake process group."""

import logging

import torch

import torchtitan_lite
from torchtitan_lite.compat.trainer import fake_tensor_mode, fsdp_memory_tracker
from torchtitan_lite.trainer.data import split_batch
from torchtitan_lite.trainer.engine import Engine
from torchtitan_lite.trainer.monitoring import MIB
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.world import World

log = logging.getLogger(__name__)


def estimate_memory(config: JobConfig, world: World) -> dict[str, float]:
    """The peak in MiB, and what it is made of."""
    with fake_tensor_mode():
        engine = Engine(config, world)
        engine.updater.state()  # From the second step on, the optimizer's state exists at the peak.
        tokens = torch.zeros(world.degrees.global_batch_size, config.training.seq_len + 1, dtype=torch.uint8)
        passes = split_batch(tokens, world)[:2]  # Later passes repeat the second.
        tracker = fsdp_memory_tracker(engine.model, engine.updater.optimizers[0])
        tracker.track_inputs(tuple(passes))
        with tracker, engine.loss.context():
            for batch in passes:
                tracker.reset_mod_stats()
                engine.forward_backward(batch, is_last=batch is passes[-1])
            engine.updater.finish_step()
    peak = tracker.get_tracker_snapshot("peak")[world.device]
    return {str(getattr(kind, "value", kind)).lower().replace(" ", "_"): size / MIB for kind, size in peak.items()}


def report_estimate(config: JobConfig, world: World) -> None:
    parts = estimate_memory(config, world)
    total = parts.pop("total")
    log.info("Estimated peak memory of rank %d of %d: %.1f MiB", world.rank, world.degrees.world_size, total)
    for kind, size in parts.items():
        log.info("  %-16s %12.1f MiB", kind.replace("_", " "), size)
    metrics = {f"estimated_{kind}_mib": size for kind, size in {"peak": total, **parts}.items()}
    torchtitan_lite.log_metrics(step=None, **metrics)
