"""The training log and TensorBoard."""

import logging
import resource
import sys
import time
from typing import Any

import torch

from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.world import World

log = logging.getLogger(__name__)
MIB = 2**20
_COLORS = (31, 32, 33, 34, 35, 36)


def peak_memory_mib(device: torch.device) -> float:
    """The allocator's peak on a GPU, and the process's peak resident size on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / MIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MIB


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

    def record(self, step: int, loss: float, grad_norm: float, lr: float) -> None:
        self._steps += 1
        if step % self._settings.log_freq:
            return
        now = time.perf_counter()
        speed, memory = self._steps * self._tokens_per_step / (now - self._since), peak_memory_mib(self._device)
        self._steps, self._since = 0, now
        words = [f"step {step}", f"loss {loss:.6f}", f"grad_norm {grad_norm:.6f}", f"lr {lr:.3g}"]
        words += [f"tokens/s {speed:.0f}", f"memory {memory:.0f} MiB"]
        if self._settings.enable_color_printing:
            words = [f"\033[{color}m{word}\033[0m" for color, word in zip(_COLORS, words, strict=True)]
        log.info("  ".join(words))
        if self._writer is not None:
            scalars = {"loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens_per_second": speed, "memory_mib": memory}
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
