"""The test that is being cut down, and its smaller versions."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchtitan_lite.core.arguments import group_options
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.secrets import redact
from torchtitan_lite.shrink.search import Case, Override
from torchtitan_lite.suite.loading import matches_chain
from torchtitan_lite.suite.model import Selection, TestDefinition
from torchtitan_lite.suite.selection import Criteria, select
from torchtitan_lite.suite.toml_suite import override_strings, toml_value

_NOT_COPIED = frozenset(
    {"name", "description", "ngpu", "overrides", "runs", "matrix", "matrix_exclude", "matrix_cover", "xfail"}
)


class Subject:
    def __init__(self, name: str, tests: Sequence[TestDefinition], criteria: Criteria) -> None:
        by_name = {test.name: test for test in tests}
        self._test = test = replace(by_name[name], xfail=None)
        self._references = matches_chain(test, by_name)
        self._criteria = Criteria(criteria.ngpu, criteria.min_ngpu, tests=[name], overrides=criteria.overrides)
        lead = 2 if "model_flavor" in test.written else 0
        self._flavor = test.runs[0][:lead]
        self._runs = [group_options(run[lead:]) for run in test.runs]
        own = dict.fromkeys(override for run in self._runs for override in run)
        theirs = {override for other in self._references[:1] for run in other.runs for override in group_options(run)}
        self.shared = [override for override in own if override in theirs]
        """Without one of these the test would train something else than its reference, and fail for that reason."""
        self.whole = Case(tuple(override for override in own if override not in theirs), test.ngpu)

    def selection(self, case: Case) -> Selection | None:
        """None when the case is no valid test, as when its degrees do not fit its ranks."""
        runs = tuple(self._flavor + words for words in self._words(case))
        try:
            selection = select([replace(self._test, runs=runs, ngpu=case.ngpu), *self._references], self._criteria)
        except UsageError:
            return None
        return None if selection.tests[0].skip else selection

    def entry(self, case: Case) -> str:
        """What to paste into the suite that the test came from."""
        test = self._test
        name, runs = f"{test.name}_shrunk", [override_strings(words) for words in self._words(case)]
        others = {key: value for key, value in test.written.items() if key not in _NOT_COPIED}
        if test.suite_file and test.suite_file.suffix.lower() == ".py":
            keys: dict[str, Any] = {"override_args": runs, "test_name": name, "ngpu": case.ngpu, **others}
            lines = ["OverrideDefinitions(", *(f"    {key}={value!r}," for key, value in keys.items()), "),"]
        else:
            keys = {"name": name, "ngpu": case.ngpu, **others}
            keys |= {"runs": runs} if len(runs) > 1 else {"overrides": runs[0]}
            lines = ["[[test]]", *(f"{key} = {toml_value(value)}" for key, value in keys.items())]
        return redact("\n".join(lines), {**os.environ, **test.env})

    def _words(self, case: Case) -> list[tuple[str, ...]]:
        """An override that several runs have stays in all of them or in none."""
        kept: set[Override] = {*case.overrides, *self.shared}
        return [tuple(word for override in run if override in kept for word in override) for run in self._runs]
