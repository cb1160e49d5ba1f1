"""A profiler trace and a memory snapshot of every `profiling.profile_freq`-th step."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from torchtitan_lite.compat.training import dump_cuda_allocations, record_cuda_allocations
from torchtitan_lite.trainer.gradients import local_part
from torchtitan_lite.trainer.metrics import MIB, peak_memory_mib
from torchtitan_lite.trainer.optim import Updater
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.world import World

SNAPSHOT_VERSION = 1
MAX_RECORDED_ALLOCATIONS = 100_000


class StepProfiler:
    def __init__(self, config: JobConfig, world: World, updater: Updater) -> None:
        self._settings, self._dump_folder = config.profiling, config.job.dump_folder
        self._world, self._updater = world, updater
        self._on_gpu = world.device.type == "cuda"
        if self._settings.enable_memory_snapshot and self._on_gpu:
            record_cuda_allocations(MAX_RECORDED_ALLOCATIONS)

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        due = step % self._settings.profile_freq == 0
        try:
            if due and self._settings.enable_profiling:
                activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])]
                with profile(activities=activities) as profiler, record_function(f"ProfilerStep#{step}"):
                    yield
                profiler.export_chrome_trace(str(self._path(self._settings.save_traces_folder, step, ".json.gz")))
            else:
                yield
        except torch.OutOfMemoryError:
            due = True
            raise
        finally:
            if due and self._settings.enable_memory_snapshot:
                self._save_snapshot(step)

    def _save_snapshot(self, step: int) -> None:
        folder = self._settings.save_memory_snapshot_folder
        figures = {
            "version": SNAPSHOT_VERSION,
            "peak_mib": peak_memory_mib(self._world.device),
            "parameters_mib": _local_mib(self._updater.parameters.values()),
            "optimizer_mib": _local_mib(
                tensor for o in self._updater.optimizers for state in o.state.values() for tensor in state.values()
            ),
        }
        self._path(folder, step, ".json").write_text(json.dumps(figures, indent=1), encoding="utf-8")
        if self._on_gpu:
            dump_cuda_allocations(self._path(folder, step, ".pickle"))

    def _path(self, folder: str, step: int, suffix: str) -> Path:
        (self._dump_folder / folder).mkdir(parents=True, exist_ok=True)
        return self._dump_folder / folder / f"rank{self._world.rank}_step{step}{suffix}"


def _local_mib(tensors: Iterable[Tensor]) -> float:
    return sum(local_part(tensor).nbytes for tensor in tensors) / MIB
