"""The training loop."""

import gc
import logging
import os
from contextlib import closing

import torch
import torch.distributed as dist

import torchtitan_lite
from torchtitan_lite.compat.gloo_threads import let_workers_finish
from torchtitan_lite.compat.precision import make_deterministic
from torchtitan_lite.compat.trainer import join_fake_process_group
from torchtitan_lite.trainer import randomness
from torchtitan_lite.trainer.checkpoint import Checkpointer
from torchtitan_lite.trainer.data import Samples, split_batch
from torchtitan_lite.trainer.engine import Engine
from torchtitan_lite.trainer.estimate import report_estimate
from torchtitan_lite.trainer.evaluation import balance_experts, validation_loss
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.monitoring import MetricsLogger, StepProfiler
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.world import World, build_world, choose_device, join_process_group
from torchtitan_lite.trainer.validate import Degrees

log = logging.getLogger(__name__)


def run_job(config: JobConfig, degrees: Degrees) -> None:
    gc.disable()  # A garbage collection on one rank would stall the others, so all collect at the same steps.
    device = choose_device()
    if config.training.deterministic:
        make_deterministic()
        # Filling new tensors costs time, and the trainer never reads one before writing it.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if config.memory_estimation.enabled:
        join_fake_process_group(int(os.environ.get("RANK", 0)) % degrees.world_size, degrees.world_size)
    else:
        join_process_group(config, device)
    world = build_world(config, degrees, device)
    layout = ", ".join(f"{name} {degree}" for name, degree in degrees.by_name().items())
    layout += f", ep {degrees.ep}" if degrees.ep > 1 else ""
    log.info("%s: %s %s on %s; %s", config.job.description, config.model.name, config.model.flavor, device, layout)
    (report_estimate if config.memory_estimation.enabled else train)(config, world)
    dist.destroy_process_group()
    let_workers_finish()


def train(config: JobConfig, world: World) -> None:
    training = config.training
    world.set_timeout(config.comm.init_timeout_seconds)
    engine, samples = Engine(config, world), Samples(training)
    randomness.seed_rank(training.seed, world.rank)
    checkpointer = Checkpointer(config, world, engine.updater, samples)
    if config.checkpoint.create_seed_checkpoint:
        checkpointer.save(0, weights_only=True)
        checkpointer.wait()
        return

    steps = range(checkpointer.load() + 1, (training.stop_after_step or training.steps) + 1)
    if not steps:
        log.info("Nothing to do: the checkpoint is of step %d, and the job ends at %d", steps.start - 1, steps.stop - 1)
    has_experts = model_shape(config.model).n_experts > 0
    profiler = StepProfiler(config, world, engine.updater)
    with closing(MetricsLogger(config, world)) as metrics:
        for step in steps:
            with profiler.watch(step):
                passes = split_batch(samples.take(world.degrees.global_batch_size), world)
                extra = balance_experts(engine, passes, config, world) if has_experts else {}
                loss, grad_norm, lr = engine.step(passes)
            if config.validation.enable and step % config.validation.freq == 0:
                extra["validation_loss"] = validation_loss(engine, config, world)
            torchtitan_lite.log_metrics(step=step, loss=loss.item(), **extra)
            metrics.record(step, loss.item(), grad_norm.item(), lr, extra)
            checkpointer.after_step(step)
            if step == steps.start:  # The first step also compiles and connects.
                world.set_timeout(config.comm.train_timeout_seconds)
            if step % training.gc_freq == 0:
                gc.collect(1)
    checkpointer.wait()
