"""Holds a test's figures against the budgets in its `expect` table."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torchtitan_lite.results.model import Check, TestResult
from torchtitan_lite.suite.model import Expect

_NO_COMPILE = "the test left no compile trace, so nothing was compiled"


class _Figure(NamedTuple):
    value: float | None
    words: str
    """The figure in words or, with no value, why it is missing."""
    cause: str = ""


def check_budgets(expect: Expect, result: TestResult) -> list[Check]:
    limits = {name: getattr(expect, name) for name in _BUDGETS}
    return [_check(name, limit, _BUDGETS[name](result)) for name, limit in limits.items() if limit is not None]


def _check(name: str, limit: float, figure: _Figure) -> Check:
    if figure.value is None:
        return Check(name=name, passed=False, detail=f"could not be measured: {figure.words}")
    if figure.value <= limit:
        return Check(name=name, passed=True, detail=f"{figure.words}, within the budget of {limit:g}")
    cause = f": {figure.cause}" if figure.cause else ""
    return Check(name=name, passed=False, detail=f"{figure.words}, over the budget of {limit:g}{cause}")


def _recompiles(result: TestResult) -> _Figure:
    if not result.compile or not result.compile.ranks:
        return _Figure(None, _NO_COMPILE)
    # The first step settles shapes and layouts. A job that takes no step has no such allowance.
    late = [
        (rank.rank, recompile)
        for rank in result.compile.ranks
        for recompile in rank.recompiles
        if recompile.step != 1 or not result.steps
    ]
    after = " after the first step" if result.steps else ""
    if not late:
        return _Figure(0, f"no recompile{after}")
    ((worst, count),) = Counter(rank for rank, _ in late).most_common(1)
    first = next(recompile for rank, recompile in late if rank == worst)
    when = f" at step {first.step}" if first.step and result.steps else ""
    words = f"{count} recompile{'s' * (count > 1)}{after} on rank {worst}"
    return _Figure(count, words, f"{first.frame} recompiled{when} because {first.guard}")


def _graph_breaks(result: TestResult) -> _Figure:
    if not result.compile or not result.compile.ranks:
        return _Figure(None, _NO_COMPILE)
    count = result.compile.graph_breaks
    if not count:
        return _Figure(0, "no graph break")
    first = max(result.compile.ranks, key=lambda rank: len(rank.graph_breaks)).graph_breaks[0]
    where = f"at {first.source}: " if first.source else ""
    return _Figure(count, f"{count} graph break{'s' * (count > 1)}", where + first.reason)


def _compile_seconds(result: TestResult) -> _Figure:
    if not result.compile or not result.compile.ranks:
        return _Figure(None, _NO_COMPILE)
    frames = [frame for rank in result.compile.ranks for frame in rank.frames if frame.seconds]
    if not frames:
        return _Figure(None, "the compile trace holds no finished compile")
    longest = max(frames, key=lambda frame: frame.seconds)
    seconds = result.compile.seconds
    return _Figure(seconds, f"{seconds:.4g} s of compiling", f"{longest.name} took {longest.seconds:.4g} s")


def _cache_wait_seconds(result: TestResult) -> _Figure:
    waits = result.cache_waits
    if not waits:
        return _Figure(None, "no remote cache was asked; set remote_cache on a test that compiles with inductor")
    if all(wait.errors == wait.count for wait in waits):
        return _Figure(None, "the remote cache never answered")
    by_rank = {rank: sum(wait.seconds for wait in waits if wait.rank == rank) for rank in {w.rank for w in waits}}
    rank = max(by_rank, key=by_rank.__getitem__)
    longest = max((wait for wait in waits if wait.rank == rank), key=lambda wait: wait.longest_seconds)
    cause = f"the longest {longest.operation} on {longest.cache} took {longest.longest_seconds:.3g} s"
    return _Figure(by_rank[rank], f"rank {rank} waited {by_rank[rank]:.3g} s for the remote cache", cause)


def _peak_memory_mb(result: TestResult) -> _Figure:
    if result.peak_memory_mb is None:
        return _Figure(None, "no rank lived to record its memory, or none used its device")
    return _Figure(result.peak_memory_mb, f"a peak of {result.peak_memory_mb:.1f} MB on one rank")


def _collectives_per_step(result: TestResult) -> _Figure:
    if result.collectives_per_step is None:
        return _Figure(None, "no step's collectives were recorded")
    return _Figure(result.collectives_per_step, f"{result.collectives_per_step} collectives in a step")


def _artifact_mb(result: TestResult) -> _Figure:
    if not result.artifact_bytes:
        return _Figure(None, "the test's folder was not sized")
    kind, most = max(result.artifact_bytes.items(), key=lambda item: item[1])
    total = sum(result.artifact_bytes.values()) / 1e6
    return _Figure(total, f"{total:.4g} MB of files", f"{most / 1e6:.4g} MB of it is {kind}")


_BUDGETS: dict[str, Callable[[TestResult], _Figure]] = {
    "max_recompiles": _recompiles,
    "max_graph_breaks": _graph_breaks,
    "max_compile_seconds": _compile_seconds,
    "max_cache_wait_seconds": _cache_wait_seconds,
    "max_peak_memory_mb": _peak_memory_mb,
    "max_collectives_per_step": _collectives_per_step,
    "max_artifact_mb": _artifact_mb,
}
