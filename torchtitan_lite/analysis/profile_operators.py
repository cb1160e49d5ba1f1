"""Self and total time per operator, by the rules of `key_averages()`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchtitan_lite.analysis.profile_events import Events, Kind
from torchtitan_lite.results.model import OperatorTime

_BATCH = 1 << 16


@dataclass(slots=True)
class _Row:
    calls: int = 0
    self_cpu: int = 0
    cpu: int = 0
    self_device: int = 0
    device: int = 0


@dataclass(slots=True)
class _Call:
    name: int
    end: int
    cpu: int
    self_cpu: int
    is_runtime: bool
    self_device: int = 0
    device: int = 0
    children: int = 0
    namesake: "_Call | None" = None


class OperatorTable:
    """Adds up any number of traces."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = defaultdict(_Row)

    def add(self, events: Events) -> None:
        rows = [self._rows[name] for name in events.names]
        launched, orphans = _device_time_by_launch(events)
        _add_nested_calls(events, launched, rows)
        # Device work whose launch the trace lacks gets a row under its own name, so that the total stays whole.
        for name, duration in _in_batches(orphans, events.name, events.duration):
            rows[name].calls += 1
            rows[name].self_device += duration
            rows[name].device += duration
        for name, duration in _in_batches(np.flatnonzero(events.kind == Kind.GLOO), events.name, events.duration):
            rows[name].calls += 1
            rows[name].cpu += duration

    def operators(self) -> list[OperatorTime]:
        """Most self time first: on the device, then on the CPU."""
        rows = sorted(self._rows.items(), key=lambda item: (-item[1].self_device, -item[1].self_cpu, item[0]))
        return [
            OperatorTime(
                name=name,
                calls=row.calls,
                self_cpu_us=row.self_cpu / 1000,
                cpu_us=row.cpu / 1000,
                self_device_us=row.self_device / 1000,
                device_us=row.device / 1000,
            )
            for name, row in rows
            if row.calls
        ]


def _in_batches(order: np.ndarray, *columns: np.ndarray) -> Iterator[tuple[int, ...]]:
    """Rows as Python integers, which take too much memory to make all at once."""
    for first in range(0, len(order), _BATCH):
        batch = order[first : first + _BATCH]
        yield from zip(*(column[batch].tolist() for column in columns), strict=True)


def _device_time_by_launch(events: Events) -> tuple[np.ndarray, np.ndarray]:
    """The device time that each event launched, and the indices of device work with no launch."""
    launched = np.zeros(len(events.start), dtype=np.int64)
    work = np.flatnonzero(events.kind == Kind.DEVICE)
    calls = np.flatnonzero((events.kind == Kind.RUNTIME) & (events.correlation >= 0))
    if not len(calls):
        return launched, work
    calls = calls[np.argsort(events.correlation[calls], kind="stable")]
    wanted = events.correlation[work]
    launches = calls[np.searchsorted(events.correlation[calls], wanted).clip(max=len(calls) - 1)]
    found = events.correlation[launches] == wanted
    np.add.at(launched, launches[found], events.duration[work[found]])
    return launched, work[~found]


def _add_nested_calls(events: Events, launched: np.ndarray, rows: list[_Row]) -> None:
    stack: list[_Call] = []

    def close() -> None:
        call = stack.pop()
        row = rows[call.name]
        row.calls += 1
        row.cpu += call.cpu
        row.self_cpu += call.self_cpu
        row.device += call.device
        row.self_device += call.self_device
        if call.children == 1 and call.namesake:  # One call that passed through the dispatcher twice.
            row.calls -= 1
            row.cpu -= call.namesake.cpu
            row.device -= call.namesake.device
            call.namesake = None
        if stack:
            parent = stack[-1]
            parent.children += 1
            parent.self_cpu -= call.cpu
            parent.device += call.device
            parent.namesake = call if parent.name == call.name else None

    order = np.lexsort((events.kind, -events.duration, events.start, events.thread))
    order = order[events.kind[order] <= Kind.RUNTIME]
    columns = (events.name, events.kind, events.thread, events.start, events.duration, launched)
    current_thread = -1
    for name, kind, thread, start, duration, device in _in_batches(order, *columns):
        end = start + duration
        while stack and (thread != current_thread or start >= stack[-1].end or end > stack[-1].end):
            close()
        current_thread = thread
        call = _Call(name, end, duration, duration, kind != 0)
        if device:
            owner = next((outer for outer in reversed(stack) if not outer.is_runtime), call)
            owner.self_device += device
            owner.device += device
        stack.append(call)
    while stack:
        close()
