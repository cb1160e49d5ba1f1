"""Missing evidence that a test asked for is never green. tiny.py calls no module, so `repeated_data` cannot tell."""

import shutil
from types import SimpleNamespace

import pytest

import torchtitan_lite.adapters.llama.checks  # noqa: F401
from tests.helpers import run_suite, run_tests, titan_test
from tests.runner.tiny_suite import HEAD, entry, statuses
from torchtitan_lite.checks import REGISTRY
from torchtitan_lite.checks.base import CheckResult
from torchtitan_lite.checks.checked_gradients import checked_gradients
from torchtitan_lite.cli.main import main
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.results.steps import step_list, step_ranges
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.suite.entries import SuiteTable, parse_table

BLIND = 'fail_on = ["repeated_data"]'
EXPECTED = {
    "blind": "inconclusive",
    "not_asked": "passed",
    "allowed": "passed",
    "all_allowed": "passed",
    "other_allowed": "inconclusive",
    "known": "inconclusive",
    "shaky": "inconclusive",
    "dependent": "passed",
    "never_compared": "inconclusive",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inconclusive")
    entries = [
        entry("blind", "train", BLIND),
        entry("not_asked"),
        entry("allowed", "train", BLIND, 'allow_unchecked = ["repeated_data"]'),
        entry("all_allowed", "train", BLIND, 'allow_unchecked = "all"'),
        entry("other_allowed", "train", BLIND, 'allow_unchecked = ["replay"]'),
        entry("known", "train", BLIND, 'xfail = "a known fault"'),
        entry("shaky", f"fail-once {folder}/seen", BLIND, f'writes = ["{folder}"]'),
        entry("dependent", "train", 'matches = "blind"'),
        entry("never_compared", "train", "expect = { checked_gradients = true }"),
    ]
    return run_suite(folder, HEAD + "".join(entries), "--retries", "1", "--fail-fast")


def test_only_required_evidence_makes_a_test_inconclusive_and_the_run_exits_3(run):
    assert (statuses(run.result), run.process.returncode) == (EXPECTED, 3)
    assert run["blind"].reason.startswith("could not check lint:repeated_data: no call of the model")
    assert "steps 1 to 2" in run["never_compared"].reason
    assert [run.check(name, "lint:repeated_data").required for name in ("blind", "allowed")] == [True, False]
    assert 'allow_unchecked = ["lint:repeated_data"]' in run.process.stdout


def test_it_is_not_retried_and_an_earlier_failure_is_named(run):
    assert run["blind"].attempts == []
    assert len(run["shaky"].attempts) == 1 and "the first attempt" in run["shaky"].reason


def test_an_inconclusive_test_is_a_usable_reference(run):
    assert run.check("dependent", "matches").passed


def test_check_gives_the_same_verdicts(run, tmp_path):
    out = shutil.copytree(run.out, tmp_path / "out")
    assert (main(["check", str(out)]), statuses(load_results(out))) == (3, EXPECTED)


def test_last_failed_runs_it_again(run):
    suite = run.out.parent / "suite.toml"
    printed = titan_test("run", run.out, "--suite", suite, "--device", "cpu", "--last-failed", "--dry-run").stdout
    again = {line[2:] for line in printed.splitlines() if line.startswith("# ")}
    assert again == {name for name, status in EXPECTED.items() if status == "inconclusive"}


def test_changed_never_reuses_it_and_a_failure_or_a_refused_skip_exits_1(tmp_path):
    entries = [entry("blind", "train", BLIND), entry("fine"), entry("broken", "fail"), entry("large", "", "ngpu = 8")]
    assert run_suite(tmp_path, HEAD + "".join(entries)).process.returncode == 1
    flags = ("--suite", tmp_path / "suite.toml", "--changed", "--exclude", "broken", "--fail-on-skip")
    again = run_tests(tmp_path / "out", *flags, cwd=tmp_path)
    assert (again["blind"].status, again["blind"].cached, again["fine"].cached) == ("inconclusive", False, True)
    assert again.process.returncode == 1


def test_shrink_does_not_call_it_a_pass(run, tmp_path):
    process = titan_test("shrink", "blind", "--suite", run.out.parent / "suite.toml", "--device", "cpu", cwd=tmp_path)
    assert process.returncode == 2 and "the test is inconclusive" in process.stderr


def took(steps):
    manifest = SimpleNamespace(allow_unchecked=[])
    return SimpleNamespace(step_numbers=tuple(range(1, steps + 1)), why_unknown=None, manifest=manifest)


@pytest.mark.parametrize(
    ("replay", "matches", "outcome", "detail"),
    [
        ((True, [1, 2, 3, 4]), (None, []), True, "steps 1 to 4 by replay"),
        ((None, []), (True, [1, 2, 3, 4]), True, "steps 1 to 4 by the comparison with a reference"),
        ((None, [3, 4]), (None, [1, 2]), True, "steps 3 to 4 by replay, and steps 1 to 2 by the comparison"),
        ((True, [1, 2, 3]), (None, [1]), None, "step 4 was neither replayed nor compared with a reference. The"),
        ((None, []), (None, []), None, "Replay was not possible: its reason. The comparison with a reference was not"),
    ],
)
def test_each_steps_gradients_need_replay_or_a_reference(replay, matches, outcome, detail):
    results = [
        CheckResult(name, passed, "not checked: its reason", steps=tuple(steps))
        for name, (passed, steps) in {"replay": replay, "matches": matches, "trained": (True, [1, 2, 3, 4])}.items()
    ]
    [result] = checked_gradients(took(4), results)
    assert (result.passed, result.is_required) == (outcome, True) and detail in result.detail


def test_no_steps_are_no_checked_gradients():
    assert [result.passed for result in checked_gradients(took(0), [CheckResult("replay", True, "")])] == [None]


def test_steps_are_stored_and_shown_as_ranges():
    assert step_ranges([7, 1, 2, 3, 3, 9, 10]) == [(1, 3), (7, 7), (9, 10)]
    assert [step_list([2]), step_list([7, 1, 2, 3])] == ["step 2", "steps 1 to 3 and 7"]
    assert step_list(range(1, 200, 2)) == "steps 1, 3, 5, 7, 9, 11 and 94 more"


def allowed(names):
    return parse_table(SuiteTable, {"allow_unchecked": names}, lambda key: "suite").allow_unchecked


def test_allow_unchecked_knows_every_check_and_refuses_other_names():
    names = [check.name for check in REGISTRY if check.kind != "warning"]
    assert allowed(names) == names
    assert allowed(["same_data", "lint:same_seed", "metric:top1"]) == [
        "lint:same_data",
        "lint:same_seed",
        "metric:top1",
    ]
    for name, hint in [("replya", "did you mean 'replay'"), ("same_dat", "'lint:same_data'"), ("?", "the checks are")]:
        with pytest.raises(UsageError, match=hint):
            allowed(name)
