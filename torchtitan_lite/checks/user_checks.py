"""The suite's own checks, each given the test's result."""

import sys
from collections.abc import Iterator

from torchtitan_lite.checks.finding import Finding, failed, passed
from torchtitan_lite.core.callables import load_callable, short_name
from torchtitan_lite.results.model import TestResult
from torchtitan_lite.suite.model import TestDefinition


def run_user_checks(test: TestDefinition, result: TestResult) -> Iterator[Finding]:
    """A check fails by raising or by returning False."""
    if test.checks and str(test.cwd) not in sys.path:
        sys.path.append(str(test.cwd))
    for function in test.checks:
        label = short_name(function)
        name = f"check:{function.rpartition(':')[2]}"
        try:
            answer = load_callable(function)(result.model_copy(deep=True))
        except BaseException as error:  # `pytest.fail` and `sys.exit` raise no `Exception`.
            yield failed(name, f"check {label} raised {type(error).__name__}: {error}")
        else:
            is_refusal = answer is not None and not answer
            yield failed(name, f"check {label} returned {answer}") if is_refusal else passed(name, label)
