"""Tolerances are fixed. What rounding does to a correct job vanishes in float64, and a fault does not."""

import shutil

import pytest

from tests.helpers import ROOT, run_suite, said, titan_test
from torchtitan_lite.results.storage import load_results

PRECISIONS = ("float32", "float16", "bfloat16")
# A parameter that stays in float32 keeps the job from running in float64.
NARROW = "--narrow"
REFERENCES = {
    **{precision: f"relu --steps 5 --lr 0.05 --precision {precision}" for precision in PRECISIONS},
    "plain": "relu --steps 10",
    "low": "smooth --steps 10 --precision bfloat16",
    "slow": "smooth --steps 4 --precision bfloat16 --lr 2e-5",
    "chaotic": "smooth --lr 0.2",
    "at_zero": "relu --steps 30 --tie 3 1",
    "few_elements": "convolution --steps 2 --precision float16 --lr 0.05 --seed 268",
    "near_epsilon": "smooth --steps 25 --lr 1e-2 --seed 92",
    "many_flips": "relu --steps 95 --lr 0.05 --seed 228",
    "long_and_low": "convolution --steps 96 --precision bfloat16 --lr 1e-4 --seed 1035",
    "low_with_branches": "convolution --steps 10 --precision bfloat16 --lr 1e-4 --seed 1185",
    "narrow": f"smooth --steps 4 --precision bfloat16 --lr 1e-4 {NARROW}",
}
# Each has its reference, and what it does differently.
CORRECT = {
    "flips": ("at_zero", "--tie 3 -1"),
    "rounds": ("low", "--by-hand"),
    "changes_sign": ("few_elements", "--by-hand"),
    "magnifies_rounding": ("near_epsilon", "--by-hand"),
    "flips_while_it_drifts": ("many_flips", "--by-hand"),
    "drifts": ("long_and_low", "--by-hand"),
    "narrow_rounds": ("narrow", "--by-hand"),
}
FAULTY = {
    "two_percent": ("low", "--by-hand --plant 'net[0].bias.grad *= 1.02'", 1, "gradient"),
    "ascent": ("slow", "--plant 'optimizer.param_groups[0].update(maximize=True)'", 1, "weights"),
    "beside_a_cast": ("plain", "--precision bfloat16 --plant 'net[0].bias.grad *= 1.05'", 1, "gradient"),
    "only_a_cast": ("plain", "--precision bfloat16", 1, "gradient"),
    "like_a_flip": ("plain", "--by-hand --plant 'net[0].weight.grad[7] *= 1 + 0.1 * (step == 5)'", 5, "gradient"),
    "slow_decay": ("plain", "--by-hand --plant 'optimizer.param_groups[0].update(weight_decay=0.1)'", 1, "weights"),
    "second_moment": ("plain", "--by-hand --plant 'optimizer.param_groups[0].update(betas=(0.9, 0.95))'", 2, "weights"),
    "early_in_chaos": ("chaotic", "--by-hand --plant 'net[0].bias.grad *= 1 + 0.05 * (step == 2)'", 2, "gradient"),
    "brief_norm": (
        "low_with_branches",
        "--plant '[weight.grad.mul_(1 + 0.05 * (step == 4)) for weight in net.parameters()]'",
        4,
        "gradient",
    ),
    "only_in_16_bits": (
        "low",
        "--plant '[weight.grad.mul_(2) for weight in net.parameters() if weight.element_size() < 8]'",
        1,
        "gradient",
    ),
    "narrow_from_the_start": ("narrow", "--plant 'net[0].bias.grad *= 1.25'", 1, "gradient"),
}
# One gradient is too large by each share, for one step.
LADDER = (1e-8, 1e-3, 0.02, 0.15, 0.25, 3.0)
OTHERS = {
    "chaos": ("chaotic", "--by-hand"),
    "narrow_later": ("narrow", "--plant 'net[0].bias.grad *= 1 + 0.25 * (step == 3)'"),
    **{
        f"{precision}_{share}": (precision, f"--by-hand --plant 'net[2].weight.grad *= 1 + {share} * (step == 3)'")
        for precision in PRECISIONS
        for share in LADDER
    },
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    suite = f"[suite]\nscript = '{ROOT / 'benchmarks' / 'noise_model.py'}'\nngpu = 1\n"
    for name, args in REFERENCES.items():
        suite += f'[[test]]\nname = "{name}"\nargs = "{args}"\n'
    for name, (reference, args, *_) in (CORRECT | FAULTY | OTHERS).items():
        suite += f'[[test]]\nname = "{name}"\nmatches = "{reference}"\nargs = "{REFERENCES[reference]} {args}"\n'
    suite += '[[test]]\nname = "three_ranks"\nmatches = "low_with_branches"\nngpu = 3\n'
    suite += f'args = "{REFERENCES["low_with_branches"]}"\n'
    suite += '[[test]]\nname = "own"\nmatches = "at_zero"\nargs = "relu --steps 30 --tie 3 -1"\n'
    return run_suite(tmp_path_factory.mktemp("tolerances"), suite + "tolerance = { gradient = 2e-4 }\n")


@pytest.mark.parametrize("name", [*CORRECT, "three_ranks"])
def test_a_correct_job_passes_and_is_compared_to_its_last_step(run, name):
    assert run[name].status == "passed", run[name].reason
    assert run.check(name, "matches").steps == [(1, len(run[name].steps))]


def test_rounding_that_exceeds_a_tolerance_is_settled_in_float64(run):
    detail = run.check("flips", "matches").detail
    assert detail.startswith("in float64") and "Rounding alone separates them from step 3 on" in detail
    assert {"flips@float64", "at_zero@float64"} <= {reference.name for reference in run.result.references}


def test_fingerprints_in_float64_are_good_to_twelve_digits(run):
    errors = {series.quantity: max(series.errors) for series in run["three_ranks"].comparisons[0].series}
    assert 0 < errors["gradient"] < 1e-12 and errors["weights"] < 1e-12


def test_float32_within_its_tolerances_is_not_repeated(run):
    assert run["float32_1e-08"].status == "passed" and not (run.out / "_references/float32_1e-08@float64").exists()


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_fails_at_its_step(run, name):
    test, (_, _, step, quantity) = run[name], FAULTY[name]
    assert run.check(name, "matches").passed is False
    assert (test.status, test.divergence.step, test.divergence.quantity) == ("failed", step, quantity), test.reason


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_larger_fault_never_passes_where_a_smaller_one_fails(run, precision):
    tests = [run[f"{precision}_{share}"] for share in LADDER]
    assert [test.status for test in tests] == ["passed", *["failed"] * (len(LADDER) - 1)]
    assert {(test.divergence.step, test.divergence.parameter) for test in tests[1:]} == {(3, "2.weight")}


def test_a_stray_precision_is_named(run):
    assert "it computes in bfloat16, and the reference does not" in said(run["only_a_cast"])


def test_a_tolerance_that_the_test_sets_is_used_as_it_is(run):
    assert run["own"].divergence.step == 3 and "set by the test" in said(run["own"])
    assert not (run.out / "_references/own@float64").exists()


def test_without_float64_a_later_difference_is_inconclusive(run):
    test = run["narrow_later"]
    assert (test.status, run.check("narrow_later", "matches").steps) == ("inconclusive", [(1, 2)])
    assert "at step 3" in test.reason and "still computed in float32" in said(test)


def test_chaos_that_outgrows_float64_is_never_red(run):
    assert run["chaos"].status == "passed" or "even in float64 it drifts" in run["chaos"].reason


def test_the_folder_gives_the_same_verdicts_again_but_not_from_another_jobs_repeat(run, tmp_path):
    out = shutil.copytree(run.out, tmp_path / "out")
    shutil.rmtree(out / "_references/flips@float64")
    shutil.copytree(out / "_references/at_zero@float64", out / "_references/flips@float64")
    assert titan_test("check", out).returncode == 1
    statuses = {test.name: test.status for test in load_results(out).tests}
    assert statuses == {test.name: test.status for test in run.result.tests} | {"flips": "inconclusive"}
