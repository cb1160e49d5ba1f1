"""One runner, and so one warm server, for a whole pytest session."""

import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.results.model import FAILURES, RunResult, TestResult
from torchtitan_lite.results.storage import save_results
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.session import Runner
from torchtitan_lite.suite.config_dir import default_config_dir
from torchtitan_lite.suite.definitions import OverrideDefinitions
from torchtitan_lite.suite.loading import check_together
from torchtitan_lite.suite.model import DEFAULT_NGPU, MAX_RANKS, Selection, TestDefinition
from torchtitan_lite.suite.python_suite import from_definition
from torchtitan_lite.suite.selection import Criteria, select

_BRIDGE = pytest.StashKey["Bridge"]()


def bridge_of(config: pytest.Config) -> "Bridge":
    if _BRIDGE not in config.stash:
        config.stash[_BRIDGE] = Bridge(config)
        config.add_cleanup(config.stash[_BRIDGE].close)
    return config.stash[_BRIDGE]


def with_pytest_flags(text: object) -> str:
    return re.sub(r"--(ngpu|device|launcher)\b", r"--titan-\1", str(text))


class Bridge:
    def __init__(self, config: pytest.Config) -> None:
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
        self._runs.append(self._open_runner().run(replace(selection, tests=(test,))))
        return self._runs[-1].tests[0]

    def close(self) -> None:
        """Each call of the runner reported on its own test alone, so report on all of them."""
        with self._resources:
            if not self._runs:
                return
            tests = [test for run in self._runs for test in run.tests]
            references = {reference.folder: reference for run in self._runs for reference in run.references}
            seconds = sum(run.seconds for run in self._runs)
            whole = self._runs[0].model_copy(
                update={"tests": tests, "references": list(references.values()), "seconds": seconds}
            )
            save_results(whole, self._out)
            for problem in write_reports(whole, self._out):
                warnings.warn(problem, stacklevel=1)
        if not self._config.getoption("titan_out") and not any(test.status in FAILURES for test in tests):
            shutil.rmtree(self._out, ignore_errors=True)

    def _open_runner(self) -> Runner:
        if self._runner is None:
            option = self._config.getoption
            if option("titan_out"):
                worker = os.environ.get("PYTEST_XDIST_WORKER", "")
                self._out = self._config.invocation_params.dir / option("titan_out") / worker
            elif not self._out.is_absolute():
                self._out = Path(tempfile.mkdtemp(prefix="titan-test-"))
            options = RunOptions(self._out, self.criteria.ngpu, option("titan_device"), option("titan_launcher"))
            self._runner = self._resources.enter_context(Runner(options))
        return self._runner

    def _unused_name(self, name: str, references: Sequence[str]) -> str:
        """Two suites, or two calls of the fixture, may use one name, and each test keeps its own folder."""
        numbered = (name if number == 1 else f"{name}-{number}" for number in count(1))
        unused = next(each for each in numbered if each.casefold() not in self._names and each not in references)
        self._names.add(unused.casefold())
        return unused


def _load(definition: OverrideDefinitions) -> TestDefinition:
    if not isinstance(definition, OverrideDefinitions):
        raise UsageError(f"titan_run takes OverrideDefinitions, not {type(definition).__name__}")
    test, *others = from_definition(definition, definition._written_at[0].absolute(), default_config_dir())
    if others:
        raise UsageError(f"{test.origin}: titan_run runs one test; use pytest.mark.parametrize for a matrix")
    return test
