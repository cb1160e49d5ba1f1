"""The registry of checks, lints and warnings, their one type of result, and the loop that runs them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.evidence.load import Evidence, NotRepeated
from torchtitan_lite.results.model import Change, Comparison, Divergence

Kind = Literal["check", "lint", "warning"]
"""A lint is a check that only warns, unless `fail_on` names it. A warning has no id, and never fails a test."""


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool | None
    """None when the check could not be made."""
    detail: str
    divergence: Divergence | None = None
    comparison: Comparison | None = None
    change: Change | None = None
    kind: Kind = "check"
    step: int | None = None
    """Where a lint first shows."""
    is_secondary: bool = False
    """A budget, a lint or a user's check. Its failure is a test's cause only when the training itself is right."""
    reference_failed: bool = False
    """The failure says nothing about this test."""
    is_required: bool = False
    """If it was not checked, the test is inconclusive. The registry sets it."""
    is_allowed: bool = False
    """A required check may lack this evidence, since the test says so."""
    steps: tuple[int, ...] = ()
    """The test's steps that it found right. A check that was not made for every step may still list some."""
    gradient_factor: float | None = None
    """A factor on every gradient that the check accepted, since only a reference can judge it."""
    edits: Mapping[int, str] = field(default_factory=dict)
    """By step, a line that changed gradients after they were reduced over ranks. Only a reference can judge it."""
    waits_for: tuple[str, ...] = ()
    """The folders of repeats that would give a better result, and that the runner has yet to run."""


CheckFunction = Callable[[Evidence], Iterable[CheckResult]]
Condition = Callable[[Evidence], bool]


@dataclass(frozen=True)
class Check:
    name: str
    function: CheckFunction
    kind: Kind
    applies: Condition
    is_required: Condition
    reads_training: bool = True
    """Such a check is not made when the probe failed, or did not follow the training."""

    def run(self, evidence: Evidence) -> list[CheckResult]:
        is_required = self.is_required(evidence)
        results: list[CheckResult] = []
        try:
            if self.reads_training and evidence.why_unknown:
                # The required checks give the reason. The others would only repeat it.
                results = [not_checked(self.name, evidence.why_unknown)] if is_required else []
            else:
                results.extend(self.function(evidence))
        except MissingEvidence as missing:
            folders = missing.folders if isinstance(missing, NotRepeated) else ()
            failures = [result for result in results if result.passed is False]
            results = [*failures, replace(not_checked(self.name, str(missing)), waits_for=folders)]
        allowed = evidence.manifest.allow_unchecked
        return [
            replace(
                result,
                name=result.name or self.name,
                kind=self.kind if result.kind == "check" else result.kind,
                is_required=is_required and not result.is_allowed and {result.name, "all"}.isdisjoint(allowed),
            )
            for result in results
        ]


REGISTRY: list[Check] = []
"""In the order in which reports show the results."""


def check(
    name: str = "", applies: Condition = lambda _: True, required: bool = False, reads_training: bool = True
) -> Callable[[CheckFunction], CheckFunction]:
    """Registers a check, under the function's name by default. The function may raise `MissingEvidence`."""

    def register(function: CheckFunction) -> CheckFunction:
        REGISTRY.append(
            Check(name or function.__name__, function, "check", applies, lambda _: required, reads_training)
        )
        return function

    return register


def lint(reports_all: bool = False, in_every_test: bool = True) -> Callable[[CheckFunction], CheckFunction]:
    """Registers a lint, whose id is the function's name. The function yields `found` for each slip.

    Only the first is reported, unless `reports_all`. `fail_on = "all"` asks for the evidence of the lints that can be
    checked `in_every_test`.
    """

    def register(function: CheckFunction) -> CheckFunction:
        lint_id, name = function.__name__, f"lint:{function.__name__}"

        def applies(evidence: Evidence) -> bool:
            fail_on, ignore = evidence.manifest.fail_on, evidence.manifest.ignore
            return lint_id not in ignore and ("all" not in ignore or lint_id in fail_on)

        def is_required(evidence: Evidence) -> bool:
            fail_on = evidence.manifest.fail_on
            return (lint_id in fail_on or ("all" in fail_on and in_every_test)) and evidence.manifest.expect.steps != 0

        def results(evidence: Evidence) -> Iterator[CheckResult]:
            if not evidence.training.steps:
                raise MissingEvidence("the test took no step")
            slips = iter(function(evidence))
            yield next(slips, None) or replace(passed(name, "not found"), steps=evidence.step_numbers)
            if reports_all:
                yield from slips

        REGISTRY.append(Check(name, results, "lint", applies, is_required))
        return function

    return register


def warning(function: Callable[[Evidence], Iterable[str]]) -> Callable[[Evidence], Iterable[str]]:
    """Registers a function that yields a text for what is often a mistake, but may be intended."""

    def results(evidence: Evidence) -> Iterator[CheckResult]:
        return (failed("", text) for text in function(evidence))

    REGISTRY.append(Check(function.__name__, results, "warning", lambda _: True, lambda _: False, reads_training=False))
    return function


def passed(name: str, detail: str) -> CheckResult:
    return CheckResult(name, True, detail)


def failed(name: str, detail: str, divergence: Divergence | None = None) -> CheckResult:
    return CheckResult(name, False, detail, divergence)


def not_checked(name: str, why: str) -> CheckResult:
    return CheckResult(name, None, f"not checked: {why}")


def found(what: str, fix: str | None, step: int | None) -> CheckResult:
    """A lint's result."""
    return CheckResult("", False, f"{what}; {fix}" if fix else what, step=step)
