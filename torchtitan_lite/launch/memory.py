"""Warns of a model that will not fit this machine, and ends its job before the system kills something."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from torchtitan_lite.core.live import LiveFolder, ModelSize
from torchtitan_lite.core.text import plural, size

# In multiples of a weight: its gradient and Adam's two moments; and what a replay's twins add.
_FOR_TRAINING = 3
_FOR_REPLAY = 3
_LEAST_RESERVE = 128 * 2**20
# The files of each version of control groups: the limit, the usage, and the page cache's lines in `memory.stat`.
_CONTROL_GROUPS = {
    "": ("", "memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
}
_ADVICE = "give the script a smaller model, or fewer ranks"


def free_bytes() -> int:
    """What processes can still take: the least that the machine and each enclosing control group have left."""
    return int(min([psutil.virtual_memory().available, *_left_in_control_groups()]) + psutil.swap_memory().free)


def _left_in_control_groups() -> Iterator[int]:
    with suppress(OSError, ValueError):
        for _, controllers, path in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()):
            if controllers not in _CONTROL_GROUPS:
                continue
            root, limit, usage, cache = _CONTROL_GROUPS[controllers]
            for group in (Path(path), *Path(path).parents):
                folder = Path("/sys/fs/cgroup", root, *group.parts[1:])
                with suppress(OSError, ValueError):  # A group without a limit says "max".
                    left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    yield left + sum(map(int, re.findall(cache, (folder / "memory.stat").read_text(), re.MULTILINE)))


class MemoryWatch:
    """For a job whose ranks are on this machine."""

    def __init__(self, live: LiveFolder) -> None:
        self._live = live
        self._free_at_start = self._free = free_bytes()
        self._has_warned = False

    def warning(self) -> str | None:
        """Once, if training would need more than there is. It is an estimate, so the job goes on."""
        sizes = [] if self._has_warned else self._sizes()
        if sum(one.weight_bytes + _FOR_TRAINING * one.trained_bytes for one in sizes) <= self._free_at_start:
            return None
        self._has_warned = True
        return f"the model is unlikely to fit this machine: {self._needs(sizes)}"

    def why_to_end(self) -> str | None:
        """Only if the job holds much of the memory, and at its pace would take the rest within two polls."""
        before, self._free = self._free, free_bytes()
        if self._free > min(max(2 * (before - self._free), _LEAST_RESERVE), self._free_at_start / 16):
            return None
        sizes, held = self._sizes(), 0
        for one in sizes:
            with suppress(psutil.Error):
                held += psutil.Process(one.pid).memory_info().rss
        if held < self._free_at_start / 4:
            return None
        return (
            f"the job does not fit this machine, and was ended when its ranks held {size(held)}: {self._needs(sizes)}"
        )

    def _sizes(self) -> list[ModelSize]:
        return self._live.read_all(".size", ModelSize)

    def _needs(self, sizes: list[ModelSize]) -> str:
        weights, trained = sum(one.weight_bytes for one in sizes), sum(one.trained_bytes for one in sizes)
        # A rank that has no optimizer yet is taken to train all of its weights.
        training = weights + _FOR_TRAINING * sum(one.trained_bytes or one.weight_bytes for one in sizes)
        free = f"{size(self._free_at_start)} were free"
        if training < self._free_at_start / 2:
            return f"{free}, and the weights take only {size(weights)}; lower the batch size or the length of a sample"
        return (
            f"the weights on {plural(len(sizes), 'rank')} take {size(weights)}{'' if trained else ' so far'}, "
            f"and {free}. Before activations, training with Adam needs about {size(training)}, "
            f"replay {size(training + _FOR_REPLAY * weights)}, "
            f"and a repeat of float32 weights in float64 {size(2 * training)}; {_ADVICE}"
        )
