"""results.json on disk."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text, write_atomically
from torchtitan_lite.core.folders import PENDING_RESULTS, PREVIOUS_RESULTS, RESULTS
from torchtitan_lite.results.model import SCHEMA, RunResult, TestResult

MAX_RESULTS_BYTES = 1024**3
# What a verdict adds to the budget for rewriting results.json. That takes a few milliseconds.
_BYTES_PER_VERDICT = 256 * 1024


def save_results(result: RunResult, out: Path) -> int:
    """Returns the length of the text."""
    text = result.model_dump_json(by_alias=True) + "\n"
    write_atomically(out / RESULTS, text)
    (out / PENDING_RESULTS).unlink(missing_ok=True)
    (out / PREVIOUS_RESULTS).unlink(missing_ok=True)
    return len(text)


class ResultsWriter:
    """Stores a run's verdicts as they come, at a cost that grows only with their number.

    A large results.json is rewritten less often than once a verdict. Verdicts in between go into a second file,
    which `load_results` reads too.
    """

    def __init__(self, result: RunResult, out: Path) -> None:
        self._result = result
        self._out = out
        self._debt = 0

    def start(self) -> None:
        if (self._out / PENDING_RESULTS).exists():  # A killed run's verdicts must not be read as this run's.
            with suppress(UsageError):
                save_results(load_results(self._out), self._out)
            (self._out / PENDING_RESULTS).unlink(missing_ok=True)
        self.rewrite()

    def add(self, verdict: TestResult) -> None:
        self._debt -= _BYTES_PER_VERDICT
        if self._debt <= 0:
            self.rewrite()
        else:
            with (self._out / PENDING_RESULTS).open("a", encoding="utf-8") as pending:
                pending.write(verdict.model_dump_json() + "\n")

    def rewrite(self) -> None:
        self._debt = save_results(self._result, self._out)


def load_results(path: Path) -> RunResult:
    """Read a results file, or the one in an output folder."""
    file = path / RESULTS if path.is_dir() else path
    try:
        data = json.loads(read_text(file, MAX_RESULTS_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file}: not valid JSON: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("schema"), int) or "tests" not in data:
        raise UsageError(f"{file}: not a results file of titan-test")
    if data["schema"] > SCHEMA:
        raise UsageError(f"{file}: schema {data['schema']} is from a later release; upgrade torchtitan-lite")
    try:
        result = RunResult.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{file}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if file.name == RESULTS:
        pending = _pending_verdicts(file.with_name(PENDING_RESULTS))
        result.tests = [pending.get(test.name, test) if test.status == "interrupted" else test for test in result.tests]
    return result


def _pending_verdicts(file: Path) -> dict[str, TestResult]:
    verdicts = {}
    with suppress(OSError), file.open("rb") as lines:
        for line in lines:
            with suppress(ValidationError):  # A kill or a full disk cuts a line short.
                verdict = TestResult.model_validate_json(line)
                verdicts[verdict.name] = verdict
    return verdicts
