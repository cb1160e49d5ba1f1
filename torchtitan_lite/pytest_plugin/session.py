"""Collects a suite's tests as pytest items, and runs them on one runner for the whole pytest session."""

import os
import re
import shlex
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import pytest

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.text import one_line, printable
from torchtitan_lite.pytest_plugin import CURRENT_ITEM, NOT_CHECKED
from torchtitan_lite.report import findings, wording
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.results.earlier_failures import failures_in_folder
from torchtitan_lite.results.model import FOLDER_VERSION, PROBLEMS, RunResult, TestResult
from torchtitan_lite.results.storage import save_results
from torchtitan_lite.runner.not_started import report_failed_start
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import Candidates, Criteria, load_definition, load_tests, select
from torchtitan_lite.runner.store import NOT_RUN, without_secrets
from torchtitan_lite.suite.config_dir import is_suite
from torchtitan_lite.suite.definitions import OverrideDefinitions
from torchtitan_lite.suite.loading import check_together
from torchtitan_lite.suite.model import DEFAULT_NGPU, MAX_RANKS, Selection, TestDefinition

_SESSION_RUNNER = pytest.StashKey["SessionRunner"]()


def session_runner(config: pytest.Config) -> "SessionRunner":
    if _SESSION_RUNNER not in config.stash:
        config.stash[_SESSION_RUNNER] = SessionRunner(config)
        config.add_cleanup(config.stash[_SESSION_RUNNER].close)
    return config.stash[_SESSION_RUNNER]


def with_pytest_flags(text: object) -> str:
    return re.sub(r"--(ngpu|device|launcher)\b", r"--titan-\1", str(text))


class SessionRunner:
    """One runner, and so one warm server, for a whole pytest session."""

    def __init__(self, config: pytest.Config) -> None:
        self.exit_status = 0
        """pytest's, once it has ended. It is set only with `--titan-out`."""
        self._config = config
        self._resources = ExitStack()
        self._runner: Runner | None = None
        self._out = Path()
        self._runs: list[RunResult] = []
        self._names: set[str] = set()

    @property
    def criteria(self) -> Criteria:
        ngpu = self._config.getoption("titan_ngpu")
        if ngpu is not None and not 1 <= ngpu <= MAX_RANKS:
            raise UsageError(f"--ngpu takes a number from 1 to {MAX_RANKS}")
        return Criteria(ngpu=ngpu or DEFAULT_NGPU)

    def run_definition(self, definition: OverrideDefinitions, *references: OverrideDefinitions) -> TestResult:
        __tracebackhide__ = True
        try:
            tests = [_load(each) for each in (definition, *references)]
            check_together(tests)
            selection = select(tests, replace(self.criteria, tests=[tests[0].name]))
            if reason := selection.tests[0].skip:
                pytest.skip(with_pytest_flags(reason))
            return self.run(selection)
        except UsageError as error:
            raise ValueError(with_pytest_flags(error)) from None

    def run(self, selection: Selection) -> TestResult:
        """`selection` holds one test."""
        [test] = selection.tests
        test = replace(test, name=self._unused_name(test.name, list(selection.references)))
        runner = self._open_runner()
        left_out = (selection.left_out | self._failed_elsewhere(test)) - {test.name}
        try:
            self._runs.append(runner.run(replace(selection, tests=(test,), left_out=left_out)))
        except (KeyboardInterrupt, UsageError) as error:
            # Without this test, the session's reports would show only passes.
            stopped = TestResult(name=test.name, status="interrupted", reason=str(error) or NOT_RUN, ngpu=test.ngpu)
            stopped = without_secrets(stopped, test)
            self._runs.append(RunResult(folder_version=FOLDER_VERSION, tests=[stopped]))
            raise
        [result] = self._runs[-1].tests
        result.rerun = self._pytest_command()
        if item := self._config.stash.get(CURRENT_ITEM, None):
            item.add_report_section("call", NOT_CHECKED, "\n".join(map(one_line, wording.unchecked_lines([result]))))
        return result

    def _failed_elsewhere(self, test: TestDefinition) -> set[str]:
        """The folder's failures from other suites and from the fixture, which pytest may not have collected."""
        failed = (failure.test for failure in failures_in_folder(self._out))
        return {other.name for other in failed if not test.suite_file or other.suite_file != str(test.suite_file)}

    def _pytest_command(self) -> str | None:
        """The command that runs the current item alone, from the folder in which pytest was started."""
        if (item := self._config.stash.get(CURRENT_ITEM, None)) is None:
            return None
        file = os.path.relpath(item.path, self._config.invocation_params.dir)
        command = ["pytest", f"{file}::{item.nodeid.partition('::')[2]}"]
        for name in ("ngpu", "device", "launcher", "out"):
            if (value := self._config.getoption(f"titan_{name}")) not in (None, "auto"):
                command.append(f"--titan-{name}={value}")
        return shlex.join(command)

    def close(self) -> None:
        """Write reports that cover all tests. Each call of the runner reported only its own test."""
        if not self._runs:
            self._resources.close()
            if self.exit_status:
                cause = f"pytest ended with exit code {self.exit_status} before any test ran; see its output"
                report_failed_start(self._chosen_folder(), UsageError(cause))
            return
        with self._resources:
            tests = [test for run in self._runs for test in run.tests]
            references = {reference.folder: reference for run in self._runs for reference in run.references}
            seconds = sum(run.seconds for run in self._runs)
            definitions = {name: digest for run in self._runs for name, digest in run.definitions.items()}
            merged = self._runs[0].model_copy(
                update={
                    "definitions": definitions,
                    "tests": tests,
                    "references": list(references.values()),
                    "seconds": seconds,
                }
            )
            save_results(merged, self._out)
            for problem in write_reports(merged, self._out):
                warnings.warn(problem, stacklevel=1)
        if not self._config.getoption("titan_out") and not any(test.status in PROBLEMS for test in tests):
            shutil.rmtree(self._out, ignore_errors=True)

    def _open_runner(self) -> Runner:
        if self._runner is None:
            option = self._config.getoption
            if option("titan_out"):
                self._out = self._chosen_folder()
            elif not self._out.is_absolute():
                self._out = Path(tempfile.mkdtemp(prefix="titan-test-"))
            options = RunOptions(
                self._out, self.criteria.ngpu, option("titan_device"), option("titan_launcher") or "auto"
            )
            self._runner = self._resources.enter_context(Runner(options))
        return self._runner

    def _chosen_folder(self) -> Path:
        worker = os.environ.get("PYTEST_XDIST_WORKER", "")
        return self._config.invocation_params.dir / self._config.getoption("titan_out") / worker

    def _unused_name(self, name: str, references: Sequence[str]) -> str:
        """Two suites, or two calls of the fixture, may use one name, but each test needs its own folder."""
        numbered = (name if number == 1 else f"{name}-{number}" for number in count(1))
        unused = next(each for each in numbered if each.casefold() not in self._names and each not in references)
        self._names.add(unused.casefold())
        return unused


def _load(definition: OverrideDefinitions) -> TestDefinition:
    if not isinstance(definition, OverrideDefinitions):
        raise UsageError(f"titan_run takes OverrideDefinitions, not {type(definition).__name__}")
    test, *others = load_definition(definition)
    if others:
        raise UsageError(f"{test.origin}: titan_run runs one test; use pytest.mark.parametrize for a matrix")
    return test


# As markers, tags of these names would change how pytest runs the test.
_ACTIVE_MARKERS = frozenset({"filterwarnings", "parametrize", "skip", "skipif", "timeout", "usefixtures", "xfail"})


class SuiteFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            if self.path.suffix == ".toml" and not is_suite(self.path):
                return
            candidates = Candidates(load_tests([self.path]), session_runner(self.config).criteria)
        except UsageError as error:
            raise self.CollectError(with_pytest_flags(error)) from None
        for test in candidates.unsharded().tests:
            yield SuiteTest.from_parent(self, name=test.name, test=test, candidates=candidates)


class SuiteTest(pytest.Item):
    def __init__(self, *, test: TestDefinition, candidates: Candidates, **node: Any) -> None:
        super().__init__(**node)
        self._test = test
        self._candidates = candidates
        self.add_marker("titan")
        if test.skip:
            self.add_marker(pytest.mark.skip(reason=with_pytest_flags(test.skip)))
        self.extra_keyword_matches.update(test.tags)
        for tag in test.tags:
            if tag.isidentifier() and not tag.startswith("_") and tag not in _ACTIVE_MARKERS:
                if (line := f"{tag}: a tag in a titan-test suite") not in self.config.getini("markers"):
                    self.config.addinivalue_line("markers", line)
                self.add_marker(tag)

    def runtest(self) -> None:
        result = session_runner(self.config).run(self._candidates.unsharded(only=[self._test.name]))
        notes = [f"{check.name}: {check.detail}" for check in result.checks] + result.warnings
        self.add_report_section("call", "checks", printable("\n".join(notes)))
        if result.status == "xfailed":
            pytest.xfail(one_line(wording.cause(result)))
        if result.status != "passed":
            pytest.fail(_explain(result), pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, UsageError):
            return with_pytest_flags(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (self._test.suite_line or 1) - 1, self.name


def _explain(result: TestResult) -> str:
    out = result.output_dir and result.output_dir.parents[len(Path(result.folder or result.name).parts) - 1]
    lines = findings.as_lines(findings.failure_fields(result, out))
    lines = [f"the test is {result.status}", *lines] if result.status in ("inconclusive", "flaky") else lines
    if result.diagnosis and result.diagnosis.first_error:
        lines.append(result.diagnosis.first_error.strip())
    lines.append(f"folder: {result.output_dir}")
    lines += [f"torchrun: {command}" for command in wording.torchrun_commands(result)]
    if result.rerun:
        lines.append(f"rerun: {result.rerun}")
    return printable("\n".join(lines))
