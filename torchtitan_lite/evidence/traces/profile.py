"""Summarizes one profiler trace, or the traces of all ranks."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import ATTEMPTS, PROFILE_TRACE
from torchtitan_lite.evidence.traces.reading import Progress, find_files, job_number
from torchtitan_lite.results.model import ProfileSummary

_OPERATORS_IN_RESULTS = 50


def summarize_profiles(test_dir: Path) -> ProfileSummary | None:
    """None when the test left no profile. The totals cover all operators, but only the slowest are listed."""
    files = profile_files(test_dir / PROFILE_TRACE)
    if not files:
        return None
    summary = summarize_profile_files(files)
    del summary.ops[_OPERATORS_IN_RESULTS:]
    return summary


def profile_files(folder: Path) -> list[Path]:
    return find_files(folder, (".json", ".json.gz"), skip=(ATTEMPTS,))


def summarize_profile_files(files: Sequence[Path], progress: Progress | None = None) -> ProfileSummary:
    """Operators add up over all files. Ranks are compared in the last window that most ranks recorded.

    A file that cannot be read gives a warning.
    """
    # numpy is slow to import, and most tests have no profile.
    from torchtitan_lite.evidence.traces.profile_events import OperatorTable, load_events
    from torchtitan_lite.evidence.traces.profile_ranks import Activity, compare_ranks, rank_activity

    table = OperatorTable()
    by_rank: dict[tuple[int, int], list[Activity]] = defaultdict(list)
    warnings = []
    for path in files:
        try:
            events = load_events(path, progress)
        except UsageError as error:
            warnings.append(str(error))
            continue
        warnings += events.warnings
        table.add(events)
        if events.rank is not None and (len(files) > 1 or path.parent.name == PROFILE_TRACE):
            by_rank[job_number(path), events.rank].append(rank_activity(events, events.rank))
        del events  # Free the memory before the next file is loaded.

    windows: dict[tuple[int, int], list[Activity]] = defaultdict(list)
    for (job, _), activities in sorted(by_rank.items()):
        for number, activity in enumerate(sorted(activities, key=lambda one: one.start)):
            windows[job, number].append(activity)
    ops = table.operators()
    summary = ProfileSummary(
        self_cpu_us=round(sum(op.self_cpu_us for op in ops), 3),
        self_device_us=round(sum(op.self_device_us for op in ops), 3),
        probe_us=table.probe_ns / 1000,
        ops=ops,
        warnings=warnings,
    )
    if not windows:
        return summary
    fullest = max(windows, key=lambda window: (len(windows[window]), window))
    return summary.model_copy(update=vars(compare_ranks(windows[fullest])))
