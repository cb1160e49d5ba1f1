"""The training log, TensorBoard, profiler traces and memory snapshots."""

import json
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from torchtitan_lite.compat.trainer import dump_cuda_allocations, record_cuda_allocations
from torchtitan_lite.probe.record.memory import peak_bytes
from torchtitan_lite.trainer.optim import Updater, local_part
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.world import World

log = logging.getLogger(__name__)
MIB = 2**20
SNAPSHOT_VERSION = 1
MAX_RECORDED_ALLOCATIONS = 100_000
_COLORS = (31, 32, 33, 34, 35, 36)


class MetricsLogger:
    def __init__(self, config: JobConfig, world: World) -> None:
        self._settings, self._device = config.metrics, world.device
        self._tokens_per_step = world.degrees.global_batch_size * config.training.seq_len
        self._steps, self._since = 0, time.perf_counter()
        self._writer: Any = None
        if self._settings.enable_tensorboard and (world.rank == 0 or not self._settings.rank_0_only):
            from torch.utils.tensorboard import SummaryWriter

            folder = config.job.dump_folder / self._settings.save_tb_folder
            self._writer = SummaryWriter(str(folder if self._settings.rank_0_only else folder / f"rank{world.rank}"))

    def record(self, step: int, loss: float, grad_norm: float, lr: float, extra: dict[str, float]) -> None:
        self._steps += 1
        if step % self._settings.log_freq and "validation_loss" not in extra:
            return
        now = time.perf_counter()
        speed, memory = self._steps * self._tokens_per_step / (now - self._since), peak_bytes(self._device.type) / MIB
        self._steps, self._since = 0, now
        fields = [f"step {step}", f"loss {loss:.6f}", f"grad_norm {grad_norm:.6f}", f"lr {lr:.3g}"]
        fields += [f"tokens/s {speed:.0f}", f"memory {memory:.0f} MiB"]
        if self._settings.enable_color_printing:
            fields = [f"\033[{color}m{field}\033[0m" for color, field in zip(_COLORS, fields, strict=True)]
        fields += [f"{name} {value:.6f}" for name, value in extra.items() if name.endswith("_loss")]
        log.info("  ".join(fields))
        if self._writer is not None:
            scalars = {"loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens_per_second": speed, "memory_mib": memory}
            for tag, value in (scalars | extra).items():
                self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class StepProfiler:
    def __init__(self, config: JobConfig, world: World, updater: Updater) -> None:
        self._settings, self._dump_folder = config.profiling, config.job.dump_folder
        self._world, self._updater = world, updater
        self._on_gpu = world.device.type == "cuda"
        if self._settings.enable_memory_snapshot and self._on_gpu:
            record_cuda_allocations(MAX_RECORDED_ALLOCATIONS)

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        selected = step % self._settings.profile_freq == 0
        try:
            if selected and self._settings.enable_profiling:
                activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])]
                with profile(activities=activities) as profiler, record_function(f"ProfilerStep#{step}"):
                    yield
                profiler.export_chrome_trace(str(self._path(self._settings.save_traces_folder, step, ".json.gz")))
            else:
                yield
        except torch.OutOfMemoryError:
            selected = True
            raise
        finally:
            if selected and self._settings.enable_memory_snapshot:
                self._save_snapshot(step)

    def _save_snapshot(self, step: int) -> None:
        folder = self._settings.save_memory_snapshot_folder
        sizes = {
            "version": SNAPSHOT_VERSION,
            "peak_mib": peak_bytes(self._world.device.type) / MIB,
            "parameters_mib": _local_mib(self._updater.parameters.values()),
            "optimizer_mib": _local_mib(
                tensor for o in self._updater.optimizers for state in o.state.values() for tensor in state.values()
            ),
        }
        self._path(folder, step, ".json").write_text(json.dumps(sizes, indent=1), encoding="utf-8")
        if self._on_gpu:
            dump_cuda_allocations(self._path(folder, step, ".pickle"))

    def _path(self, folder: str, step: int, suffix: str) -> Path:
        (self._dump_folder / folder).mkdir(parents=True, exist_ok=True)
        return self._dump_folder / folder / f"rank{self._world.rank}_step{step}{suffix}"


def _local_mib(tensors: Iterable[Tensor]) -> float:
    return sum(local_part(tensor).nbytes for tensor in tensors) / MIB
