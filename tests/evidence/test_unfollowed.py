"""Training that the probe does not follow is inconclusive, with the reason, and never red."""

from pathlib import Path

import pytest

from tests.helpers import run_suite

SCRIPT = Path(__file__).parent / "programs" / "unfollowed.py"
UNFOLLOWED = {
    "by_hand": "weights are updated by hand",
    "averages": "weights are averaged in place of gradients",
    "searches": "rank 0 took its first 2 steps alone",
    "becomes_a_shell": "os.exec",
}
FAULTY = {
    "never_averages": "were not reduced over the ranks",
    "never_steps": "without one optimizer step",
    "rate_function summed": "2.00 times the reference",
    "restarts summed": "2.00 times the reference",
}
FOLLOWED = ["restarts", "workers"]


def entry(name, keys, args=None):
    return f"[[test]]\nname = '{name}'\noverrides = '{args or name}'\n{keys}\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unfollowed")
    (folder / "tmp").mkdir()
    suite = f"[suite]\nscript = '{SCRIPT}'\nngpu = 2\nmax_steps = 8\nenv = {{ TMPDIR = '{folder / 'tmp'}' }}\n"
    suite += entry("one", "ngpu = 1") + entry("function", "ngpu = 1", "rate_function")
    suite += entry("counts", "ngpu = 1") + entry("replayed", "ngpu = 1\nreplay = 8\nmatches = 'counts'", "counts")
    for name in (*UNFOLLOWED, *FAULTY, *FOLLOWED):
        suite += entry(name, f"matches = '{'function' if 'function' in name else 'one'}'")
    return run_suite(folder, suite)


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_it_is_inconclusive_with_the_true_reason(run, name):
    assert run[name].status == "inconclusive" and UNFOLLOWED[name] in run[name].reason, run[name].reason
    assert not any(check.passed for check in run[name].checks)


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_that_looks_alike_fails(run, name):
    assert run[name].status == "failed" and FAULTY[name] in run[name].reason, run[name].reason


@pytest.mark.parametrize("name", FOLLOWED)
def test_it_is_followed_to_max_steps(run, name):
    assert (run[name].status, run.check(name, "matches").steps) == ("passed", [(1, 8)]), run[name].reason


def test_max_steps_leaves_no_folder_of_a_loaders_workers(run):
    assert list((run.out.parent / "tmp").glob("pymp-*")) == []


def test_the_judged_job_of_a_replayed_test_computes_what_it_would_without_replay(run):
    assert run["replayed"].steps == run["counts"].steps and run.check("replayed", "replay").steps == [(1, 8)]
