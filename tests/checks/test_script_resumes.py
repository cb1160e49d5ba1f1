"""`max_steps`, `resume_at` and `resume_args` on a script that has no option to stop."""

from pathlib import Path

import pytest

from tests.helpers import run_suite

SCRIPT = Path(__file__).parent / "programs" / "preempted.py"
SOUND = {
    "at_a_save": ("", "resume", [4]),
    "goes_back_twice": ("workers", "resume", [3, 5]),
    "clamps_its_weights": ("clamp bfloat16", "resume", [3]),
    "two_optimizers": ("two_optimizers", "resume", [3]),
    "needs_no_random_state": ("no_dropout", "resume lose_random", [4]),
}
FAULTY = {
    "weights": ("resume lose_weights", "the weights were not restored"),
    "nothing": ("", "the weights were not restored; check resume_args"),
    "optimizer": ("resume lose_optimizer", "but not the optimizer state (exp_avg, exp_avg_sq and step)"),
    "rounded_weights": ("resume round_weights", "rounded to a lower precision"),
    "rounded_moments": ("resume round_moments", "but not the optimizer state (exp_avg_sq)"),
    "schedule": ("resume lose_schedule", "the learning rate schedule was not restored"),
    "position": ("resume lose_position", "position in the data"),
    "random": ("resume lose_random", "the random state was not restored"),
    "scaler": ("resume lose_scaler", "the loss scale was not restored"),
    "average": ("resume lose_average", "moving_average"),
}


def entry(name, overrides, resume_args, resume_at, ngpu=1):
    keys = f"overrides = '{overrides}'\nresume_args = '{resume_args}'\nresume_at = {resume_at}"
    return f"[[test]]\nname = '{name}'\nngpu = {ngpu}\n{keys}\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    suite = f"[suite]\nscript = '{SCRIPT}'\nargs = '{{output_dir}}/checkpoint'\nmax_steps = 7\nngpu = 1\n"
    suite += entry("three_ranks", "", "resume", [3], ngpu=3)
    suite += "".join(entry(name, *keys) for name, keys in SOUND.items())
    suite += "".join(entry(name, "bfloat16", args, [4]) for name, (args, _) in FAULTY.items())
    suite += entry("second_rounded", "two_optimizers", "resume round_weights", [4])
    suite += "[[test]]\nname = 'prepares'\nmatches = 'limited'\nruns = [['idle'], []]\n"
    suite += entry("too_short", "end_at_2", "resume", [4])
    suite += "[[test]]\nname = 'limited'\n"
    by_hand = {"by_hand": (4, "resume"), "by_hand_back": (3, "resume"), "by_hand_empty": (4, "resume idle")}
    for name, (end, second) in by_hand.items():
        suite += f"[[test]]\nname = '{name}'\nmatches = 'limited'\nruns = [['end_at_{end}'], ['{second}']]\n"
    return run_suite(tmp_path_factory.mktemp("resumes"), suite)


def test_max_steps_ends_an_endless_script_without_running_its_cleanup(run):
    assert run["limited"].status == "passed" and len(run["limited"].steps) == 7
    assert "the loop was left" not in (run.out / "limited/logs/run1/rank0.log").read_text()


@pytest.mark.parametrize("name", [*SOUND, "three_ranks", "by_hand"])
def test_a_sound_resume_passes(run, name):
    assert run[name].status == "passed", run[name].reason
    assert [step.step for step in run[name].steps] == [1, 2, 3, 4, 5, 6, 7]
    assert run.check(name, "restored").passed and not run[name].warnings


def test_the_step_that_a_job_went_back_to_is_found(run):
    assert run.check("goes_back_twice", "restored").detail == (
        "job 2 began with the exact weights and optimizer state of step 2, and took 1 step again; "
        "job 3 began with the exact weights and optimizer state of step 4, and took 1 step again"
    )


@pytest.mark.parametrize("name", FAULTY)
def test_what_was_not_restored_is_named_also_in_bfloat16(run, name):
    assert run[name].status == "failed" and FAULTY[name][1] in run[name].reason


def test_the_weights_of_a_second_optimizer_must_come_back_too(run):
    assert "but not those of the optimizer of 3.weight" in run["second_rounded"].reason


def test_a_first_job_that_only_prepares_is_no_resume(run):
    assert run["prepares"].status == "passed", run["prepares"].reason


def test_a_resume_that_tests_nothing_fails(run):
    assert "job 1 ended by itself after step 2" in run["too_short"].reason
    assert "began with the weights of step 2, not 3" in run["by_hand_back"].reason
    assert "job 2 took no optimizer step" in run["by_hand_empty"].reason
