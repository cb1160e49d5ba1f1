"""Runs the cases that the search asks for, and tells the user."""

from contextlib import suppress

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.text import one_line, plural
from torchtitan_lite.report import words
from torchtitan_lite.report.console import Screen
from torchtitan_lite.results.events import Event, RankOutput
from torchtitan_lite.results.model import TestResult
from torchtitan_lite.runner.session import Runner
from torchtitan_lite.shrink.search import Case, Override, shrink
from torchtitan_lite.shrink.subject import Subject
from torchtitan_lite.shrink.symptom import Symptom, symptom_of
from torchtitan_lite.suite.toml_suite import override_strings


class _Interrupted(Exception):
    pass


class Trials:
    def __init__(self, subject: Subject, runner: Runner, verbose: bool) -> None:
        self._subject = subject
        self._runner = runner
        self._verbose = verbose
        self._screen = Screen()
        self._symptom: Symptom | None = None
        self._failures: dict[Case, TestResult] = {}

    def run(self) -> bool:
        """Whether the smallest case failed the same way a second time. After Ctrl-C it shows the smallest so far."""
        smallest, is_confirmed = self._subject.whole, False
        with suppress(_Interrupted):
            if not self._fails(smallest):
                raise UsageError("the test passes, so there is nothing to shrink")
            for case in shrink(smallest, self._fails):
                smallest = case
            # This also leaves its logs and reports in the output folder.
            is_confirmed = self._fails(smallest)
        if smallest in self._failures:
            self._conclude(smallest, is_confirmed)
        return is_confirmed

    def _fails(self, case: Case) -> bool:
        if (selection := self._subject.selection(case)) is None:
            return False
        [result] = self._runner.run(selection, self._stream).tests
        if self._runner.interrupted:
            raise _Interrupted
        symptom = symptom_of(result)
        self._symptom = self._symptom or symptom
        is_same = symptom is not None and symptom == self._symptom
        if is_same:
            self._failures[case] = result
        verdict = "fails" if is_same else "fails another way" if symptom else "passes"
        overrides = " ".join(map(_spelled, case.overrides)) or "no overrides"
        self._screen.say(f"{verdict:<19}{plural(case.ngpu, 'rank')}, {one_line(overrides)}")
        return is_same

    def _stream(self, event: Event) -> None:
        if self._verbose and isinstance(event, RankOutput):
            self._screen.say(f"[{event.name} rank {event.rank}] {one_line(event.line)}")

    def _conclude(self, smallest: Case, is_confirmed: bool) -> None:
        whole, result = self._subject.whole, self._failures[smallest]
        lines = ["", f"From {_size(whole)} to {_size(smallest)}: {one_line(words.cause(result))}"]
        if shared := self._subject.shared:
            lines.append(f"Kept because its reference has them too: {' '.join(map(_spelled, shared))}")
        if self._runner.interrupted:
            lines.append("The search was interrupted, so there may be a smaller case.")
        elif not is_confirmed:
            lines.append("It did not fail this way when run again, so the failure comes and goes.")
        lines += ["", *self._subject.entry(smallest).split("\n"), "", *words.torchrun_commands(result)]
        for line in lines:
            self._screen.say(line)


def _size(case: Case) -> str:
    return f"{plural(len(case.overrides), 'override')} on {plural(case.ngpu, 'rank')}"


def _spelled(override: Override) -> str:
    return " ".join(override_strings(override))
