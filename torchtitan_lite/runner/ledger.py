"""The results of a run in progress, saved after every verdict."""

import time
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from torchtitan_lite.results.events import Listener, Notice, Verdict
from torchtitan_lite.results.model import Environment, ReferenceRun, RunResult, TestResult
from torchtitan_lite.results.storage import save_results
from torchtitan_lite.runner.describe import blank_result, without_secrets
from torchtitan_lite.runner.plan import Work
from torchtitan_lite.suite.model import Selection


class Ledger:
    def __init__(
        self,
        out: Path,
        selection: Selection,
        works: Sequence[Work],
        device: str,
        environment: Environment,
        rerun: Sequence[str],
        listener: Listener,
    ) -> None:
        self._out = out
        self._listener = listener
        self._start = time.monotonic()
        self._positions = {test.name: position for position, test in enumerate(selection.tests)}
        runs = {work.test.name: work.runs for work in works if work.is_selected}
        self.result = RunResult(
            device=device,
            tests=[without_secrets(blank_result(t, runs.get(t.name, ()), rerun), t) for t in selection.tests],
            started_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            environment=environment,
            shard=selection.shard,
        )

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def enter(self, work: Work, result: TestResult) -> None:
        if not work.is_selected:
            figures = result.model_dump(include={"name", "started", "seconds", "artifact_bytes"}, exclude_none=True)
            self.result.references.append(ReferenceRun(folder=work.relative_folder, **figures))
            return
        result = self.result.tests[self._positions[result.name]] = without_secrets(result, work.test)
        result._output_dir = work.folder
        self.save()
        self._listener(Verdict(result))

    def warn(self, text: str) -> None:
        if text not in self.result.warnings:
            self.result.warnings.append(text)
            self._listener(Notice(text))

    def save(self) -> None:
        self.result.seconds = self.elapsed
        try:
            save_results(self.result, self._out)
        except OSError as error:
            self.warn(f"results.json could not be updated, and keeps the earlier verdicts: {error.strerror}")
