"""The registry of checks, lints and warnings, their one type of result, and the loop that runs them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import Site
from torchtitan_lite.evidence.load import Evidence, NotRepeated
from torchtitan_lite.results.model import Change, Comparison, Divergence, Finding

Kind = Literal["check", "lint", "warning"]
"""A lint is a check that `ignore` turns off, and that may only warn. A warning has no id, and never fails a test."""

_NOT_CHECKED = "not checked: "


class NotApplicable(Exception):
    """The job does not show that a lint's rule is meant to hold."""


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
    finding: Finding | None = None
    """The fields of `detail`, unless it passed."""
    site: Site | None = None
    """The part of the training whose line the finding points at, if its stage or its module would give another."""
    is_secondary: bool = False
    """A budget, a lint or a user's check. Its failure is a test's cause only when the training itself is right."""
    decides: bool = True
    """Whether it is one of the test's checks. A lint that only warns is not."""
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
    """By step, what only a reference can judge, such as a line that changed gradients after their reduction."""
    disputes_reference: bool = False
    """It found a doubtful gradient in code that a reference runs too."""
    waits_for: tuple[str, ...] = ()
    """The folders of repeats that would give a better result, and that the runner has yet to run."""

    @property
    def as_finding(self) -> Finding:
        return self.finding or Finding(what=self.detail.removeprefix(_NOT_CHECKED))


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
    decides: Callable[[Evidence, CheckResult], bool] = lambda _, result: result.decides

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
            results = [*failures, replace(not_checked(self.name, str(missing), fix=missing.fix), waits_for=folders)]
        allowed = evidence.manifest.allow_unchecked
        return [
            replace(
                result,
                name=result.name or self.name,
                kind=self.kind if result.kind == "check" else result.kind,
                decides=self.decides(evidence, result),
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


def lint(
    reports_all: bool = False, in_every_test: bool = True, fails: bool = False, experiment: Condition | None = None
) -> Callable[[CheckFunction], CheckFunction]:
    """Registers a lint, whose id is the function's name. The function yields `found` for each slip.

    Only the first is reported, unless `reports_all`. `fail_on = "all"` asks for the evidence of the lints that can be
    checked `in_every_test`. A lint that `fails` needs no `fail_on`. One that needs a job of its own applies to the
    tests for which `experiment` holds, and to those that name it.
    """

    def register(function: CheckFunction) -> CheckFunction:
        lint_id, name = function.__name__, f"lint:{function.__name__}"

        def applies(evidence: Evidence) -> bool:
            fail_on, ignore = evidence.manifest.fail_on, evidence.manifest.ignore
            is_wanted = "all" not in ignore and (experiment is None or experiment(evidence))
            return lint_id not in ignore and (is_wanted or lint_id in fail_on)

        def is_required(evidence: Evidence) -> bool:
            fail_on = evidence.manifest.fail_on
            return (lint_id in fail_on or ("all" in fail_on and in_every_test)) and evidence.manifest.expect.steps != 0

        def slips_of(evidence: Evidence) -> Iterator[CheckResult]:
            if not evidence.training.steps:
                raise MissingEvidence("the test took no step")
            slips = iter(function(evidence))
            try:
                first = next(slips, None)
            except NotApplicable:
                if lint_id in evidence.manifest.fail_on:
                    raise MissingEvidence("the job does not show that the rule applies to it") from None
                return
            yield first or replace(passed(name, "not found"), steps=() if experiment else evidence.step_numbers)
            if reports_all:
                yield from slips

        def decides(evidence: Evidence, result: CheckResult) -> bool:
            if not {lint_id, "all"}.isdisjoint(evidence.manifest.fail_on):
                return True
            # The checks list an experiment that found nothing or could not run, and no other quiet lint.
            return fails and result.decides if result.passed is False else experiment is not None

        REGISTRY.append(Check(name, slips_of, "lint", applies, is_required, decides=decides))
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


def failed(
    name: str, what: str | Finding, divergence: Divergence | None = None, site: Site | None = None, **fields: Any
) -> CheckResult:
    """`fields` are those of a `Finding`. Its step, stage and module are the divergence's by default."""
    finding = what if isinstance(what, Finding) else Finding(what=what, **fields)
    if divergence:
        where = divergence.model_dump(include={"step", "stage", "module"})
        finding = finding.model_copy(update={key: where[key] for key in where.keys() - finding.model_fields_set})
    return CheckResult(name, False, finding.text, divergence, finding=finding, site=site)


def not_checked(name: str, why: str | Finding, **fields: Any) -> CheckResult:
    finding = why if isinstance(why, Finding) else Finding(what=why, **fields)
    return CheckResult(name, None, _NOT_CHECKED + finding.text, finding=finding)


def found(
    what: str, fix: str | None, step: int | None, only_warns: bool = False, site: Site | None = None, **fields: Any
) -> CheckResult:
    """A lint's result. With `only_warns` it has a sound explanation, although the lint's other results fail."""
    return replace(failed("", what, site=site, fix=fix, step=step, **fields), decides=not only_warns)
