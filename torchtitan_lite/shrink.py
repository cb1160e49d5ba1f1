"""Reduces a failing test to the fewest overrides and ranks that fail in the same way."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torchtitan_lite.core.arguments import group_options
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.secrets import redact, redact_args
from torchtitan_lite.core.text import one_line, plural
from torchtitan_lite.report import wording
from torchtitan_lite.report.console import Screen
from torchtitan_lite.results.events import Event, RankOutput
from torchtitan_lite.results.model import FAILURES, Diagnosis, Finding, TestResult
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import Criteria, select
from torchtitan_lite.suite.loading import matches_chain
from torchtitan_lite.suite.model import Selection, TestDefinition
from torchtitan_lite.suite.toml_suite import override_strings, toml_value

Override = tuple[str, ...]


@dataclass(frozen=True)
class Case:
    overrides: tuple[Override, ...]
    ngpu: int


def shrink(case: Case, fails: Callable[[Case], bool]) -> Iterator[Case]:
    """Yield smaller and smaller failing cases. The last one no longer fails if an override or a rank is removed."""
    fails = cache(fails)
    while smaller := next(filter(fails, _smaller(case)), None):
        yield (case := smaller)


def _smaller(case: Case) -> Iterator[Case]:
    """Try fewer ranks first, which makes later trials cheaper. Then remove long slices of overrides, then short."""
    for ngpu in _fewer_ranks(case.ngpu):
        yield replace(case, ngpu=ngpu)
    overrides = case.overrides
    size = len(overrides)
    while size:
        for start in range(0, len(overrides), size):
            yield replace(case, overrides=overrides[:start] + overrides[start + size :])
        size //= 2


def _fewer_ranks(ngpu: int) -> list[int]:
    """Every count up to 4, and above that the divisors, which still fit a device mesh."""
    return [count for count in range(1, ngpu) if count <= 4 or ngpu % count == 0]


Symptom = tuple[object, ...]

_RANKS = re.compile(r"\branks? \d+(?:(?:, | and |-)\d+)*(?: more)?(?: was| were)?")
# Line numbers identify the failure, so group 1 keeps them.
_NUMBER = re.compile(r"(\.py:\d+)|0x[0-9a-f]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_FILE = re.compile(r"[^\s(]+\.py(?=:\d)")


def symptom_of(result: TestResult) -> Symptom | None:
    """What two failures must share to count as the same, whatever their number of ranks. None if it did not fail."""
    if result.status not in FAILURES:
        return None
    if result.diagnosis:
        return _job_symptom(result.diagnosis, result.findings)
    if divergence := result.divergence:
        # Wrong data and a wrong scale both show in the gradients of step 1.
        is_scaled = "times the reference" in (divergence.pattern or "")
        return divergence.quantity, divergence.step, is_scaled
    return (_without_numbers(result.reason or ""),)


def _job_symptom(diagnosis: Diagnosis, findings: Sequence[Finding]) -> Symptom:
    if diagnosis.kind in ("crash", "infrastructure"):
        return diagnosis.kind, _without_numbers(diagnosis.summary)
    # A rank in an endless loop is sampled on a different line each time, so only the file counts.
    text = findings[0].text if findings else diagnosis.summary
    return diagnosis.kind, diagnosis.phase, *_FILE.findall(text)[:1]


def _without_numbers(text: str) -> str:
    return _NUMBER.sub(lambda match: match[1] or "#", _RANKS.sub("ranks", text))


_NOT_COPIED = frozenset(
    {"name", "description", "ngpu", "overrides", "runs", "matrix", "matrix_exclude", "matrix_cover", "xfail"}
)


class ShrinkTarget:
    """The failing test, and its smaller versions."""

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
        """Overrides that the reference has too. Removing one would make the test differ from its reference."""
        self.original = Case(tuple(override for override in own if override not in theirs), test.ngpu)

    def selection(self, case: Case) -> Selection | None:
        """None when the case is no valid test, as when its degrees do not fit its ranks."""
        runs = tuple(self._flavor + args for args in self._job_args(case))
        try:
            selection = select([replace(self._test, runs=runs, ngpu=case.ngpu), *self._references], self._criteria)
        except UsageError:
            return None
        return None if selection.tests[0].skip else selection

    def entry(self, case: Case) -> str:
        """The case as a suite entry, in the format of the test's own suite."""
        test = self._test
        name, runs = f"{test.name}_shrunk", [override_strings(args) for args in self._job_args(case)]
        others = {key: value for key, value in test.written.items() if key not in _NOT_COPIED}
        if test.suite_file and test.suite_file.suffix.lower() == ".py":
            keys: dict[str, Any] = {"override_args": runs, "test_name": name, "ngpu": case.ngpu, **others}
            lines = ["OverrideDefinitions(", *(f"    {key}={value!r}," for key, value in keys.items()), "),"]
        else:
            keys = {"name": name, "ngpu": case.ngpu, **others}
            keys |= {"runs": runs} if len(runs) > 1 else {"overrides": runs[0]}
            lines = ["[[test]]", *(f"{key} = {toml_value(value)}" for key, value in keys.items())]
        return redact("\n".join(lines), {**os.environ, **test.env}, test.all_args)

    def _job_args(self, case: Case) -> list[tuple[str, ...]]:
        """Each job's args. An override that several jobs share stays in all of them or in none."""
        kept: set[Override] = {*case.overrides, *self.shared}
        return [tuple(arg for override in run if override in kept for arg in override) for run in self._runs]


class _Interrupted(Exception):
    pass


class Trials:
    """Runs the cases that the search asks for, and prints each result."""

    def __init__(self, target: ShrinkTarget, runner: Runner, verbose: bool) -> None:
        self._target = target
        self._runner = runner
        self._verbose = verbose
        self._screen = Screen()
        self._symptom: Symptom | None = None
        self._outcome = "passes"
        """Of the last trial."""
        self._failures: dict[Case, TestResult] = {}

    def run(self) -> bool:
        """Whether the smallest case failed the same way a second time. After Ctrl-C it shows the smallest so far."""
        smallest, is_confirmed = self._target.original, False
        with suppress(_Interrupted):
            if not self._fails(smallest):
                raise UsageError(f"the test {self._outcome}, so there is nothing to shrink")
            for case in shrink(smallest, self._fails):
                smallest = case
            # Running it again also leaves its logs and reports in the output folder.
            is_confirmed = self._fails(smallest)
        if smallest in self._failures:
            self._conclude(smallest, is_confirmed)
        return is_confirmed

    def _fails(self, case: Case) -> bool:
        if (selection := self._target.selection(case)) is None:
            return False
        [result] = self._runner.run(selection, self._stream).tests
        if self._runner.interrupted:
            raise _Interrupted
        symptom = symptom_of(result)
        self._symptom = self._symptom or symptom
        is_same = symptom is not None and symptom == self._symptom
        if is_same:
            self._failures[case] = result
        without_failure = "is inconclusive" if result.status == "inconclusive" else "passes"
        self._outcome = "fails" if is_same else "fails another way" if symptom else without_failure
        overrides = " ".join(map(_override_text, case.overrides)) or "no overrides"
        self._screen.say(f"{self._outcome:<19}{plural(case.ngpu, 'rank')}, {one_line(overrides)}")
        return is_same

    def _stream(self, event: Event) -> None:
        if self._verbose and isinstance(event, RankOutput):
            self._screen.say(f"[{event.name} rank {event.rank}] {one_line(event.line)}")

    def _conclude(self, smallest: Case, is_confirmed: bool) -> None:
        original, result = self._target.original, self._failures[smallest]
        lines = ["", f"From {_size(original)} to {_size(smallest)}: {one_line(wording.cause(result))}"]
        if shared := self._target.shared:
            lines.append(f"Kept because its reference has them too: {' '.join(map(_override_text, shared))}")
        if self._runner.interrupted:
            lines.append("The search was interrupted, so there may be a smaller case.")
        elif not is_confirmed:
            lines.append("It did not fail this way when run again, so the failure is intermittent.")
        lines += ["", *self._target.entry(smallest).split("\n"), "", *wording.torchrun_commands(result)]
        for line in lines:
            self._screen.say(line)


def _size(case: Case) -> str:
    return f"{plural(len(case.overrides), 'override')} on {plural(case.ngpu, 'rank')}"


def _override_text(override: Override) -> str:
    return " ".join(override_strings(redact_args(override, os.environ)))
