"""The suite's own checks. They run code from outside the test's folder, so their outcomes are stored in it."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from torchtitan_lite.checks.base import CheckResult
from torchtitan_lite.core import folders
from torchtitan_lite.core.callables import load_callable, short_name
from torchtitan_lite.core.errors import DamagedEvidence
from torchtitan_lite.core.file_access import Access, watching_this_thread
from torchtitan_lite.core.manifest import Manifest, UserCheckOutcome, UserCheckOutcomes, load
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.launch.isolation import changes, guard
from torchtitan_lite.launch.isolation.policy import Policy
from torchtitan_lite.launch.isolation.view import View, open_view
from torchtitan_lite.results.model import TestResult

# It enters the view before it imports anything that may start a thread.
_IN_VIEW = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from torchtitan_lite.launch.isolation.view import enter
enter(view := pickle.load(sys.stdin.buffer))
from torchtitan_lite.checks.user_checks import answer_from_view
answer_from_view(view, *pickle.load(sys.stdin.buffer))
"""

Called = tuple[dict[str, UserCheckOutcome], list[Access]]
"""Each check's outcome, and what the checks read and wrote."""


def run_user_checks(functions: Sequence[str], cwd: str, result: TestResult, isolation: Policy | None = None) -> Called:
    """With `isolation` they run in a new interpreter, which sees the files as the test's jobs left them."""
    if isolation:
        return _run_in_view(functions, cwd, result, isolation)
    with watching_this_thread() as watcher:
        called = {function: call_user_check(function, cwd, result) for function in functions}
        watcher.note_modules()  # Another test's check may have imported them first.
    return called, watcher.accesses


def _run_in_view(functions: Sequence[str], cwd: str, result: TestResult, isolation: Policy) -> Called:
    # Unlike a job, a check sees the whole output folder, and the test's folder as it is now.
    policy = isolation._replace(
        hidden=[folders.RUNNING], staging=isolation.own, writes=[*isolation.writes, isolation.own]
    )
    with open_view(policy, os.environ) as view, tempfile.TemporaryFile() as answer:
        start = view.cwd.removesuffix(policy.cwd) + os.getcwd()
        request = (functions, cwd, result, start if os.path.isdir(start) else os.getcwd(), answer.fileno())
        messages = b"".join(map(pickle.dumps, ([*map(os.path.abspath, sys.path)], view, request)))
        process = subprocess.run([sys.executable, "-c", _IN_VIEW], input=messages, pass_fds=[answer.fileno()])
        answer.seek(0)
        data = answer.read()
    if not data:
        detail = f"the process that ran the test's checks ended with code {process.returncode}"
        return dict.fromkeys(functions, UserCheckOutcome(passed=False, detail=detail)), []
    called, accesses = pickle.loads(data)
    return called, changes.with_real_paths(policy, accesses)


def answer_from_view(
    view: View, functions: Sequence[str], cwd: str, result: TestResult, start: str, answer: int
) -> None:
    guard.install(view)
    os.chdir(start)
    with open(answer, "wb") as file:
        pickle.dump(run_user_checks(functions, cwd, result), file)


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
