"""Splits each rank's time into compute, communication, waiting and the probe's work, and finds the straggler.

A collective's shortest time among the ranks is communication, which needs no common clock. The rest of it is waiting,
as is all time in a send or receive. The straggler waits least, when every other rank waits longer by 20% of the window
and 5 ms a step. NCCL runs an all-to-all in its send-and-receive kernel, so only `Collective name` tells the two apart.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from torchtitan_lite.evidence.traces.profile_events import Events, Kind
from torchtitan_lite.results.model import RankTime, Span

_NCCL = re.compile(r"[nr]ccl", re.IGNORECASE)
_ARITHMETIC = re.compile(r"aten::")
_POINT_TO_POINT = re.compile(r"send|recv", re.IGNORECASE)
# NCCL runs these collectives in its send-and-receive kernel, so the kernel's name does not show them.
_BUILT_FROM_SENDS = re.compile(r"all_?to_?all|gather|scatter")
_PIPELINE_WORK = re.compile(r"PP:(\d{1,6})([FBIW])\d*$|(Forward|Backward) \d+$")


class Transfer(NamedTuple):
    """A collective, a send or a receive. Times are nanoseconds on the wall clock."""

    name: str
    group: str
    start: int
    end: int
    blocked: list[tuple[int, int]]
    """The intervals of the transfer in which the rank did nothing else."""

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
    probe_work: list[tuple[int, int]]
    """On a GPU, without the intervals in which the probe only waited for the program's kernels."""
    device_busy: np.ndarray | None
    """On a GPU, the starts and the ends of the intervals in which kernels computed."""


def rank_activity(events: Events, rank: int) -> Activity:
    start = events.start + events.epoch_ns
    end = start + events.duration
    is_device = events.kind == Kind.DEVICE
    is_nccl = is_device & events.matching(_NCCL)
    is_compute = is_device & ~is_nccl & ~_launched_by_probe(events)
    busy = _union(start[is_compute], end[is_compute]) if is_device.any() else None
    probe_spans = _union(start[events.is_probe], end[events.is_probe]).T.tolist()
    probe_work = [gap for left, right in probe_spans for gap in _gaps(busy, left, right)]

    def transfer(index: int, blocked: list[tuple[int, int]]) -> Transfer:
        collective = events.collectives.get(index, "")
        name = collective if _BUILT_FROM_SENDS.match(collective) else events.names[events.name[index]]
        return Transfer(name, events.groups.get(index, ""), int(start[index]), int(end[index]), blocked)

    transfers = [transfer(i, _gaps(busy, int(start[i]), int(end[i]))) for i in np.flatnonzero(is_nccl).tolist()]
    if gloo := np.flatnonzero(events.kind == Kind.GLOO).tolist():
        is_call = (events.kind == Kind.OPERATOR) & np.isin(events.thread, _program_threads(events))
        is_math = is_call & events.matching(_ARITHMETIC)
        math = _union(start[is_math], end[is_math])
        call_edges = np.sort(np.concatenate([start[is_call], end[is_call]]))
        # Python code between operators leaves no event, so the rank counts as blocked only after its last operator.
        for index, position in zip(gloo, np.searchsorted(call_edges, end[gloo]).tolist(), strict=True):
            quiet_from = max(start[index], call_edges[position - 1]) if position else start[index]
            transfers.append(transfer(index, _gaps(math, int(quiet_from), int(end[index]))))

    stage_work = []
    for index in np.flatnonzero(events.matching(_PIPELINE_WORK) & (events.kind == Kind.OPERATOR)).tolist():
        stage, letter, word = _PIPELINE_WORK.match(events.names[events.name[index]]).groups()  # type: ignore[union-attr]
        is_forward = (letter or word).startswith("F")
        stage_work.append(StageWork(int(start[index]), int(end[index]), is_forward, int(stage) if stage else None))
    transfers.sort(key=lambda one: one.start)
    first = events.first_ns + events.epoch_ns
    return Activity(rank, first, int(end.max()), events.steps, transfers, stage_work, probe_work, busy)


def _launched_by_probe(events: Events) -> np.ndarray:
    """Which events belong to a kernel launch inside one of the probe's spans."""
    calls = np.flatnonzero((events.kind == Kind.RUNTIME) & (events.correlation >= 0))
    in_probe = np.zeros(len(calls), dtype=bool)
    for thread in np.unique(events.thread[events.is_probe]):
        spans = events.is_probe & (events.thread == thread)
        edges = _union(events.start[spans], events.start[spans] + events.duration[spans]).T.ravel()
        in_probe |= (events.thread[calls] == thread) & (np.searchsorted(edges, events.start[calls], "right") % 2 == 1)
    return np.isin(events.correlation, events.correlation[calls[in_probe]])


def _program_threads(events: Events) -> np.ndarray:
    """All threads but gloo's workers, which only copy data. Sends and receives start on the caller's thread."""
    collectives = (events.kind == Kind.GLOO) & ~events.matching(re.compile(r"gloo:(send|recv)"))
    callers = events.thread[events.matching(re.compile(r"c10d::"))]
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


_SLICES = 400
# A straggler delays every other rank by at least this share of the window, and by this long in each step.
_STRAGGLER_SHARE = 0.2
_STRAGGLER_NS = 5e6


@dataclass(frozen=True)
class RankComparison:
    ranks: list[RankTime]
    straggler: int | None
    straggler_delay_us: float | None
    pipeline_idle_share: float | None


@dataclass(frozen=True)
class _Split:
    """One rank's window, as intervals that do not overlap."""

    start: int
    end: int
    waiting: list[tuple[int, int]]
    communication: list[tuple[int, int]]
    probe: list[tuple[int, int]]


def compare_ranks(activities: list[Activity]) -> RankComparison:
    # Start the window when the last profiler starts, so that an early start does not count as waiting.
    latest_start = max(activity.start for activity in activities)
    together = all(activity.end > latest_start for activity in activities)
    splits = [
        _split(activity, wire_times, latest_start if together else activity.start)
        for activity, wire_times in zip(activities, _wire_times(activities), strict=True)
    ]
    origin = min(split.start for split in splits)
    ranks = [_rank_time(activity, split, origin) for activity, split in zip(activities, splits, strict=True)]
    straggler, delay_ns = _straggler(activities, splits)
    idle = None
    if _is_pipeline(activities):
        idle = round(fmean(_length(split.waiting) / max(split.end - split.start, 1) for split in splits), 4)
    return RankComparison(ranks, straggler, None if delay_ns is None else round(delay_ns / 1000, 3), idle)


def _wire_times(activities: list[Activity]) -> list[list[int]]:
    """For each transfer, the time that it takes with every rank present: its shortest among the ranks that share it.

    This needs no common clock. gloo names no group, so ranks that issue the same collectives are taken to share them.
    A send or a receive has no such time, and all of it counts as waiting.
    """
    shortest: dict[object, int] = {}
    keys = []
    for activity in activities:
        counts = Counter((one.name, one.group) for one in activity.transfers if one.is_collective)
        inferred_group = frozenset(counts.items())
        seen: Counter[tuple[str, str]] = Counter()
        own = []
        for one in activity.transfers:
            seen[one.name, one.group] += 1
            key = (one.group or inferred_group, one.name, seen[one.name, one.group])
            duration = one.end - one.start if one.is_collective else 0
            shortest[key] = min(shortest.get(key, duration), duration)
            own.append(key)
        keys.append(own)
    return [[shortest[key] for key in own] for own in keys]


def _split(activity: Activity, wire_times: list[int], start: int) -> _Split:
    intervals = [("probe", left, right) for left, right in activity.probe_work]
    for transfer, wire_time in zip(activity.transfers, wire_times, strict=True):
        all_present = transfer.end - wire_time
        for left, right in transfer.blocked:
            intervals += [("waiting", left, min(right, all_present)), ("communication", max(left, all_present), right)]
    changes: dict[int, Counter[str]] = defaultdict(Counter)
    for state, left, right in intervals:
        if max(left, start) < right:
            changes[max(left, start)][state] += 1
            changes[right][state] -= 1
    # Where intervals overlap, the first of these states gets the time.
    states: dict[str, list[tuple[int, int]]] = {"communication": [], "waiting": [], "probe": []}
    open_intervals: Counter[str] = Counter()
    previous = start
    for time in sorted(changes):
        if current := next((state for state in states if open_intervals[state]), None):
            states[current].append((previous, time))
        open_intervals.update(changes[time])
        previous = time
    return _Split(start, activity.end, **states)


def _length(intervals: list[tuple[int, int]]) -> int:
    return sum(end - start for start, end in intervals)


def _rank_time(activity: Activity, split: _Split, origin: int) -> RankTime:
    waiting, communication, probe = _length(split.waiting), _length(split.communication), _length(split.probe)
    compute = split.end - split.start - waiting - communication - probe
    if activity.device_busy is not None:
        starts, ends = activity.device_busy.clip(min=split.start)
        compute = int((ends - starts).sum())
    return RankTime(
        rank=activity.rank,
        compute_us=compute / 1000,
        communication_us=communication / 1000,
        waiting_us=waiting / 1000,
        probe_us=probe / 1000,
        timeline=_timeline(activity, split, origin),
    )


def _timeline(activity: Activity, split: _Split, origin: int) -> list[Span]:
    """What the rank was doing at the middle of each of a few hundred slices, with equal neighbours joined."""
    width = (split.end - split.start) / _SLICES
    middles = (np.arange(_SLICES) + 0.5) * width
    states: list[tuple[str, int | None]] = [("compute", None)] * _SLICES
    layers = [
        *(
            (one.start, one.end, ("forward" if one.is_forward else "backward", one.stage))
            for one in activity.stage_work
        ),
        *((start, end, ("probe", None)) for start, end in split.probe),
        *((start, end, ("waiting", None)) for start, end in split.waiting),
        *((start, end, ("communication", None)) for start, end in split.communication),
    ]
    for start, end, state in layers:
        first, last = np.searchsorted(middles, [start - split.start, end - split.start]).tolist()
        states[first:last] = [state] * (last - first)
    edges = [index for index in range(_SLICES) if not index or states[index] != states[index - 1]]
    return [
        Span(
            kind=states[first][0],  # type: ignore[arg-type]
            stage=states[first][1],
            start_us=round((split.start - origin + first * width) / 1000, 1),
            duration_us=round((last - first) * width / 1000, 1),
        )
        for first, last in zip(edges, [*edges[1:], _SLICES], strict=True)
    ]


def _straggler(activities: list[Activity], splits: list[_Split]) -> tuple[int | None, float | None]:
    """The rank that waits least, when all others wait much longer, and by how much in each step."""
    if len(activities) < 2 or not all(activity.transfers for activity in activities):
        return None, None
    # The probe's time counts as a wait, so that a rank which only the probe delays is not a straggler.
    waits = [_length(split.waiting + split.communication + split.probe) for split in splits]
    least, *others = sorted(waits)
    index = waits.index(least)
    steps = activities[index].steps or 1
    window = splits[index].end - splits[index].start
    if others[0] - least < max(_STRAGGLER_SHARE * window, _STRAGGLER_NS * steps):
        return None, None
    return activities[index].rank, (median(others) - least) / steps


def _is_pipeline(activities: list[Activity]) -> bool:
    """torch leaves some schedules unmarked. In a pipeline, the first stage sends first and the others receive."""
    firsts = {next((one.name for one in rank.transfers if not one.is_collective), None) for rank in activities}
    if firsts == {None}:
        return False
    return any(activity.stage_work for activity in activities) or len(firsts - {None}) > 1
