"""The probe's CUDA path: replay, comparisons and resumes on simulated GPUs."""

from pathlib import Path

import pytest

from tests.helpers import run_suite, run_tests, said

PROGRAMS = Path(__file__).parent / "programs"
SOUND = ["fsdp", "sync_norm", "cpu_noise", "counts_flops", "amp dropout", "no_set_device dropout"]
FAULTS = {
    "no_set_device dropout never_cleared": "zero_grad",
    "fsdp never_cleared": "zero_grad",
    "batch_on_cpu": "same device",
}
BUILT_IN = ["2d_eager", "pp_dp_1f1b", "full_checkpoint"]

SUITE = f"""
[suite]
cwd = '{PROGRAMS}'
script = '{PROGRAMS}/train.py'
args = ["{{output_dir}}"]
ngpu = 2
cuda_on_cpu = true

[[test]]
name = "one_rank"
ngpu = 1

[[test]]
name = "compared"
matches = "one_rank"

[[test]]
name = "aliased"
overrides = ["fsdp1_under_two_names"]
matches = "one_rank"

[[test]]
name = "resumed"
overrides = ["saves dropout no_set_device"]
resume_at = [2]

[[test]]
name = "resumed_badly"
overrides = ["saves dropout no_set_device loses_random_state"]
resume_at = [2]
fail_on = ["random_state"]
"""


def name_of(args):
    return args.replace(" ", "+")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    entries = [
        f'[[test]]\nname = "{name_of(args)}"\noverrides = ["{args}"]\nreplay = 3\n'
        for args in [*SOUND, *FAULTS, "penalty"]
    ]
    return run_suite(tmp_path_factory.mktemp("checks"), "\n".join([SUITE, *entries]))


@pytest.mark.parametrize("args", SOUND)
def test_replay_passes_a_sound_script(run, args):
    test = run[name_of(args)]
    assert (test.status, test.device, test.lints) == ("passed", "simulated", []), test.reason
    assert run.check(test.name, "replay").passed


@pytest.mark.parametrize("args", FAULTS)
def test_a_fault_fails(run, args):
    test = run[name_of(args)]
    assert test.status == "failed" and FAULTS[args] in test.reason, test.reason


def test_a_gradient_penalty_is_named_although_its_backward_pass_has_a_thread_of_its_own(run):
    assert run["penalty"].status == "inconclusive" and "gradient penalty" in said(run["penalty"])


def test_two_gpus_match_one(run):
    assert run.check("compared", "matches").passed, run["compared"].reason


def test_an_fsdp1_module_under_two_names_is_recorded_once(run):
    assert run.check("aliased", "matches").passed, run["aliased"].reason


def test_a_resume_needs_the_random_state_of_the_gpu_that_draws(run):
    assert run.check("resumed", "resume").passed, run["resumed"].reason
    assert run["resumed_badly"].status == "failed" and "random state" in run["resumed_badly"].reason


def test_a_preloaded_library_sees_the_gpus(tmp_path):
    suite = SUITE.replace("ngpu = 2", 'ngpu = 1\npreload = ["asks_for_a_gpu"]')
    test = run_suite(tmp_path, suite, "--test", "one_rank", env={"PYTHONPATH": str(PROGRAMS)})["one_rank"]
    assert (test.status, test.warnings) == ("passed", []), test.reason


def test_torchrun_starts_ranks_with_simulated_gpus(tmp_path):
    test = run_suite(tmp_path, SUITE, "--test", "one_rank", "--launcher", "torchrun")["one_rank"]
    assert (test.status, test.device) == ("passed", "simulated"), test.reason


def test_a_backward_pass_from_a_gradient_edge_shows_its_device(tmp_path):
    entries = "".join(f'[[test]]\nname = "{device}"\nargs = ["{device}"]\n' for device in ("cuda", "cpu"))
    run = run_suite(
        tmp_path, f"[suite]\nscript = '{PROGRAMS}/offloads.py'\nngpu = 1\n{entries}", "--device", "simulated"
    )
    assert run["cuda"].status == "passed", run["cuda"].reason
    assert run["cpu"].status == "failed" and "rank 0 used none" in run["cpu"].reason


def test_a_part_of_the_main_job(tmp_path):
    run = run_tests(tmp_path, "--device", "simulated", "--ngpu", 4, *(f"--test={name}" for name in BUILT_IN))
    assert [(test.status, test.device) for test in run.result.tests] == [("passed", "simulated")] * len(BUILT_IN)
