"""What every check takes and gives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torchtitan_lite.analysis.evidence import Evidence, MissingEvidence
from torchtitan_lite.results.model import Comparison, Divergence


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool | None
    """None when the check could not be made."""
    detail: str
    divergence: Divergence | None = None
    comparison: Comparison | None = None
    is_secondary: bool = False
    """A budget or a user's check. Its failure is a test's cause only when the training itself is right."""
    reference_failed: bool = False
    """The failure says nothing about this test."""
    is_required: bool = False
    """If it was not checked, the test is inconclusive."""
    steps: tuple[int, ...] = ()
    """The test's steps that it found right. A check that was not made for every step may still list some."""
    gradient_factor: float | None = None
    """A factor on every gradient that the check accepted, since only a reference can judge it."""


CheckFunction = Callable[[Evidence], Iterable[CheckResult]]
"""It yields nothing for a test that it does not apply to."""


def passed(name: str, detail: str) -> CheckResult:
    return CheckResult(name, True, detail)


def failed(name: str, detail: str, divergence: Divergence | None = None) -> CheckResult:
    return CheckResult(name, False, detail, divergence)


def not_checked(name: str, why: str) -> CheckResult:
    return CheckResult(name, None, f"not checked: {why}")


def run_checks(checks: Iterable[CheckFunction], evidence: Evidence) -> Iterator[CheckResult]:
    for check in checks:
        try:
            yield from check(evidence)
        except MissingEvidence as missing:
            yield not_checked(check.__name__, str(missing))
