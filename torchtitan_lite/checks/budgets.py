"""Budgets: a test's metrics stay within the limits of its `expect` table."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from torchtitan_lite.checks.base import CheckResult, check, failed, passed
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.folders import CHECKPOINT
from torchtitan_lite.evidence.load import Evidence

_NO_COMPILE = "the test left no compile trace, so nothing was compiled"


class _Metric(NamedTuple):
    value: float | None
    text: str
    """The value with its unit or, with no value, why it is missing."""
    cause: str = ""


@check(required=True, reads_training=False)
def budgets(evidence: Evidence) -> Iterator[CheckResult]:
    for name, measure in _BUDGETS.items():
        if (limit := getattr(evidence.manifest.expect, name)) is not None:
            if (metric := measure(evidence)).value is None and evidence.why_unknown:
                raise MissingEvidence(evidence.why_unknown)
            yield replace(_compare(name, metric, limit), is_secondary=True)


def _compare(name: str, metric: _Metric, limit: float) -> CheckResult:
    if metric.value is None:  # The test asked for this budget, so it does not pass without it.
        return failed(name, f"could not be measured: {metric.text}")
    if metric.value <= limit:
        return passed(name, f"{metric.text}, within the budget of {limit:g}")
    what, fix = f"{metric.text}, over the budget of {limit:g}", f"if that is meant, raise expect.{name}"
    return failed(name, what, evidence=[metric.cause] if metric.cause else [], fix=fix)


def _recompiles(evidence: Evidence) -> _Metric:
    if not evidence.compile or not evidence.compile.ranks:
        return _Metric(None, _NO_COMPILE)
    # The first step settles shapes and layouts. A job that takes no step has no such allowance.
    late = [
        (rank.rank, recompile)
        for rank in evidence.compile.ranks
        for recompile in rank.recompiles
        if recompile.step != 1 or not evidence.training.steps
    ]
    after = " after the first step" if evidence.training.steps else ""
    if not late:
        return _Metric(0, f"no recompile{after}")
    ((worst, count),) = Counter(rank for rank, _ in late).most_common(1)
    first = next(recompile for rank, recompile in late if rank == worst)
    when = f" at step {first.step}" if first.step and evidence.training.steps else ""
    text = f"{count} recompile{'s' * (count > 1)}{after} on rank {worst}"
    return _Metric(count, text, f"{first.frame} recompiled{when} because {first.guard}")


def _graph_breaks(evidence: Evidence) -> _Metric:
    if not evidence.compile or not evidence.compile.ranks:
        return _Metric(None, _NO_COMPILE)
    count = evidence.compile.graph_breaks
    if not count:
        return _Metric(0, "no graph break")
    first = max(evidence.compile.ranks, key=lambda rank: len(rank.graph_breaks)).graph_breaks[0]
    where = f"at {first.source}: " if first.source else ""
    return _Metric(count, f"{count} graph break{'s' * (count > 1)}", where + first.reason)


def _compile_seconds(evidence: Evidence) -> _Metric:
    if not evidence.compile or not evidence.compile.ranks:
        return _Metric(None, _NO_COMPILE)
    frames = [frame for rank in evidence.compile.ranks for frame in rank.frames if frame.seconds]
    if not frames:
        return _Metric(None, "the compile trace holds no finished compile")
    longest = max(frames, key=lambda frame: frame.seconds)
    seconds = evidence.compile.seconds
    return _Metric(seconds, f"{seconds:.4g} s of compiling", f"{longest.name} took {longest.seconds:.4g} s")


def _cache_wait_seconds(evidence: Evidence) -> _Metric:
    waits = evidence.cache_waits
    if not waits:
        return _Metric(None, "no remote cache was asked; set remote_cache on a test that compiles with inductor")
    if all(wait.errors == wait.count for wait in waits):
        return _Metric(None, "the remote cache never answered")
    by_rank = {rank: sum(wait.seconds for wait in waits if wait.rank == rank) for rank in {w.rank for w in waits}}
    rank = max(by_rank, key=by_rank.__getitem__)
    longest = max((wait for wait in waits if wait.rank == rank), key=lambda wait: wait.longest_seconds)
    cause = f"the longest {longest.operation} on {longest.cache} took {longest.longest_seconds:.3g} s"
    return _Metric(by_rank[rank], f"rank {rank} waited {by_rank[rank]:.3g} s for the remote cache", cause)


def _peak_memory_mb(evidence: Evidence) -> _Metric:
    if evidence.peak_memory_mb is None:
        return _Metric(None, "no rank lived to record its memory, or none used its device")
    return _Metric(evidence.peak_memory_mb, f"a peak of {evidence.peak_memory_mb:.1f} MB on one rank")


def _collectives_per_step(evidence: Evidence) -> _Metric:
    if evidence.collectives_per_step is None:
        return _Metric(None, "no step's collectives were recorded")
    return _Metric(evidence.collectives_per_step, f"{evidence.collectives_per_step} collectives in a step")


def _artifact_mb(evidence: Evidence) -> _Metric:
    """The budget is for what a pass leaves behind."""
    keeps_all = evidence.manifest.keeps_checkpoints
    sizes = {kind: size for kind, size in evidence.files.sizes.items() if keeps_all or kind != CHECKPOINT}
    if not sizes:
        return _Metric(None, "the test's folder was not sized")
    kind, most = max(sizes.items(), key=lambda item: item[1])
    total = sum(sizes.values()) / 1e6
    return _Metric(total, f"{total:.4g} MB of files", f"{most / 1e6:.4g} MB of it is {kind}")


_BUDGETS: dict[str, Callable[[Evidence], _Metric]] = {
    "max_recompiles": _recompiles,
    "max_graph_breaks": _graph_breaks,
    "max_compile_seconds": _compile_seconds,
    "max_cache_wait_seconds": _cache_wait_seconds,
    "max_peak_memory_mb": _peak_memory_mb,
    "max_collectives_per_step": _collectives_per_step,
    "max_artifact_mb": _artifact_mb,
}
