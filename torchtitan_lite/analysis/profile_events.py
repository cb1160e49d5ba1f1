"""Loads the timed events of a profiler trace into columns, at about 35 bytes an event."""

from array import array
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_lite.analysis.profile_json import ChromeTrace
from torchtitan_lite.analysis.trace_input import Progress, TraceInput, rank_in_name
from torchtitan_lite.core.errors import UsageError


class Kind(IntEnum):
    OPERATOR = 0
    RUNTIME = 1
    """A call into the GPU's driver."""
    DEVICE = 2
    GLOO = 3
    """Open from a collective's start to its end, whatever its thread does meanwhile."""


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

_LATEST_US = 4e15
_LONGEST_US = 1e13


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
    rank: int | None
    epoch_ns: int
    """What to add to a time to get the wall clock."""
    first_ns: int
    """When the profiler started."""
    steps: int | None
    warnings: list[str]

    def rank_list(self, pattern: Any) -> np.ndarray:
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
        warnings.append(f"{path.name} is cut short or damaged; the figures cover its first {len(columns.start)} events")
    if columns.malformed:
        warnings.append(f"{path.name} has {columns.malformed} malformed events, which the figures leave out")
    info = trace.fields.get("distributedInfo")
    rank = _count(info.get("rank")) if isinstance(info, dict) else None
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
        rank=rank_in_name(path) if rank is None else rank,
        epoch_ns=_count(trace.fields.get("baseTimeNanoseconds")) or 0,
        first_ns=min(int(start.min()), columns.started_ns or int(start[0])),
        steps=_count(trace.fields.get("profiledSteps")) or len(columns.steps) or None,
        warnings=warnings,
    )


def _count(value: Any) -> int | None:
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
                self.started_ns = _nanoseconds(event["ts"], _LATEST_US)
            return
        start, duration = _nanoseconds(event["ts"], _LATEST_US), _nanoseconds(event["dur"], _LONGEST_US)
        thread = self._threads.setdefault((event.get("pid"), str(event.get("tid"))), len(self._threads))
        correlation = None
        if name.startswith("ProfilerStep#"):
            self.steps.add(name)
            name = STEP
        elif name.startswith("gloo:"):
            kind = Kind.GLOO
        if kind is not Kind.OPERATOR:
            arguments = event.get("args", {})
            correlation = _count(arguments.get("correlation"))
            if "Process Group Name" in arguments:
                self.groups[len(self.start)] = str(arguments["Process Group Name"])
        self.name.append(self.names.setdefault(name, len(self.names)))
        self.kind.append(kind)
        self.thread.append(thread)
        self.start.append(start)
        self.duration.append(duration)
        self.correlation.append(-1 if correlation is None else correlation)
