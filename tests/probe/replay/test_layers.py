"""The built-in trainer: `replay` is quiet on its layouts, and both checks name the module that holds a fault."""

from pathlib import Path

import pytest

from tests.checks.folders import TestFolder
from tests.helpers import DEBUG_MODEL, run_suite

PLANT = Path(__file__).parent / "programs" / "plant.py"
ONE_STEP = "--training.steps 1 --training.warmup_steps 1 --training.seq_len 16"
TP = "--training.tensor_parallel_degree 2"
PP = "--experimental.pipeline_parallel_degree 2"
BFLOAT16 = "--training.mixed_precision_param bfloat16"

LAYOUTS = {
    "tensor_and_pipeline": (4, f"{TP} {PP}"),
    "zero_bubble": (
        2,
        f"{PP} --experimental.pipeline_parallel_schedule InterleavedZeroBubble --activation_checkpoint.mode none",
    ),
    "context_and_early_step": (
        2,
        "--experimental.context_parallel_degree 2 --optimizer.early_step_in_backward --training.max_norm 0",
    ),
}
FAULTS = {
    "output layers.3.attention.wq": (2, ""),
    "output layers.5.ffn_norm": (2, PP),
    "output layers.1.feed_forward.w3": (2, TP),
    "positions layers.2.attention": (1, ""),
    "weight_gradient layers.6.attention.wo": (1, ""),
    "input_gradient layers.4.feed_forward.w2": (1, ""),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    text = f"[suite]\nconfig = '{DEBUG_MODEL}'\nargs = ['{ONE_STEP}']\nreplay = true\n"
    for name, (ngpu, overrides) in LAYOUTS.items():
        text += f"[[test]]\nname = '{name}'\nngpu = {ngpu}\noverrides = ['{overrides}']\nreference = false\n"
    for fault, (ngpu, overrides) in FAULTS.items():
        text += f"[[test]]\nname = '{fault}'\nngpu = {ngpu}\noverrides = {[overrides] if overrides else []}\n"
        text += f"hooks = ['{PLANT}:at_each_step']\nenv = {{ FAULT = '{fault}' }}\n"
    text += f"[[test]]\nname = 'three_percent'\nngpu = 2\noverrides = ['{TP} {BFLOAT16}']\nreference = false\n"
    text += f"hooks = ['{PLANT}:at_each_step']\n"
    text += "env = { FAULT = 'weight_gradient layers.6.feed_forward.w1', FACTOR = '1.03' }\n"
    return run_suite(tmp_path_factory.mktemp("layers"), text)


def first_wrong(test, check):
    [comparison] = [comparison for comparison in test.comparisons if comparison.check == check]
    return next((layer.module, layer.direction) for layer in comparison.layers if layer.error > layer.tolerance)


@pytest.mark.parametrize("name", LAYOUTS)
def test_replay_is_quiet(run, name):
    assert run.check(name, "replay").passed, run.check(name, "replay").detail


@pytest.mark.parametrize("fault", FAULTS)
def test_replay_names_the_module(run, fault):
    assert run.check(fault, "replay").passed is False
    assert run[fault].divergence.module == fault.split()[1]


def test_three_percent_shows_through_the_rounding_of_bfloat16(run):
    """Under tensor parallel the twin rounds otherwise than the real model, so the tolerance is a measured one."""
    divergence = run["three_percent"].divergence
    assert divergence and divergence.parameter == "layers.6.feed_forward.w1.weight"
    assert "measured" in run["three_percent"].comparisons[0].series[0].tolerance_source


@pytest.mark.parametrize("check", ["replay", "matches"])
@pytest.mark.parametrize(
    ("fault", "direction"),
    [("output layers.3.attention.wq", "forward"), ("weight_gradient layers.6.attention.wo", "backward")],
)
def test_the_errors_along_the_layers_jump_at_the_module(run, fault, direction, check):
    assert first_wrong(run[fault], check) == (fault.split()[1], direction)


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if not fault.startswith("input_gradient")])
def test_matches_names_the_module(run, fault):
    folder = TestFolder(run.out, run[fault].folder)
    folder.edit_json("manifest.json", lambda manifest: manifest.update(replay_steps=0))
    result = folder.judge(*(comparison.folder for comparison in run[fault].comparisons if comparison.folder))
    assert result.divergence.module == fault.split()[1]
