"""The results of a run in progress. results.json is saved after every verdict."""

import os
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any, TypeVar

from pydantic import BaseModel

from torchtitan_lite.core.secrets import hide, secret_values
from torchtitan_lite.results.events import Listener, Notice, TestJudged
from torchtitan_lite.results.model import FOLDER_VERSION, Environment, ReferenceRun, RunResult, TestResult
from torchtitan_lite.results.storage import save_results
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import PlannedTest, rerun_command
from torchtitan_lite.suite.model import Selection, TestDefinition

M = TypeVar("M", bound=BaseModel)

# Programs look things up by these keys, so their values are never masked.
_IDENTIFIERS = frozenset({"name", "status", "kind", "folder", "logs", "adapter", "device", "check", "user_checks"})


class ResultStore:
    def __init__(
        self,
        options: RunOptions,
        selection: Selection,
        tests: Sequence[PlannedTest],
        device: str,
        environment: Environment,
        listener: Listener,
    ) -> None:
        self.started = time.monotonic()
        self._options = options
        self._listener = listener
        self._positions = {definition.name: position for position, definition in enumerate(selection.tests)}
        features = {test.name: test.trainer.features for test in tests if test.is_selected}
        self.result = RunResult(
            folder_version=FOLDER_VERSION,
            device=device,
            tests=[self._not_run(one, features.get(one.name, one.tags)) for one in selection.tests],
            started_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            environment=environment,
            shard=selection.shard,
            passed_earlier=list(options.passed_earlier),
        )

    def failure(self, test: PlannedTest, reason: str) -> TestResult:
        """The result of a test whose folder cannot be judged."""
        update = {"status": "failed", "reason": reason, "folder": test.relative_folder}
        return self._not_run(test.definition, test.trainer.features).model_copy(update=update)

    def add(self, test: PlannedTest, result: TestResult) -> None:
        if not test.is_selected:
            fields = result.model_dump(include={"name", "started", "seconds", "artifact_bytes"}, exclude_none=True)
            self.result.references.append(ReferenceRun(folder=test.relative_folder, **fields))
            return
        result = self.result.tests[self._positions[test.name]] = without_secrets(result, test.definition)
        result._output_dir = test.folder
        self.save()
        self._listener(TestJudged(result))

    def warn(self, text: str) -> None:
        if text not in self.result.warnings:
            self.result.warnings.append(text)
            self._listener(Notice(text))

    def save(self) -> None:
        self.result.seconds = time.monotonic() - self.started
        try:
            save_results(self.result, self._options.out)
        except OSError as error:
            self.warn(f"results.json could not be updated, and keeps the earlier verdicts: {error.strerror}")

    def _not_run(self, definition: TestDefinition, features: Sequence[str]) -> TestResult:
        result = TestResult(
            name=definition.name,
            status="skipped" if definition.skip else "interrupted",
            reason=definition.skip or "the run ended before this test did",
            ngpu=definition.ngpu,
            description=definition.description,
            tags=list(definition.tags),
            features=list(features),
            suite_file=str(definition.suite_file) if definition.suite_file else None,
            suite_line=definition.suite_line,
            rerun=rerun_command(definition, self._options),
        )
        return without_secrets(result, definition)


def without_secrets(content: M, definition: TestDefinition | None = None) -> M:
    """A copy that is safe to store: the secrets of the runner's environment, and of the test's, are masked."""
    secrets = secret_values(os.environ)
    if definition:
        secrets += secret_values({**definition.env, "remote cache": definition.remote_cache or ""})

    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in _IDENTIFIERS else masked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [masked(item) for item in value]
        if isinstance(value, str):
            # A file name that is not valid UTF-8 would stop the JSON from being written.
            return hide(value, secrets).encode(errors="replace").decode()
        return value

    return content.model_validate(masked(content.model_dump()))
