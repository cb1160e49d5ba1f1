"""The first stage that differs is the cause, in `matches` and in `compare`."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import pointed_at, run_suite, said, titan_test
from torchtitan_lite.results.storage import load_results, save_results

SCRIPT = Path(__file__).parent / "programs" / "stages.py"
# By the test's arguments: its ranks, its reference's arguments, then the step, the stage and the cause.
FAULTS = {
    "decays_biases": (1, "plain", 1, "settings", "weight_decay is 0.01 for first.bias and last.bias, and 0.0"),
    "more_dropout": (1, "dropout", 1, "settings", "dropout has the rate 0.2, and 0.1 in the reference"),
    "dropout twice": (1, "plain", 1, "settings", "draws random numbers, as dropout does, only in this test"),
    "other_activation": (1, "plain", 1, "forward", "the forward pass first differs in module `activation`"),
    "undivided": (1, "plain", 1, "loss", "the loss and every gradient are 2.00 times"),
    "unreduced": (2, "plain", 1, "reduction", "the gradient of last.bias was not reduced over the ranks"),
    "clips_first": (2, "clips", 1, "clipping", "each rank clips its own part"),
    "centers local_center": (2, "centers", 2, "start", "the buffer center differs between the ranks"),
    "bfloat16 numpy compiled five_percent": (2, "bfloat16 numpy", 1, "backward", "only first.bias differs"),
}
SOUND = {"plain": "plain", "clips": "clips", "centers": "centers", "bfloat16 numpy compiled": "bfloat16 numpy"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    tests = [(args, 1, args, None) for args in dict.fromkeys(fault[1] for fault in FAULTS.values())]
    tests += [(args, ranks, args, reference) for args, (ranks, reference, *_) in FAULTS.items()]
    tests += [(f"sound {args}", 2, args, reference) for args, reference in SOUND.items()]
    suite = f"[suite]\nscript = '{SCRIPT}'\n"
    for name, ranks, args, reference in tests:
        suite += f"[[test]]\nname = '{name}'\nngpu = {ranks}\noverrides = '{args}'\n"
        suite += f"matches = '{reference}'\n" if reference else ""
    return run_suite(tmp_path_factory.mktemp("stages"), suite)


@pytest.mark.parametrize("name", FAULTS)
def test_a_difference_names_its_stage_and_cause(run, name):
    (*_, step, stage, cause), test = FAULTS[name], run[name]
    assert (test.status, test.divergence.step, test.divergence.stage) == ("failed", step, stage), test.reason
    assert cause in said(test)


@pytest.mark.parametrize("name", SOUND)
def test_its_sound_twin_matches(run, name):
    assert run[f"sound {name}"].status == "passed", run[f"sound {name}"].reason


def test_compiled_code_and_numpys_float32_run_in_float64(run):
    assert run.check("sound bfloat16 numpy compiled", "matches").detail.startswith("in float64")
    assert list((run.out / "_references/sound bfloat16 numpy compiled@float64/compile_trace").iterdir())


@pytest.mark.parametrize(("later", "code", "text"), [("plain", 0, "No regression"), ("other_activation", 1, "forward")])
def test_compare_explains_two_folders_with_the_same_stages(run, tmp_path, later, code, text):
    for side, name in [("old", "plain"), ("new", later)]:
        shutil.copytree(run.out / name, tmp_path / side / "plain")
        result = load_results(run.out)
        result.tests = [run["plain"]]
        save_results(result, tmp_path / side)
    process = titan_test("compare", tmp_path / "old", tmp_path / "new")
    assert process.returncode == code and text in process.stdout, process.stdout


def test_a_module_has_its_class_and_the_forward_that_calls_it(run):
    finding = run["other_activation"].findings[0]
    assert (finding.module, finding.place.role) == ("activation", "Net.forward") and finding.module_class
    assert "def forward" in pointed_at(finding)
