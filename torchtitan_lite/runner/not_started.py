"""A run that cannot start says so in its output folder, where the last run's reports would pass for its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path

from filelock import FileLock, Timeout

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import write_atomically
from torchtitan_lite.core.folders import PENDING_RESULTS, PREVIOUS_RESULTS, RESULTS
from torchtitan_lite.core.secrets import redact
from torchtitan_lite.core.text import one_line
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.results.earlier_failures import failures_in_folder, keep_earlier_failures
from torchtitan_lite.results.model import FOLDER_VERSION, RunResult, TestResult
from torchtitan_lite.results.output_folder import LOCK, MARKER, remove_reports
from torchtitan_lite.results.storage import load_results, save_results
from torchtitan_lite.runner.reuse import earlier_passes

_NO_TEST = "(start)"


@contextmanager
def reporting_a_failed_start(out: Path) -> Iterator[None]:
    """Wrap all of a command that runs tests into `out`, outside its hold on the folder."""
    began, before = _now(), _identity(out)
    try:
        yield
    except BaseException as error:
        if _identity(out) == before or not _has_results_since(out, began):
            report_failed_start(out, error)
        raise
    if (out / PREVIOUS_RESULTS).exists():  # `--last-failed` found nothing to run, so the verdicts from before stand.
        with suppress(OSError, UsageError), FileLock(out / LOCK, timeout=0):
            previous = load_results(out / PREVIOUS_RESULTS)
            save_results(previous, out)
            write_reports(previous, out)


def report_failed_start(out: Path, error: BaseException) -> None:
    """Replace the results and reports. A folder with none of ours, or one that a runner holds, is left alone."""
    if not os.path.exists(out / MARKER) and _results(out) is None:
        return
    lock = FileLock(out / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return
    except OSError:
        pass  # There is no room for the lock's file, so no runner has one.
    try:
        with suppress(OSError):  # The command reports its own error.
            replace_results(out, error)
    finally:
        lock.release()


def replace_results(out: Path, error: BaseException) -> None:
    """Deleting and renaming come first, since they work on a full disk and make room for the rest."""
    last, previous = _results(out) or RunResult(), out / PREVIOUS_RESULTS
    remove_reports(out)
    with suppress(OSError):
        keep_earlier_failures(out, {failure.test.name for failure in failures_in_folder(out)})
    if (out / PENDING_RESULTS).exists():
        with suppress(OSError):
            save_results(last, out)
    if not previous.exists():  # After two failed starts in a row, it still holds the last verdicts.
        with suppress(FileNotFoundError):
            (out / RESULTS).rename(previous)
    (out / PENDING_RESULTS).unlink(missing_ok=True)
    cause = "its arguments were refused" if isinstance(error, SystemExit) else str(error) or type(error).__name__
    cause = redact(cause, os.environ, sys.argv).encode(errors="replace").decode()
    passes = earlier_passes(last)
    result = RunResult(
        folder_version=FOLDER_VERSION,
        tests=[
            TestResult(name=_NO_TEST, status="interrupted", reason=f"the run did not start: {one_line(cause, 2000)}")
        ],
        started_at=_now(),
        passed_earlier=sorted(passes),
        definitions=passes,
        warnings=[f"the verdicts of the last run are in {PREVIOUS_RESULTS}"] if previous.exists() else [],
    )
    write_atomically(out / RESULTS, result.model_dump_json(by_alias=True) + "\n")
    write_reports(result, out)


def _results(out: Path) -> RunResult | None:
    try:
        return load_results(out / RESULTS)
    except UsageError:
        return None


def _has_results_since(out: Path, began: str) -> bool:
    return (result := _results(out)) is not None and (result.started_at or "") >= began


def _identity(out: Path) -> tuple[int, int] | None:
    try:
        status = (out / RESULTS).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
