"""A suite's tests as pytest items."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.text import one_line, printable
from torchtitan_lite.pytest_plugin.bridge import bridge_of, with_pytest_flags
from torchtitan_lite.report import words
from torchtitan_lite.results.model import TestResult
from torchtitan_lite.suite.config_dir import is_suite
from torchtitan_lite.suite.loading import load_tests
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.suite.selection import Candidates

# As markers, tags of these names would change how pytest runs the test.
_ACTIVE_MARKERS = frozenset({"filterwarnings", "parametrize", "skip", "skipif", "timeout", "usefixtures", "xfail"})


class SuiteFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            if self.path.suffix == ".toml" and not is_suite(self.path):
                return
            candidates = Candidates(load_tests([self.path]), bridge_of(self.config).criteria)
        except UsageError as error:
            raise self.CollectError(with_pytest_flags(error)) from None
        for test in candidates.whole().tests:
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
        result = bridge_of(self.config).run(self._candidates.whole(only=[self._test.name]))
        notes = [f"{check.name}: {check.detail}" for check in result.checks] + result.warnings
        self.add_report_section("call", "checks", printable("\n".join(notes)))
        if result.status == "xfailed":
            pytest.xfail(one_line(words.cause(result)))
        if result.status != "passed":
            pytest.fail(_explain(result), pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, UsageError):
            return with_pytest_flags(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (self._test.suite_line or 1) - 1, self.name


def _explain(result: TestResult) -> str:
    lines = [words.cause(result), *(f"also: {failure}" for failure in words.further_failures(result))]
    if result.diagnosis and result.diagnosis.first_error:
        lines.append(result.diagnosis.first_error.strip())
    lines.append(f"folder: {result.output_dir}")
    lines += [f"torchrun: {command}" for command in words.torchrun_commands(result)]
    return printable("\n".join(lines))
