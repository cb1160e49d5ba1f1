"""The suite's own checks. They run code from outside the test's folder, so their outcomes are stored in it."""

import sys
from collections.abc import Iterator

from torchtitan_lite.analysis.evidence import Evidence
from torchtitan_lite.checks.base import CheckResult
from torchtitan_lite.core import folders
from torchtitan_lite.core.callables import load_callable, short_name
from torchtitan_lite.core.errors import DamagedEvidence
from torchtitan_lite.core.manifest import Manifest, UserCheckOutcome, UserCheckOutcomes, load
from torchtitan_lite.results.model import TestResult


def call_user_check(function: str, cwd: str, result: TestResult) -> UserCheckOutcome:
    """A check fails by raising or by returning False."""
    if cwd not in sys.path:
        sys.path.append(cwd)
    label = short_name(function)
    try:
        answer = load_callable(function)(result.model_copy(deep=True))
        is_refusal = answer is not None and not answer
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # `pytest.fail` and `sys.exit` raise no `Exception`.
        return UserCheckOutcome(passed=False, detail=f"check {label} raised {type(error).__name__}: {error}")
    return UserCheckOutcome(passed=not is_refusal, detail=f"check {label} returned {answer}" if is_refusal else label)


def stored_outcomes(evidence: Evidence, _result: TestResult) -> UserCheckOutcomes:
    return load(UserCheckOutcomes, evidence.folder / folders.USER_CHECKS)


def as_results(manifest: Manifest, outcomes: UserCheckOutcomes) -> Iterator[CheckResult]:
    for function in manifest.user_checks:
        if (outcome := outcomes.by_function.get(function)) is None:
            raise DamagedEvidence(f"{folders.USER_CHECKS} has no outcome for the check {short_name(function)}")
        yield CheckResult(f"check:{function.rpartition(':')[2]}", outcome.passed, outcome.detail, is_secondary=True)
