"""Finds the first commit at which a test changes or fails. Each commit is compared with the good one.

A branch that forked before the good commit is not entered. Its merge commit stands for it.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.text import one_line, plural
from torchtitan_lite.report import wording
from torchtitan_lite.results.events import Listener
from torchtitan_lite.results.model import FAILURES, TestResult
from torchtitan_lite.runner.against.checkout import Checkout
from torchtitan_lite.runner.against.git import Repository
from torchtitan_lite.runner.against.sides import Sides
from torchtitan_lite.runner.against.sources import Sources
from torchtitan_lite.runner.options import Against
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.suite.model import Selection

Mark = Literal["good", "bad", "skip"]


@dataclass(frozen=True)
class Trial:
    mark: Mark
    why: str
    result: TestResult | None = None


@dataclass(frozen=True)
class Found:
    commit: str
    result: TestResult
    skipped: list[str]
    """Its ancestors that could not be tested, any of which may be the first instead."""


@dataclass
class Bisection:
    repository: Repository
    selection: Selection
    """Of one test."""
    runner: Runner
    out: Path
    against: Against
    say: Callable[[str, str], None]
    """Takes a label and a line."""
    listener: Listener

    def __post_init__(self) -> None:
        self._base: Checkout | None = None
        self._crash: tuple[str, str] | None = None
        self._last: tuple[str, str] | None = None

    def run(self, good: str, bad: str) -> Found | None:
        """None if the test is sound at `bad`."""
        git = self.repository.git
        # A branch that forked before the good commit lacks some of its changes, and so differs from it innocently.
        candidates = set(git("rev-list", "--ancestry-path", f"{good}..{bad}", "--").split())
        runs = math.ceil(math.log2(len(candidates))) + 3
        self.say("bisect", f"{plural(len(candidates), 'commit')}, in about {runs} runs")
        if (first := self._try(good, good)).mark != "good":
            raise UsageError(f"--good {good[:7]} is not good, so choose another commit: {first.why}")
        if (trial := self._try(good, bad, sets_symptom=True)).mark == "skip":
            raise UsageError(f"--bad {bad[:7]} cannot be tested, so choose another commit: {trial.why}")
        if trial.mark == "good":
            return None
        goods = [good]
        skipped: list[str] = []
        while True:
            ranked = git("rev-list", "--bisect-all", bad, "--not", *goods, "--").splitlines()
            left = [one for line in ranked if (one := line.split()[0]) in candidates and one != bad]
            if (commit := next((commit for commit in left if commit not in skipped), None)) is None:
                break
            tried = self._try(good, commit)
            if tried.mark == "bad":
                bad, trial = commit, tried
            else:
                (goods if tried.mark == "good" else skipped).append(commit)
        # Against its own parent, the report shows only that commit's lines.
        parent = next((one for one in git("rev-parse", f"{bad}^@").split() if one in goods), good)
        if self._last != (parent, bad) and (final := self._try(parent, bad, is_quiet=True)).mark == "bad":
            trial = final
        assert trial.result
        return Found(bad, trial.result, left)

    def _try(self, old: str, new: str, sets_symptom: bool = False, is_quiet: bool = False) -> Trial:
        if self._base is None or self._base.commit != old:
            self._base = Checkout(self.repository, old, self.out, with_untracked_code=True)
        checkout = None
        try:
            is_same = self.repository.tree(new) == self._base.tree
            checkout = self._base if is_same else Checkout(self.repository, new, self.out, with_untracked_code=True)
            sides = Sides(replace(self.against, revision=old), Sources(self._base, checkout))
            [result] = self.runner.run(self.selection, self.listener, sides).tests
            if sets_symptom:
                self._crash = _crash(result)
            trial = self._judge(result)
        except UsageError as error:
            trial = Trial("skip", str(error))
        finally:
            if checkout and checkout is not self._base:
                checkout.remove()
        if self.runner.interrupted:
            raise KeyboardInterrupt
        self._last = old, new
        if not is_quiet:
            self.say(trial.mark, one_line(f"{one_line(self.repository.describe(new), 70)}: {trial.why}", 300))
        return trial

    def _judge(self, result: TestResult) -> Trial:
        """A crash counts only if it is the bad commit's kind of crash."""
        if result.status in FAILURES:
            is_sought = _crash(result) in (None, self._crash)
            return Trial("bad" if is_sought else "skip", wording.cause(result), result)
        if result.change and result.change.verdict in ("same", "rounding", "accepted"):
            return Trial("good", wording.CHANGE_TEXT[result.change.verdict], result)
        return Trial("skip", wording.cause(result) or "it was not compared", result)


def _crash(result: TestResult) -> tuple[str, str] | None:
    """How a job ended early: the kind of diagnosis, and the type of its error."""
    if result.diagnosis is None:
        return None if result.checks else ("runner", "")
    last_lines = (line for line in reversed((result.diagnosis.first_error or "").splitlines()))
    types = (match[1] for line in last_lines if (match := re.match(r"([\w.]+(Error|Exception|Exit))\b", line)))
    return result.diagnosis.kind, next(types, "")
