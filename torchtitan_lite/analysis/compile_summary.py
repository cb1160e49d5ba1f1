"""What all the ranks of a test, or of any job, compiled."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from torchtitan_lite.analysis.compile_trace import read_compile_trace
from torchtitan_lite.analysis.trace_input import Progress, find_files
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import ATTEMPTS, COMPILE_TRACE
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.results.model import CompileSummary, RankCompile

TLPARSE_FOLDER = "tlparse"


def summarize_compile(test_dir: Path) -> CompileSummary | None:
    """None when the test compiled nothing."""
    files = compile_trace_files(test_dir / COMPILE_TRACE)
    return summarize_compile_files(files) if files else None


def compile_trace_files(folder: Path) -> list[Path]:
    files = find_files(folder, (".log", ".log.gz"), skip=(TLPARSE_FOLDER, ATTEMPTS))
    return [path for path in files if path.name.startswith("dedicated_log_torch_trace")] or files


def summarize_compile_files(files: Sequence[Path], progress: Progress | None = None) -> CompileSummary:
    """A file that cannot be read gives a warning and no entry in `ranks`."""
    ranks = []
    warnings = []
    for path in files:
        try:
            rank, about_file = read_compile_trace(path, progress)
        except UsageError as error:
            warnings.append(str(error))
        else:
            ranks.append(rank)
            warnings += about_file
    ranks.sort(key=lambda rank: (rank.run, rank.rank is None, rank.rank or 0))
    return CompileSummary(
        seconds=round(_largest(ranks, lambda rank: rank.seconds), 6),
        unattributed_seconds=round(_largest(ranks, lambda rank: sum(rank.unattributed.values())), 6),
        recompiles=int(_largest(ranks, lambda rank: len(rank.recompiles))),
        graph_breaks=int(_largest(ranks, lambda rank: len(rank.graph_breaks))),
        ranks=ranks,
        warnings=warnings + _different_graphs(ranks),
    )


def _largest(ranks: list[RankCompile], figure: Callable[[RankCompile], float]) -> float:
    """A rank's runs add up. Files that name no rank are each a process of their own."""
    totals: dict[tuple[str, int], float] = defaultdict(float)
    for index, rank in enumerate(ranks):
        totals[("file", index) if rank.rank is None else ("rank", rank.rank)] += figure(rank)
    return max(totals.values(), default=0.0)


def _different_graphs(ranks: list[RankCompile]) -> list[str]:
    runs: dict[int, dict[frozenset[str], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        if rank.rank is not None:
            runs[rank.run][frozenset(frame.graph for frame in rank.frames if frame.graph)].append(rank.rank)
    return [
        f"ranks compiled different graphs{f' in run {run}' if len(runs) > 1 else ''}: "
        + " against ".join(rank_list(group) for group in groups.values())
        for run, groups in runs.items()
        if len(groups) > 1
    ]
