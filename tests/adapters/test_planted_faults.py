"""Every fault of the catalogue, on real ranks of the built-in trainer."""

from dataclasses import replace

import pytest

from benchmarks.faults.catalogue import FAULTS, failed_checks, first_step, suite_text
from tests.helpers import run_suite, said


def stopped_early(fault):
    """`matches` has to catch its faults by step 2, and each later step would run again in float64."""
    if fault.check != "matches" or "--training.steps" in fault.overrides:
        return fault
    return replace(fault, overrides=f"{fault.overrides} --training.stop_after_step 2")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("faults"), suite_text(map(stopped_early, FAULTS)))


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_it_fails_the_right_check_at_the_right_step(run, fault):
    result = run[fault.name]
    assert {code for job in result.jobs for code in job.exit_codes} == {0}, result.reason
    assert result.status == "failed"
    assert fault.check in failed_checks(result), result.reason
    assert first_step(result) == fault.step, result.reason


@pytest.mark.parametrize(
    "name, words",
    [
        (
            "gradients_summed",
            "every gradient is 2.00 times the reference's, as if not divided by the data-parallel degree",
        ),
        ("gradients_summed_bfloat16", "every gradient is 2.00 times the reference"),
        ("microbatches_not_averaged", "as if not divided by the number of microbatches"),
        ("norm_gradients_not_reduced", "only layers.*.attention_norm.weight, layers.*.ffn_norm.weight and norm.weight"),
        ("clipped_per_stage", "given a gradient of norm 0.7071; clipping should leave 0.5"),
        ("same_data_on_every_rank", "read the same samples"),
        ("optimizer_not_restored", "points at the optimizer's state"),
        ("optimizer_not_restored", "this is the first step of job 2"),
        ("position_counted_from_the_resume", "this is the first step of job 3"),
        ("one_gradient_off_float32", "only layers.3.attention.wv.weight differs"),
        ("export_in_another_dtype", "is bfloat16, but float32 was asked for"),
    ],
)
def test_a_failure_explains_itself(run, name, words):
    assert words in said(run[name])


def test_a_divergence_has_its_figures(run):
    divergence = run["one_gradient_off_float32"].divergence
    assert (divergence.quantity, divergence.parameter) == ("gradient", "layers.3.attention.wv.weight")
    assert divergence.tolerance < divergence.error < 3e-3


def test_the_run_exits_1_and_keeps_a_failed_tests_checkpoints(run):
    assert run.process.returncode == 1
    assert (run.out / "optimizer_not_restored" / "checkpoint" / "step-4" / ".metadata").exists()


def test_tests_share_their_reference(run):
    names = "gradients_summed", "clipped_per_stage", "gradients_never_cleared"
    folders = {run[name].comparisons[0].folder for name in names}
    assert len(folders) == 1
    assert not any(test.name.startswith("one-rank") for test in run.result.tests)
