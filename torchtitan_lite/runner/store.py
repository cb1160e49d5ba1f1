"""The results of a run in progress. Each verdict is on disk before it is announced."""

import os
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.secrets import hide, redact_args, secret_values
from torchtitan_lite.results.events import Listener, Notice, TestJudged
from torchtitan_lite.results.model import FOLDER_VERSION, Environment, ReferenceRun, RunResult, TestResult
from torchtitan_lite.results.storage import ResultsWriter
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import PlannedTest, rerun_command
from torchtitan_lite.runner.reuse import definition_digests
from torchtitan_lite.suite.model import Selection, TestDefinition

M = TypeVar("M", bound=BaseModel)

NOT_RUN = "the run ended before this test did"
# Programs look things up by these fields, or checks read them back, so they are never masked.
_IDENTIFIERS = frozenset(
    {"name", "folder", "logs", "adapter", "device", "user_checks", "cwd", "checkpoint_folders", "hidden_precisions"}
    | {"shards", "replicas", "expect", "tolerance", "fail_on", "ignore", "allow_unchecked", "id", "quantity"}
)
# An adapter's other settings are choices, which its checks parse.
_FREE_TEXT_SETTINGS = ("description", "path", "folder", "file", "url")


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
            tests=[
                self._not_run(one, features[one.name] if one.name in features else _features(one))
                for one in selection.tests
            ],
            started_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            environment=environment,
            shard=selection.shard,
            passed_earlier=sorted(options.passed_earlier),
            definitions={**options.passed_earlier, **definition_digests(selection, device)},
        )
        self._writer = ResultsWriter(self.result, options.out)

    def failure(self, test: PlannedTest, reason: str) -> TestResult:
        """The result of a test whose folder cannot be judged."""
        update = {"status": "failed", "reason": reason, "folder": test.relative_folder}
        return self._not_run(test.definition, test.trainer.features).model_copy(update=update)

    def add(self, test: PlannedTest, result: TestResult) -> None:
        """`result` has its secrets masked."""
        if not test.is_selected:
            fields = result.model_dump(include={"name", "started", "seconds", "artifact_bytes"}, exclude_none=True)
            self.result.references.append(ReferenceRun(folder=test.relative_folder, **fields))
            return
        self.result.tests[self._positions[test.name]] = result
        result._output_dir = test.folder
        self.save(result)
        self._listener(TestJudged(result))

    def add_cached(self, test: PlannedTest, stored: TestResult) -> None:
        """The entry may have moved in its suite since."""
        now = self._not_run(test.definition, ()).model_dump(include={"suite_file", "suite_line", "rerun"})
        self.add(test, stored.model_copy(update={**now, "cached": True, "started": None}))

    def warn(self, text: str) -> None:
        if text not in self.result.warnings:
            self.result.warnings.append(text)
            self._listener(Notice(text))

    def start(self) -> None:
        """Replace the last run's results, which must never pass for this run's."""
        try:
            self._writer.start()
        except OSError as error:
            raise UsageError(f"cannot write into {self._options.out}: {error.strerror}") from None

    def save(self, new_verdict: TestResult | None = None) -> None:
        self.result.seconds = time.monotonic() - self.started
        try:
            self._writer.add(new_verdict) if new_verdict else self._writer.rewrite()
        except OSError as error:
            self.warn(f"results.json could not be updated, and keeps the earlier verdicts: {error.strerror}")

    def _not_run(self, definition: TestDefinition, features: Sequence[str]) -> TestResult:
        result = TestResult(
            name=definition.name,
            status="skipped" if definition.skip else "interrupted",
            reason=definition.skip or NOT_RUN,
            ngpu=definition.ngpu,
            description=definition.description,
            tags=list(definition.tags),
            features=list(features),
            suite_file=str(definition.suite_file) if definition.suite_file else None,
            suite_line=definition.suite_line,
            rerun=rerun_command(definition, self._options),
        )
        return without_secrets(result, definition)


def _features(skipped: TestDefinition) -> Sequence[str]:
    """None for a test that the suite skips or that does not fit, since its options were never validated."""
    return adapter_for(skipped).plan(skipped, Path(skipped.name), "cpu").features if skipped.cannot_run_here else ()


def without_secrets(content: M, definition: TestDefinition | None = None) -> M:
    """A copy that is safe to store: the secrets of the runner's variables, and of the test's own, are masked."""
    secrets = secret_values(os.environ)
    if definition:
        env = {**definition.env, "remote cache": definition.remote_cache or ""}
        secrets = sorted(secrets + secret_values(env, definition.all_args), key=len, reverse=True)

    def masked(value: Any, field: str) -> Any:
        if isinstance(value, str):
            # A file name that is not valid UTF-8 would stop the JSON from being written.
            return hide(value, secrets).encode(errors="replace").decode()
        if isinstance(value, BaseModel):
            return value.model_copy(
                update={name: masked(getattr(value, name), name) for name in _text_fields(type(value))}
            )
        if isinstance(value, dict) and field == "settings":
            return {key: setting(key, item) for key, item in value.items()}
        if isinstance(value, dict):
            return {key: masked(item, "") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(masked(item, "") for item in (redact_args(value, {}) if field == "overrides" else value))
        return value

    def setting(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return masked(value, "settings")
        return masked(value, "") if key.endswith(_FREE_TEXT_SETTINGS) else value

    return masked(content, "")


@cache
def _text_fields(kind: type[BaseModel]) -> list[str]:
    def is_choice(annotation: Any) -> bool:
        return get_origin(annotation) is Literal or any(map(is_choice, get_args(annotation)))

    return [
        name
        for name, field in kind.model_fields.items()
        if name not in _IDENTIFIERS and not is_choice(field.annotation)
    ]
