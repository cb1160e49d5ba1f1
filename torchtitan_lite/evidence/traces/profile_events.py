"""Loads a trace of torch's profiler into columns, at about 35 bytes an event, and adds up each operator's time."""

import codecs
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.records import PROBE_SPAN
from torchtitan_lite.evidence.traces.reading import MAX_RECORD_BYTES, Progress, TraceInput, rank_in_name
from torchtitan_lite.results.model import OperatorTime


class Kind(IntEnum):
    OPERATOR = 0
    RUNTIME = 1
    """A call into the GPU's driver."""
    DEVICE = 2
    GLOO = 3
    """Lasts from a collective's start to its end, so it does not nest with its thread's other events."""


# In lower case, with the names that torch used before 1.13.
_KINDS = {
    **dict.fromkeys(("cpu_op", "user_annotation", "operator"), Kind.OPERATOR),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime", "xpu_driver"), Kind.RUNTIME),
    **dict.fromkeys(("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.DEVICE),
}
# `key_averages()` leaves these out.
_HIDDEN = frozenset(
    {"aten::is_leaf", "aten::output_nr", "aten::_version"}
    | {f"profiler::_record_function_{part}" for part in ("enter", "enter_new", "exit")}
)
STEP = "ProfilerStep*"

_MAX_TIMESTAMP_US = 4e15
_MAX_DURATION_US = 1e13


@dataclass(frozen=True)
class Events:
    """Times are integer nanoseconds: in floating point, a child can seem to outlast its parent."""

    names: list[str]
    name: np.ndarray
    kind: np.ndarray
    thread: np.ndarray
    start: np.ndarray
    duration: np.ndarray
    correlation: np.ndarray
    """Equal for a runtime call and the device work that it launched; otherwise -1."""
    groups: dict[int, str]
    """The process group of a collective, by its index, where the trace names one."""
    collectives: dict[int, str]
    """The collective that an NCCL kernel runs, by its index, where the trace names one."""
    rank: int | None
    epoch_ns: int
    """What to add to a time to get the wall clock."""
    first_ns: int
    """When the profiler started."""
    steps: int | None
    warnings: list[str]

    @property
    def is_probe(self) -> np.ndarray:
        """Which events are the spans around the probe's own work."""
        return self.matching(re.compile(f"{PROBE_SPAN}$")) & (self.kind == Kind.OPERATOR)

    def matching(self, pattern: re.Pattern[str]) -> np.ndarray:
        """Which events have a name that the compiled pattern matches."""
        return np.array([bool(pattern.match(name)) for name in self.names], dtype=bool)[self.name]


def load_events(path: Path, progress: Progress | None = None) -> Events:
    trace = ChromeTrace(TraceInput(path, progress))
    columns = _Columns()
    for event in trace.events():
        try:
            if event["ph"] == "X":
                columns.add(event)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            columns.malformed += 1
    if not columns.start:
        why = "it is cut short before its first operator" if trace.damaged else "it holds no operator and no kernel"
        raise UsageError(f"{path}: not a usable trace of torch's profiler: {why}")
    warnings = []
    if trace.damaged:
        warnings.append(f"{path.name} is cut short or damaged; the results cover its first {len(columns.start)} events")
    if columns.malformed:
        warnings.append(f"{path.name} has {columns.malformed} malformed events, which the results leave out")
    info = trace.fields.get("distributedInfo")
    rank = _as_count(info.get("rank")) if isinstance(info, dict) else None
    start = np.frombuffer(columns.start, dtype=np.int64)
    return Events(
        names=[name.encode(errors="replace").decode() for name in columns.names],
        name=np.frombuffer(columns.name, dtype=np.intc),
        kind=np.frombuffer(columns.kind, dtype=np.int8),
        thread=np.frombuffer(columns.thread, dtype=np.intc),
        start=start,
        duration=np.frombuffer(columns.duration, dtype=np.int64),
        correlation=np.frombuffer(columns.correlation, dtype=np.int64),
        groups=columns.groups,
        collectives=columns.collectives,
        rank=rank_in_name(path) if rank is None else rank,
        epoch_ns=_as_count(trace.fields.get("baseTimeNanoseconds")) or 0,
        first_ns=min(int(start.min()), columns.started_ns or int(start[0])),
        steps=_as_count(trace.fields.get("profiledSteps")) or len(columns.steps) or None,
        warnings=warnings,
    )


def _as_count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**62 else None


def _nanoseconds(microseconds: Any, limit: float) -> int:
    if not 0 <= microseconds < limit:
        raise ValueError(microseconds)
    whole = int(microseconds)
    return whole * 1000 + round((microseconds - whole) * 1000)


class _Columns:
    def __init__(self) -> None:
        self.names: dict[str, int] = {}
        self.name, self.kind, self.thread = array("i"), array("b"), array("i")
        self.start, self.duration, self.correlation = array("q"), array("q"), array("q")
        self.groups: dict[int, str] = {}
        self.collectives: dict[int, str] = {}
        self.steps: set[str] = set()
        self.started_ns = 0
        self.malformed = 0
        self._threads: dict[tuple[Any, str], int] = {}

    def add(self, event: dict[str, Any]) -> None:
        category = event.get("cat", "").lower()
        kind = _KINDS.get(category)
        name = event["name"]
        if kind is None or name in _HIDDEN:
            if category == "trace":
                self.started_ns = _nanoseconds(event["ts"], _MAX_TIMESTAMP_US)
            return
        start, duration = _nanoseconds(event["ts"], _MAX_TIMESTAMP_US), _nanoseconds(event["dur"], _MAX_DURATION_US)
        thread = self._threads.setdefault((event.get("pid"), str(event.get("tid"))), len(self._threads))
        correlation = None
        if name.startswith("ProfilerStep#"):
            self.steps.add(name)
            name = STEP
        elif name.startswith("gloo:"):
            kind = Kind.GLOO
        if kind is not Kind.OPERATOR:
            arguments = event.get("args", {})
            correlation = _as_count(arguments.get("correlation"))
            if "Process Group Name" in arguments:
                self.groups[len(self.start)] = str(arguments["Process Group Name"])
            if "Collective name" in arguments:
                self.collectives[len(self.start)] = str(arguments["Collective name"])
        self.name.append(self.names.setdefault(name, len(self.names)))
        self.kind.append(kind)
        self.thread.append(thread)
        self.start.append(start)
        self.duration.append(duration)
        self.correlation.append(-1 if correlation is None else correlation)


_SEPARATORS = re.compile(r"[\s,:]*")
_decode = json.JSONDecoder(strict=False).raw_decode


class _Damaged(Exception):
    pass


class ChromeTrace:
    """Streams the events of a Chrome trace.

    The standard decoder reads one event at a time. It is several times faster than an event-based parser, and it
    accepts the control characters that the profiler leaves in names.
    """

    def __init__(self, source: TraceInput) -> None:
        self.fields: dict[str, Any] = {}
        """The top-level fields other than the events, complete once those have been read."""
        self.damaged = False
        self._source = source
        self._blocks = source.blocks()
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        self._text = ""
        self._at = 0

    def events(self) -> Iterator[Any]:
        found = False
        try:
            opening = self._take()
            if opening == "[":
                found = True
                yield from self._items()
            while opening == "{" and self._peek() != "}":
                key = str(self._value())
                if key == "traceEvents" and self._take() == "[":
                    found = True
                    yield from self._items()
                else:
                    self.fields[key] = self._value()
        except _Damaged:
            self.damaged = True
        self.damaged |= self._source.cut_short
        if not found:
            why = "it is cut short before its first event" if self.damaged and self.fields else "it has no traceEvents"
            raise UsageError(f"{self._source.path}: not a trace of torch's profiler: {why}")

    def _items(self) -> Iterator[Any]:
        while self._peek() != "]":
            yield self._value()
        self._at += 1

    def _take(self) -> str:
        character = self._peek()
        self._at += 1
        return character

    def _peek(self) -> str:
        while True:
            self._at = _SEPARATORS.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._read_more():
                raise _Damaged

    def _value(self) -> Any:
        opening = self._peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except RecursionError:
                raise _Damaged from None
            except ValueError:
                if len(self._text) - self._at > MAX_RECORD_BYTES // 4 or not self._read_more():
                    raise _Damaged from None
                continue
            # A number near the end of the text may go on in the next block.
            if opening in '{["' or end + 2 < len(self._text) or not self._read_more():
                self._at = end
                return value

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long value is decoded only a few times."""
        rest = self._text[self._at :]
        pieces = []
        size = 0
        for block in self._blocks:
            pieces.append(self._decoder.decode(block))
            size += len(pieces[-1])
            if size > len(rest):
                break
        if size:
            self._text, self._at = rest + "".join(pieces), 0
        return size > 0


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
    same_name_child: "_Call | None" = None


class OperatorTable:
    """Self and total time per operator over any number of traces, by the rules of `key_averages()`."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = defaultdict(_Row)
        self.probe_ns = 0
        """The CPU time of the probe's work, which is in no row."""

    def add(self, events: Events) -> None:
        rows = [self._rows[name] for name in events.names]
        launched, orphans = _device_time_by_launch(events)
        self.probe_ns += _add_nested_calls(events, launched, rows)
        # Device work with no launch in the trace gets its own row, so that the total includes it.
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
    """Rows as Python integers, in batches because all rows at once would take too much memory."""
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


def _add_nested_calls(events: Events, launched: np.ndarray, rows: list[_Row]) -> int:
    """Add each call to its row, except the probe's work, whose time is returned."""
    stack: list[_Call] = []

    def close() -> None:
        call = stack.pop()
        row = rows[call.name]
        row.calls += 1
        row.cpu += call.cpu
        row.self_cpu += call.self_cpu
        row.device += call.device
        row.self_device += call.self_device
        if call.children == 1 and call.same_name_child:  # One call that was dispatched twice.
            row.calls -= 1
            row.cpu -= call.same_name_child.cpu
            row.device -= call.same_name_child.device
            call.same_name_child = None
        if stack:
            parent = stack[-1]
            parent.children += 1
            parent.self_cpu -= call.cpu
            parent.device += call.device
            parent.same_name_child = call if parent.name == call.name else None

    order = np.lexsort((events.kind, -events.duration, events.start, events.thread))
    order = order[events.kind[order] <= Kind.RUNTIME]
    columns = (events.name, events.kind, events.thread, events.start, events.duration, launched, events.is_probe)
    current_thread, probe_end, probe_ns = -1, -1, 0
    for name, kind, thread, start, duration, device, is_probe in _in_batches(order, *columns):
        if thread != current_thread:
            probe_end = -1
        elif start < probe_end:
            continue
        end = start + duration
        while stack and (thread != current_thread or start >= stack[-1].end or end > stack[-1].end):
            close()
        current_thread = thread
        if is_probe:
            probe_end, probe_ns = end, probe_ns + duration
            for outer in stack:
                outer.cpu -= duration
                outer.self_cpu -= duration
            continue
        call = _Call(name, end, duration, duration, kind != 0)
        if device:
            owner = next((outer for outer in reversed(stack) if not outer.is_runtime), call)
            owner.self_device += device
            owner.device += device
        stack.append(call)
    while stack:
        close()
    return probe_ns
