"""Neither the launcher nor the number of jobs changes a figure."""

from tests.helpers import run_tests


def figures(run, name):
    return [(step.loss, step.grad_norm, step.lr) for step in run[name].steps]


def test_torchrun_and_warm_give_the_same_figures(tmp_path):
    warm = run_tests(tmp_path / "warm", "--test", "full_ac,pp_1f1b,grad_accum", "--jobs", "3", cwd=tmp_path)
    cold = run_tests(tmp_path / "cold", "--test", "full_ac", "--launcher", "torchrun", "--jobs", "1", cwd=tmp_path)
    assert [run["full_ac"].jobs[0].launcher for run in (warm, cold)] == ["warm", "torchrun"]
    assert warm["full_ac"].status == cold["full_ac"].status == "passed"
    assert figures(warm, "full_ac") == figures(cold, "full_ac")
    assert warm["full_ac"].checks == cold["full_ac"].checks
    assert figures(warm, "full_ac")[-1][0] < figures(warm, "full_ac")[0][0]
