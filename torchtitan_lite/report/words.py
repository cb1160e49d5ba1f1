"""The wording that all reports share."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from torchtitan_lite.results.run import FAILURES, RunResult, Status, TestResult

# Worst first, the order in which reports list tests.
STATUS_WORDS: dict[Status, str] = {
    "failed": "failed",
    "timeout": "timed out",
    "interrupted": "interrupted",
    "flaky": "flaky",
    "passed": "passed",
    "xfailed": "failed as expected",
    "skipped": "skipped",
}

_STYLES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Control characters, the marks that reorder text, and what XML and UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """The text without its colours, and with every other control character spelled out."""
    lines = _STYLES.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), lines)


def one_line(text: str, limit: int = 1000) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.{1 if count < 99.95 and unit != 'B' else 0}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def rank_list(ranks: Iterable[int]) -> str:
    """Such as "rank 2" or "ranks 0, 2-5"."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'' if len(ordered) == 1 else 's'} {', '.join(parts)}"


def cause(test: TestResult) -> str:
    """Why the test has its status; empty for a plain pass."""
    if test.reason:
        return test.reason
    if test.status == "flaky":
        first = test.attempts[0].reason if test.attempts else None
        return f"passed on attempt {max(len(test.attempts), 1) + 1}" + (f", after: {first}" if first else "")
    if test.diagnosis:
        return test.diagnosis.summary
    failed = [f"{check.name}: {check.detail}" for check in test.checks if check.passed is False]
    return failed[0] if failed else "no cause was recorded" if test.status in FAILURES else ""


def further_failures(test: TestResult) -> list[str]:
    """The failed checks that the cause does not already tell."""
    told = cause(test)
    failed = [check for check in test.checks if check.passed is False]
    untold = [check for check in failed if not check.detail or check.detail not in told]
    return [f"{check.name}: {check.detail or 'failed'}" for check in untold]


def error_ending(test: TestResult, most_lines: int) -> list[str]:
    """The end of the first error's traceback, from the start of a frame and without the lines of carets."""
    text = (test.diagnosis and test.diagnosis.first_error) or ""
    lines = [line for line in text.splitlines() if line.strip(" ^~")]
    if len(lines) <= most_lines:
        return lines
    lines = lines[-most_lines:]
    return lines[next((index for index, line in enumerate(lines) if line.lstrip().startswith('File "')), 0) :]


def torchrun_commands(test: TestResult) -> list[str]:
    return [job.command for job in test.jobs if job.command]


def tally_by_status(tests: Sequence[TestResult]) -> dict[Status, str]:
    counts = Counter(test.status for test in tests)
    return {status: f"{counts[status]:,} {word}" for status, word in STATUS_WORDS.items() if counts[status]}


def tally(tests: Sequence[TestResult]) -> str:
    return ", ".join(tally_by_status(tests).values()) or "no tests"


def short_commit(commit: str) -> str:
    return re.sub(r"^([0-9a-f]{12})[0-9a-f]+", r"\1", commit)


def moment(iso_8601: str) -> str:
    """Such as "2025-01-31 14:05 UTC"."""
    return re.sub(r"T(\d\d:\d\d)[\d:.]*", r" \1 ", iso_8601).replace("+00:00", "UTC").replace(" Z", " UTC").strip()


def headline(result: RunResult) -> str:
    shard = f", shard {result.shard.index}/{result.shard.count}" if result.shard else ""
    return f"{tally(result.tests)} in {duration(result.seconds)} on {result.device}{shard}"


def worst_first(tests: Sequence[TestResult]) -> list[TestResult]:
    order = list(STATUS_WORDS)
    return sorted(tests, key=lambda test: order.index(test.status))


def failures(result: RunResult) -> list[TestResult]:
    return [test for test in result.tests if test.status in FAILURES]


def sizes_by_kind(result: RunResult) -> dict[str, int]:
    """Bytes in the output folder, largest kind first."""
    sizes: Counter[str] = Counter()
    for test in result.tests:
        sizes.update(test.artifact_bytes)
    sizes["references"] = sum(sum(run.artifact_bytes.values()) for run in result.references)
    return {kind: count for kind, count in sizes.most_common() if count > 0}


def sizes_line(result: RunResult) -> str:
    sizes = sizes_by_kind(result)
    kinds = ", ".join(f"{kind} {size(count)}" for kind, count in sizes.items())
    return f"{size(sum(sizes.values()))}: {kinds}" if sizes else ""


def final_loss(test: TestResult) -> str:
    if not test.steps:
        return ""
    loss = test.steps[-1].loss
    return "" if loss is None else f"{loss:.4f}" if abs(loss) < 1e4 else f"{loss:.3g}"


def largest_error(test: TestResult) -> str:
    """The largest relative error against any reference; empty when nothing was compared, or it has no size."""
    if test.divergence and test.divergence.error is None:
        return ""
    every = (error for one in test.comparisons for series in one.series for error in series.errors)
    errors = [error for error in every if error is not None and math.isfinite(error)]
    return "" if not errors else f"{max(errors):.1e}" if max(errors) else "0"


def check_count(test: TestResult) -> str:
    made = [check.passed for check in test.checks if check.passed is not None]
    return f"{sum(made)}/{len(made)}" if made else ""
