"""Which jobs may start now, and on which GPUs. Pure bookkeeping: the caller owns threads and locks."""

from bisect import insort
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


def visible_gpus(env: Mapping[str, str], count: int, rocm: bool = False) -> list[str]:
    """The first `count` GPUs that the user allows, as `CUDA_VISIBLE_DEVICES` names them; fewer if fewer are allowed."""
    allowed = env.get("CUDA_VISIBLE_DEVICES")
    if rocm:
        allowed = env.get("HIP_VISIBLE_DEVICES", allowed)
    if allowed is None:
        return [str(index) for index in range(count)]
    entries = (entry.strip() for entry in allowed.split(","))
    # CUDA stops reading at the first entry that is no device, such as -1.
    devices = takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries)
    return list(dict.fromkeys(str(int(entry)) if entry.isdecimal() else entry for entry in devices))[:count]


@dataclass(eq=False)
class _Waiting(Generic[Key]):
    key: Key
    ranks: int
    priority: float
    overtaken: int = 0


class Scheduler(Generic[Key]):
    """Starts the highest priority first, and fills spare GPUs with jobs from further back.

    A job that waits for GPUs lets as many jobs pass as the pool has GPUs. After that nothing starts before it,
    so a large job does not starve. With `gpus` None the jobs run on the CPU, and only `max_jobs` limits them.
    """

    def __init__(self, gpus: Sequence[str] | None, max_jobs: int) -> None:
        if max_jobs < 1:
            raise ValueError("max_jobs must be at least 1")
        self._pool = None if gpus is None else list(dict.fromkeys(gpus))
        self._max_jobs = max_jobs
        self._waiting: list[_Waiting[Key]] = []
        self._running: dict[Key, tuple[str, ...]] = {}
        self._keys: set[Key] = set()
        self._blocked: _Waiting[Key] | None = None

    def add(self, key: Key, ranks: int, priority: float = 0.0) -> None:
        """Jobs of equal priority start in the order in which they were added."""
        if key in self._keys:
            raise ValueError(f"{key!r} is already waiting or running")
        if self._pool is not None and ranks > len(self._pool):
            raise ValueError(f"{key!r} needs {ranks} GPUs, and the pool has {len(self._pool)}")
        self._keys.add(key)
        insort(self._waiting, _Waiting(key, ranks, priority), key=lambda job: -job.priority)

    def take(self) -> list[tuple[Key, tuple[str, ...]]]:
        """The jobs that start now, each with its GPUs."""
        started = []
        while len(self._running) < self._max_jobs:
            busy = {gpu for gpus in self._running.values() for gpu in gpus}
            free = [gpu for gpu in self._pool or () if gpu not in busy]
            if (job := self._next(len(free))) is None:
                break
            self._waiting.remove(job)
            self._running[job.key] = tuple(free[: job.ranks])
            started.append((job.key, self._running[job.key]))
            if job is self._blocked:
                self._blocked = None
            elif self._blocked:
                self._blocked.overtaken += 1
        return started

    def release(self, key: Key) -> None:
        """Call this once every process of the job is gone."""
        del self._running[key]
        self._keys.remove(key)

    def _next(self, free: int) -> _Waiting[Key] | None:
        if self._pool is None:
            return next(iter(self._waiting), None)
        if self._blocked and self._blocked.overtaken >= len(self._pool):
            return self._blocked if self._blocked.ranks <= free else None
        for job in self._waiting:
            if job.ranks <= free:
                return job
            self._blocked = self._blocked or job
        return None
