"""When one rank's profile shows it held up by its peers."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtitan_lite.analysis.profile_events import Events, Kind

_NCCL = re.compile(r"[nr]ccl", re.IGNORECASE)
_ARITHMETIC = re.compile(r"aten::")
_POINT_TO_POINT = re.compile(r"send|recv", re.IGNORECASE)
_PIPELINE_WORK = re.compile(r"PP:(\d{1,6})([FBIW])\d*$|(Forward|Backward) \d+$")


class Transfer(NamedTuple):
    """A collective, a send or a receive. Times are nanoseconds on the wall clock."""

    name: str
    group: str
    start: int
    end: int
    blocked: list[tuple[int, int]]
    """The parts of it in which the rank did nothing else."""

    @property
    def is_collective(self) -> bool:
        return not _POINT_TO_POINT.search(self.name)


class StageWork(NamedTuple):
    start: int
    end: int
    is_forward: bool
    stage: int | None


@dataclass(frozen=True)
class Activity:
    rank: int
    start: int
    end: int
    steps: int | None
    transfers: list[Transfer]
    stage_work: list[StageWork]
    device_busy: np.ndarray | None
    """On a GPU, the starts and the ends of the stretches in which kernels computed."""


def rank_activity(events: Events, rank: int) -> Activity:
    start = events.start + events.epoch_ns
    end = start + events.duration
    is_device = events.kind == Kind.DEVICE
    is_nccl = is_device & events.rank_list(_NCCL)
    busy = _union(start[is_device & ~is_nccl], end[is_device & ~is_nccl]) if is_device.any() else None

    def transfer(index: int, blocked: list[tuple[int, int]]) -> Transfer:
        name = events.names[events.name[index]]
        return Transfer(name, events.groups.get(index, ""), int(start[index]), int(end[index]), blocked)

    transfers = [transfer(i, _gaps(busy, int(start[i]), int(end[i]))) for i in np.flatnonzero(is_nccl).tolist()]
    if gloo := np.flatnonzero(events.kind == Kind.GLOO).tolist():
        is_call = (events.kind == Kind.OPERATOR) & np.isin(events.thread, _program_threads(events))
        is_math = is_call & events.rank_list(_ARITHMETIC)
        math = _union(start[is_math], end[is_math])
        signs_of_life = np.sort(np.concatenate([start[is_call], end[is_call]]))
        # Python between operators leaves no event. But a rank that waits gives no sign of life until the transfer ends.
        for index, position in zip(gloo, np.searchsorted(signs_of_life, end[gloo]).tolist(), strict=True):
            quiet_from = max(start[index], signs_of_life[position - 1]) if position else start[index]
            transfers.append(transfer(index, _gaps(math, int(quiet_from), int(end[index]))))

    stage_work = []
    for index in np.flatnonzero(events.rank_list(_PIPELINE_WORK) & (events.kind == Kind.OPERATOR)).tolist():
        stage, letter, word = _PIPELINE_WORK.match(events.names[events.name[index]]).groups()  # type: ignore[union-attr]
        is_forward = (letter or word).startswith("F")
        stage_work.append(StageWork(int(start[index]), int(end[index]), is_forward, int(stage) if stage else None))
    transfers.sort(key=lambda one: one.start)
    return Activity(rank, events.first_ns + events.epoch_ns, int(end.max()), events.steps, transfers, stage_work, busy)


def _program_threads(events: Events) -> np.ndarray:
    """All but gloo's workers, whose operators copy a collective's data. Sends and receives start on the caller's."""
    collectives = (events.kind == Kind.GLOO) & ~events.rank_list(re.compile(r"gloo:(send|recv)"))
    callers = events.thread[events.rank_list(re.compile(r"c10d::"))]
    return np.setdiff1d(events.thread, np.setdiff1d(events.thread[collectives], callers))


def _union(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Two rows, starts and ends, of intervals in order that do not overlap."""
    order = np.argsort(starts)
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    if not len(starts):
        return np.array([starts, reach])
    breaks = np.flatnonzero(starts[1:] > reach[:-1])
    return np.array([starts[np.append(0, breaks + 1)], reach[np.append(breaks, -1)]])


def _gaps(busy: np.ndarray | None, start: int, end: int) -> list[tuple[int, int]]:
    """The parts of an interval that `busy` leaves free."""
    gaps = []
    if busy is not None:
        first, last = np.searchsorted(busy[1], start, side="right"), np.searchsorted(busy[0], end)
        for busy_from, busy_to in busy[:, first:last].T.tolist():
            gaps.append((start, busy_from))
            start = busy_to
    return [(left, right) for left, right in [*gaps, (start, end)] if left < right]
