"""`max_steps`, `resume_at` and `resume_args` on a script that has no option to stop."""

from pathlib import Path

import pytest

from tests.helpers import badly_worded, pointed_at, run_suite, said

SCRIPT = Path(__file__).parent / "programs" / "preempted.py"
SOUND = {
    "at_a_save": ("", "resume", [4]),
    "goes_back_twice": ("workers", "resume", [3, 5]),
    "clamps_its_weights": ("clamp bfloat16", "resume", [3]),
    "average_in_a_list": ("shadow", "resume", [4]),
    "two_optimizers": ("two_optimizers", "resume", [3]),
    "needs_no_random_state": ("no_dropout", "resume lose_random", [4]),
}
KINDS = ("optimizer state", "schedule", "loss scale", "moving average", "buffers", "data position")
FAULTY = {
    "weights": ("resume lose_weights", "the weights were not restored"),
    "nothing": ("", "began with the initial weights\nfix: check resume_args"),
    "rounded_weights": ("resume round_weights", "rounded to a lower precision"),
    "rounded_moments": ("resume round_moments", "the optimizer's exp_avg_sq did not get back"),
}
# name: (habits, what the resume loses, the kinds that the verdict must name, whether the lint is raised)
LOST = {
    "optimizer": ("bfloat16", "optimizer", ["optimizer state", "schedule"], False),  # It holds the rate.
    "schedule": ("bfloat16", "schedule", ["schedule"], False),
    "scaler": ("bfloat16", "scaler", ["loss scale"], False),
    "average": ("bfloat16", "average", ["moving average"], False),
    "position": ("bfloat16 noise ragged", "position", ["data position"], False),
    "everything": ("batch_norm", "optimizer schedule scaler average buffers position random", KINDS, True),
    "average_and_random": ("", "average random", ["moving average"], True),
    "inner_average": ("inner_average", "average random", ["moving average"], True),
    "average_made_anew": ("shadow", "shadow random", ["moving average"], True),
    "schedule_and_random": ("", "schedule random", ["schedule"], True),
    "batch_behind_noise": ("noise", "batch random", ["data position"], True),
    "batch_behind_workers": ("sampler augment workers", "batch random", ["data position"], True),
    "seeded_samples": ("random_samples", "random", ["data position"], True),
    "counter_and_random": ("", "counter random", [], True),
}
# name: (habits, whether the later steps can still be compared)
ONLY_RANDOM = {
    "dropout": ("", True),
    "noise": ("noise batch_norm", True),
    "own_generator": ("no_dropout own_noise", True),
    "augmenting_workers": ("no_dropout sampler augment workers", False),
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
    for name, (habits, lost, *_) in LOST.items():
        suite += entry(name, habits, " lose_".join(["resume", *lost.split()]), [4])
    suite += "".join(entry(name, habits, "resume lose_random", [4]) for name, (habits, _) in ONLY_RANDOM.items())
    suite += entry("exact", "", "resume lose_random", [4]) + "fail_on = ['random_state']\n"
    suite += entry("unrepeatable", "clock", "resume", [4])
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
    kinds = (
        "weights, optimizer state, learning rate schedule, loss scale, moving average, data position and random state"
    )
    assert run.check("goes_back_twice", "restored").detail == (
        f"job 2 began with the {kinds} of step 2, and took 1 step again. "
        f"Job 3 began with the {kinds} of step 4, and took 1 step again"
    )


@pytest.mark.parametrize("name", FAULTY)
def test_what_was_not_restored_is_named_also_in_bfloat16(run, name):
    assert run[name].status == "failed" and FAULTY[name][1] in said(run[name])


@pytest.mark.parametrize("name", LOST)
def test_each_kind_of_state_is_named_by_itself(run, name):
    test, (_, _, kinds, has_lint) = run[name], LOST[name]
    assert test.status == "failed"
    assert [kind for kind in KINDS if kind in test.reason] == list(kinds), test.reason
    assert any(lint.id == "random_state" for lint in test.lints) == has_lint


def test_state_of_no_known_kind_shows_once_the_runner_restores_the_random_state(run):
    assert "some state of the script's own was not restored" in run["counter_and_random"].reason


def test_lost_random_state_fails_when_it_picks_the_same_samples_again(run):
    assert "step 5 reads the samples of step 1 again" in said(run["seeded_samples"])


@pytest.mark.parametrize("name", ONLY_RANDOM)
def test_lost_random_state_alone_is_a_lint(run, name):
    assert (run[name].status, [lint.id for lint in run[name].lints]) == ("passed", ["random_state"]), run[name].reason
    assert "data position" in run.check(name, "restored").detail
    assert run.check(name, "resume").passed is (ONLY_RANDOM[name][1] or None)


def test_fail_on_asks_for_an_exact_resume(run):
    assert run["exact"].status == "failed" and run["exact"].reason.startswith("random_state: the random state of torch")


def test_a_script_that_differs_between_two_starts_is_not_blamed_for_its_resume(run):
    assert run["unrepeatable"].status == "inconclusive" and "does not repeat itself" in run["unrepeatable"].reason


def test_the_weights_of_a_second_optimizer_must_come_back_too(run):
    assert "the weights of the optimizer of 3.weight were not restored" in run["second_rounded"].reason


def test_a_first_job_that_only_prepares_is_no_resume(run):
    assert run["prepares"].status == "passed", run["prepares"].reason


def test_a_resume_that_tests_nothing_fails(run):
    assert "job 1 ended by itself after step 2" in run["too_short"].reason
    assert "began with the weights of step 2, not 3" in run["by_hand_back"].reason
    assert "job 2 took no optimizer step" in run["by_hand_empty"].reason


def test_no_finding_is_a_chain_of_clauses(run):
    assert badly_worded(run) == []


def test_a_lost_average_leads_with_its_cause_and_points_at_the_load(run):
    assert run["average"].reason == "the moving average was not restored (step 5)"
    finding = run["average"].findings[0]
    assert "torch.load(" in pointed_at(finding) and finding.evidence and "into the checkpoint" in finding.fix
