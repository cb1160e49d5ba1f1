"""Failed and inconclusive tests of earlier runs in an output folder, which stay on the page until they run again."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import write_atomically
from torchtitan_lite.core.folders import EARLIER_FAILURES
from torchtitan_lite.results.model import PROBLEMS, Model, RunResult, TestResult
from torchtitan_lite.results.storage import load_results


class EarlierFailure(Model):
    test: TestResult
    device: str
    started_at: str | None
    """When its run started, in ISO 8601."""


class _File(Model):
    version: Literal[1]
    failures: list[EarlierFailure]


def keep_earlier_failures(out: Path, left_out: Collection[str]) -> None:
    """Store the failures among the suite's tests that a new run leaves out. Call it before results.json is replaced."""
    file = out / EARLIER_FAILURES
    if _read(file) is None and file.exists():
        return  # Not our file, or one from a later release.
    failures = [failure for failure in failures_in_folder(out) if failure.test.name in left_out]
    if failures:
        write_atomically(file, _File(version=1, failures=failures).model_dump_json() + "\n")
    else:
        file.unlink(missing_ok=True)


def failures_in_folder(out: Path) -> list[EarlierFailure]:
    """Of every test whose latest result in this folder is a failure or is inconclusive."""
    latest = {failure.test.name: failure for failure in _read(out / EARLIER_FAILURES) or []}
    with suppress(UsageError):
        last = load_results(out)
        for test in last.tests:
            latest[test.name] = EarlierFailure(test=test, device=last.device, started_at=last.started_at)
    return [failure for failure in latest.values() if failure.test.status in PROBLEMS]


def load_earlier_failures(out: Path, result: RunResult) -> list[EarlierFailure]:
    """The stored failures of tests that are not in `result`."""
    current = {test.name for test in result.tests}
    return [failure for failure in _read(out / EARLIER_FAILURES) or [] if failure.test.name not in current]


def _read(file: Path) -> list[EarlierFailure] | None:
    try:
        return _File.model_validate_json(file.read_bytes()).failures
    except (OSError, ValidationError):
        return None
