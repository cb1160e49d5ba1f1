"""Faults that hide below the tolerance of the weights, and habits that only look like faults."""

from pathlib import Path

import pytest

from tests.helpers import run_suite

SCRIPT = Path(__file__).parent / "programs" / "resumable.py"
SAVE = "--checkpoint {output_dir}/state.pt"
RESUMES = ["", "bfloat16", "lose_optimizer", "bfloat16 lose_optimizer", "bfloat16 lose_weights", "lose_buffers"]
RESUMES += ["scramble_weights", "negate_momentum"]


def resume(habits, name=None, stop=3):
    reference = "bfloat16" if "bfloat16" in habits else "plain"
    runs = [[f"{SAVE} --stop {stop} --habits {habits}"], [f"{SAVE} --habits {habits}"]]
    return f"[[test]]\nname = '{name or f'resume {habits}'.strip()}'\nmatches = '{reference}'\nruns = {runs}\n"


def single(habit, keys=""):
    return f"[[test]]\nname = '{habit}'\noverrides = ['--habits {habit}']\n{keys}\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    entries = [*map(single, ["plain", "bfloat16", "forget_head"]), *map(resume, RESUMES), resume("", "no_resume", 6)]
    entries += [single(habit, "matches = 'plain'") for habit in ("survive_an_error", "log_scaled_norm")]
    return run_suite(tmp_path_factory.mktemp("subtle"), f"[suite]\nscript = '{SCRIPT}'\nngpu = 1\n" + "".join(entries))


@pytest.mark.parametrize("name", ["resume", "resume bfloat16", "survive_an_error", "log_scaled_norm"])
def test_a_correct_script_passes(run, name):
    assert (run[name].status, len(run[name].steps), run[name].warnings) == ("passed", 6, []), run[name].reason


@pytest.mark.parametrize(
    ("habits", "quantity"),
    [
        ("lose_optimizer", "optimizer_state"),
        ("bfloat16 lose_optimizer", "optimizer_state"),
        ("bfloat16 lose_weights", "weights"),
        ("lose_buffers", "buffers"),
    ],
)
def test_what_a_resume_loses_shows_in_its_first_step(run, habits, quantity):
    test = run[f"resume {habits}"]
    assert (test.status, test.divergence.step, test.divergence.quantity) == ("failed", 4, quantity), test.reason


@pytest.mark.parametrize(
    ("habit", "text"), [("scramble_weights", "0.weight"), ("negate_momentum", "optimizer's exp_avg did not")]
)
def test_restored_fails_on_the_right_values_in_the_wrong_place_or_sign(run, habit, text):
    restored = run.check(f"resume {habit}", "restored")
    assert restored.passed is False and text in restored.detail


def test_parameters_that_no_optimizer_has_get_a_warning(run):
    [lint] = run["forget_head"].lints
    assert lint.detail.startswith("3.bias and 3.weight require gradients, but no optimizer updates them")


def test_a_resumed_job_with_no_step_fails(run):
    assert run["no_resume"].status == "failed" and "job 2 took no optimizer step" in run["no_resume"].reason
