"""Reconciles a compile trace's metrics with its spans, so that each microsecond counts once.

The metrics records say how long compiling took. The spans nest, and say where that time went. A root is a span with
no parent. A root that no metric covers is either run-time overhead or unattributed.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

_COMPILES = {"entire_frame_compile": "dynamo", "entire_backward_compile": "inductor", "compiled_autograd": "dynamo"}
# A span that is not named here belongs to its parent's phase.
_PHASES = {
    **_COMPILES,
    "build_guards": "guards",
    "backend_compile": "backend",
    "create_aot_dispatcher_function": "aot_autograd",
    "compile_fx.<locals>.fw_compiler_base": "inductor",
    "compile_fx.<locals>.bw_compiler": "inductor",
    "inductor_compile": "inductor",
    "code_gen": "code_generation",
    "PyCodeCache.load_by_key_path": "kernel_build",
    "async_compile.wait": "kernel_build",
    "AOTAutogradCache.inductor_load": "cache_load",
    "CachingAutotuner.benchmark_all_configs": "autotuning",
}
_RUNTIME_NAME = re.compile(r"cudagraph|autotun|benchmark", re.IGNORECASE)
_SLACK_US = 1000.0
_MAX_DEPTH = 1000


class Metric(NamedTuple):
    start_us: float
    end_us: float
    duration_us: float


class _OpenSpan(NamedTuple):
    name: str
    compile_id: str
    phase: str | None


@dataclass(slots=True)
class _Root:
    name: str
    start_us: float
    end_us: float
    counted_us: float = 0.0
    is_runtime: bool = False

    @property
    def uncounted_us(self) -> float:
        return max(self.end_us - self.start_us - self.counted_us, 0.0)


class CompileClock:
    def __init__(self) -> None:
        self.phases_us: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.compile_metrics: list[Metric] = []
        self.runtime_metrics: list[Metric] = []
        self._open: list[_OpenSpan] = []
        self._roots: list[_Root] = []
        self._now_us = 0.0

    @property
    def unfinished(self) -> str | None:
        """The innermost span that never ended."""
        return self._open[-1].name if self._open else None

    def begin(self, name: str, time_us: float, compile_id: str) -> None:
        self._advance(time_us)
        if not self._open:
            self._roots.append(_Root(name, self._now_us, self._now_us))
        outer = self._open[-1].phase if self._open else None
        if outer and name not in _COMPILES:
            span = _OpenSpan(name, self._open[-1].compile_id, _PHASES.get(name, outer))
        else:
            span = _OpenSpan(name, self._open[-1].compile_id if outer else compile_id, _COMPILES.get(name))
        if len(self._open) < _MAX_DEPTH:
            self._open.append(span)

    def end(self, name: str, time_us: float) -> None:
        for depth in reversed(range(len(self._open))):
            if self._open[depth].name == name:
                self._advance(time_us)
                del self._open[depth:]
                return

    def _advance(self, time_us: float) -> None:
        """The innermost open span gets the time since the last event, so threads that overlap count once too."""
        time_us = max(time_us, self._now_us)
        if self._open:
            span = self._open[-1]
            self._roots[-1].end_us = time_us
            if span.phase:
                self.phases_us[span.compile_id][span.phase] += time_us - self._now_us
        self._now_us = time_us

    def reconcile(self) -> tuple[dict[str, float], dict[str, float]]:
        """Seconds by span name: first the unattributed time, then CUDA graph recording and autotuning."""
        ends = [root.end_us for root in self._roots]
        starts = [root.start_us for root in self._roots]
        for metric in self.compile_metrics:
            middle = (metric.start_us + metric.end_us) / 2
            index = bisect_left(ends, middle)
            if index < len(ends) and starts[index] <= metric.end_us:
                self._roots[index].counted_us += metric.duration_us
        unattributed: dict[str, float] = defaultdict(float)
        runtime: dict[str, float] = defaultdict(float)
        seen = 0
        for metric in sorted(self.runtime_metrics):
            # torch sets a run-time metric's start time only when the metric's first span has ended.
            first = max(seen, bisect_left(ends, metric.start_us - _SLACK_US - metric.duration_us))
            seen = max(seen, bisect_right(ends, metric.end_us + _SLACK_US))
            if (rest_us := _mark_runtime_roots(self._roots[first:seen], metric.duration_us)) > _SLACK_US:
                runtime["other"] += rest_us / 1e6
        for root in self._roots:
            is_runtime = root.is_runtime or (not root.counted_us and _RUNTIME_NAME.search(root.name))
            if root.uncounted_us >= 1:
                (runtime if is_runtime else unattributed)[root.name] += root.uncounted_us / 1e6
        return largest_first(unattributed), largest_first(runtime)


def _mark_runtime_roots(roots: list[_Root], duration_us: float) -> float:
    """Mark the roots that a run-time metric is made of, and return the part of its time that no root covers."""

    def likeliest_first(root: _Root) -> tuple[bool, float]:
        return not _RUNTIME_NAME.search(root.name), abs(root.uncounted_us - duration_us)

    for root in sorted(roots, key=likeliest_first):
        if root.counted_us or duration_us < 1:
            continue
        if _RUNTIME_NAME.search(root.name) or root.uncounted_us <= duration_us + _SLACK_US:
            root.is_runtime = True
            duration_us -= root.uncounted_us
    return duration_us


def largest_first(seconds: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 6) for name, value in sorted(seconds.items(), key=lambda item: -item[1])}
