"""Tolerances widen for what rounding does to a correct job, and not for a fault."""

import pytest

from tests.helpers import ROOT, run_suite

REFERENCES = {
    "plain": "relu --steps 10",
    "low": "smooth --steps 10 --precision bfloat16",
    "slow": "smooth --steps 4 --precision bfloat16 --lr 2e-5",
    "chaotic": "smooth --lr 0.2",
    "at_zero": "relu --steps 30 --tie 3 1",
    "few_elements": "convolution --steps 2 --precision float16 --lr 0.05 --seed 268",
    "near_epsilon": "smooth --steps 25 --lr 1e-2 --seed 92",
    "many_flips": "relu --steps 95 --lr 0.05 --seed 228",
    "just_allowed": "convolution --steps 96 --precision bfloat16 --lr 1e-4 --seed 1035",
    "low_with_branches": "convolution --steps 10 --precision bfloat16 --lr 1e-4 --seed 1185",
}
# Each has its reference, and what it does differently.
CORRECT = {
    "drifts": ("chaotic", "--by-hand"),
    "flips": ("at_zero", "--tie 3 -1"),
    "rounds": ("low", "--by-hand"),
    "changes_sign": ("few_elements", "--by-hand"),
    "magnifies_rounding": ("near_epsilon", "--by-hand"),
    "flips_while_it_drifts": ("many_flips", "--by-hand"),
    "drifts_just_past_the_default": ("just_allowed", "--by-hand"),
}
FAULTY = {
    "two_percent": ("low", "--by-hand --plant 'net[0].bias.grad *= 1.02'", 1, "gradient"),
    "ascent": ("slow", "--plant 'optimizer.param_groups[0].update(maximize=True)'", 1, "update"),
    "beside_a_cast": ("plain", "--precision bfloat16 --plant 'net[0].bias.grad *= 1.05'", 1, "gradient"),
    "like_a_flip": ("plain", "--by-hand --plant 'net[0].weight.grad[7] *= 1 + 0.1 * (step == 5)'", 5, "gradient"),
    "slow_decay": ("plain", "--by-hand --plant 'optimizer.param_groups[0].update(weight_decay=0.1)'", None, None),
    "second_moment": ("plain", "--by-hand --plant 'optimizer.param_groups[0].update(betas=(0.9, 0.95))'", None, None),
    "early_in_chaos": ("chaotic", "--by-hand --plant 'net[0].bias.grad *= 1 + 0.05 * (step == 2)'", 2, "gradient"),
    "lasting_norm": (
        "low_with_branches",
        "--plant '[weight.grad.mul_(1 + 0.05 * (step >= 4)) for weight in net.parameters()]'",
        5,
        "grad_norm",
    ),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    suite = f"[suite]\nscript = '{ROOT / 'benchmarks' / 'noise_model.py'}'\nngpu = 1\n"
    for name, args in REFERENCES.items():
        suite += f'[[test]]\nname = "{name}"\nargs = "{args}"\n'
    for name, (reference, args, *_) in (CORRECT | FAULTY).items():
        suite += f'[[test]]\nname = "{name}"\nmatches = "{reference}"\nargs = "{REFERENCES[reference]} {args}"\n'
    suite += '[[test]]\nname = "flips_move_the_norm"\nmatches = "low_with_branches"\nngpu = 3\n'
    suite += f'args = "{REFERENCES["low_with_branches"]}"\n'
    suite += '[[test]]\nname = "own"\nmatches = "at_zero"\nargs = "relu --steps 30 --tie 3 -1"\n'
    return run_suite(tmp_path_factory.mktemp("tolerances"), suite + "tolerance = { gradient = 2e-4 }\n")


def gradient_series(test):
    return next(series for series in test.comparisons[0].series if series.quantity == "gradient")


@pytest.mark.parametrize("name", [*CORRECT, "flips_move_the_norm"])
def test_a_correct_job_passes(run, name):
    assert run[name].status == "passed", run[name].reason


@pytest.mark.parametrize("name, source", [("drifts", "drift"), ("flips", "branches that rounding flipped")])
def test_the_result_says_where_a_wider_tolerance_came_from(run, name, source):
    series = gradient_series(run[name])
    assert max(filter(None, series.errors)) > series.tolerance, "the default alone would have passed it"
    assert series.tolerances[0] == series.tolerance and source in series.tolerance_source


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_fails(run, name):
    _, _, step, quantity = FAULTY[name]
    assert run[name].status == "failed"
    if step:
        assert (run[name].divergence.step, run[name].divergence.quantity) == (step, quantity), run[name].reason


def test_a_steady_factor_and_a_stray_precision_are_named(run):
    assert run["two_percent"].divergence.parameter == "0.bias" and "1.02" in run["two_percent"].reason
    assert "it computes in bfloat16, and the reference does not" in run["beside_a_cast"].reason


def test_a_tolerance_that_the_test_sets_is_never_widened(run):
    assert run["own"].divergence.step == 3 and "set by the test" in run["own"].reason
