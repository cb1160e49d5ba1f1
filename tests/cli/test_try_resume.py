"""`try` finds out by itself how a script saves and resumes."""

import pytest

from tests.cli.test_try import section, try_script
from tests.helpers import run_tests

ONLY_THE_RESUME = ["--set=replay=false", "--set=reference=false", "--set=expect.checked_gradients=false"]
FOUND = {
    "takes_a_folder": "step 2 with `--save-every 2`, and started again with `--resume {checkpoint_dir}`",
    "in_memory each_epoch": "after step 12, and started again with `--resume {checkpoint}`",
    "by_itself": "after step 2, and started again as it is",
    "globals": "with `--save_every=2`, and started again with `--init_from=resume`",
    "click": "with `--checkpoint-interval 2`, and started again with `--resume-from {checkpoint}`",
}
# By style: what was seen, and the advice that fits it.
NOT_FOUND = {
    "ignores": (
        "the weights did not come back, and it loaded nothing",
        "of its options, --save-every and --resume",
        "give the flags that resume it",
    ),
    "by_itself ignores": ("started again as it is: the weights did not", "check that it looks where it saves"),
    "fine_tunes": ("only the weights came back", "give the flags that resume it"),
    "crashes": ("it opened its checkpoint, and failed before its first step", "(see outputs/try/resume/logs)"),
}


def try_style(folder, style, *flags):
    return try_script(folder, "saves.py", *ONLY_THE_RESUME, f"--set=env.STYLE={style}", *flags)


@pytest.mark.parametrize("style", FOUND)
def test_a_sound_resume_is_found_and_passes(tmp_path, style):
    run = try_style(tmp_path, style)
    assert run.process.returncode == 0 and FOUND[style] in section(run, "Tested"), run.process.stdout
    assert [test.name for test in run.result.tests] == ["two_ranks", "resume"]
    assert run.check("resume", "restored").passed and run.check("resume", "resume").passed


@pytest.mark.parametrize("style", NOT_FOUND)
def test_a_guess_that_is_not_proved_fails_nothing_and_leaves_no_test(tmp_path, style):
    run = try_style(tmp_path, style, "--ngpu=1", "--write=suite.toml")
    assert run.process.returncode == 0, run.process.stdout
    assert all(text in section(run, "Not proved") for text in NOT_FOUND[style]), run.process.stdout
    assert [test.name for test in run.result.tests] == ["one_rank"]
    assert "\nresume_at" not in (tmp_path / "suite.toml").read_text()


@pytest.mark.parametrize(("style", "cause"), [("loses_optimizer", "optimizer state"), ("loses_weights", "the weights")])
def test_lost_state_fails_try_and_its_saved_suite(tmp_path, style, cause):
    run = try_style(tmp_path, style, "--ngpu=1", "--write=suite.toml")
    assert run.process.returncode == 1 and cause in section(run, "Failed"), run.process.stdout
    again = run_tests(tmp_path / "again", "--suite", tmp_path / "suite.toml")
    assert again["resume"].reason == run["resume"].reason


def test_arguments_that_the_user_gave_must_work(tmp_path):
    run = try_style(tmp_path, "ignores", "--ngpu=1", "--resume-args", "--resume {checkpoint}")
    assert run.process.returncode == 1 and "the weights were not restored" in run["resume"].reason


def test_the_trials_write_no_checkpoint_into_a_shared_folder(tmp_path):
    run = try_style(tmp_path / "project", "globals", "--ngpu=1", f"--set=env.FOLDER={tmp_path / 'shared'}")
    assert run.check("resume", "restored").passed and not (tmp_path / "shared").exists()


def test_trials_share_an_unbroken_run_and_repeat_no_guess_that_was_ignored(tmp_path):
    lines = try_style(tmp_path, "ignores", "--ngpu=1").process.stdout.splitlines()
    trials = [line.partition("stopped after step ")[2] for line in lines if "Trying a resume" in line]
    stops = [trial.split()[0] for trial in trials]
    assert len(stops) > len(set(stops)) == 2 and stops.count(stops[-1]) == 1, lines
    assert sum(line.startswith("start") and "unbroken" in line for line in lines) == 2, lines


def test_a_script_without_checkpoints_costs_no_trial(tmp_path):
    run = try_script(tmp_path, "train.py", *ONLY_THE_RESUME)
    assert "Trying a resume" not in run.process.stdout and "no option for checkpoints" in section(run, "Not proved")
    assert "after each epoch (about 16 steps), add --steps 19" in section(run, "Not proved")
