"""`replay` on a user's script: it passes sound habits, fails planted faults, and says what it cannot check."""

import re
from pathlib import Path

import pytest
import torch

import torchtitan_lite
from tests.helpers import run_suite
from torchtitan_lite.checks.replay import REASONS, replay
from torchtitan_lite.compare.replay import replayed_steps
from torchtitan_lite.evidence.load import read_evidence

SCRIPT = Path(__file__).parent / "programs" / "train.py"

# Habits are combined, since each test costs a job.
INTRUSIVE = "dropout bf16 batch_norm accumulate clip side_effects counting_hooks gather"
SHARDED = "fsdp mixed clip accumulate checkpoint dropout"
SOUND = [
    INTRUSIVE,
    SHARDED,
    "twice bf16 critic",
    "inner_loss attribute weight_penalty unused",
    "in_place spectral_norm checkpoint reentrant dropout",
    "scaler clip",
    "by_hand summed reduce_in_bf16",
    "by_hand compile dropout",
    "inner_loss from_edge",
    "by_hand to_edges",
    "quantized",
    "by_hand flat checkpoint batch_norm put_back accumulate device_block",
    "large clip",
    "fsdp1 clip accumulate dropout",
    "fsdp1 original mixed checkpoint",
    "by_hand master own_backward",
    "local_experts",
    "own_forwards",
]
# By the code on the line that each edit is reported with.
EDITS = {
    "scale_one mask noise clamp clip": ["*= 1.02", "(net.last.weight > 0)", "torch.add(", ".clamp_("],
    "fsdp mask clamp clip": ["(net.last.weight > 0)", ".clamp_("],
    "tensor_parallel clamp": [".clamp_("],
    "by_hand scaler accumulate compiled_loss clip_value": ["clip_grad_value_("],
    "by_hand flat own_clipping": [".mul_(min("],
}
FAULTS = {
    "by_hand bf16 dropout scale_one own_clipping": (1, "gradient", "body.0", "Only body.0.weight differs"),
    "by_hand flat broadcast clamp": (1, "gradient", None, "differs"),
    "accumulate last_pass_unsynced clamp": (1, "gradient", None, "not reduced"),
    "fsdp two_percent clamp": (1, "gradient", "body.0", "Only body.0.weight differs"),
    "never_cleared clamp": (2, "gradient", None, "Call zero_grad()"),
    "by_hand counting_hooks two_percent": (1, "gradient", "body.0", "Only body.0.weight differs"),
    "counting_hooks checkpoint dropout lose_masks": (1, "gradient", "body.3", "backward pass"),
    "by_hand bf16 dropout two_percent": (1, "gradient", "body.0", "Only body.0.weight differs"),
    "fsdp mixed two_percent": (1, "gradient", "body.0", "Only body.0.weight differs"),
    "inner_loss from_edge two_percent": (1, "gradient", "body.0", "Only body.0.weight differs"),
    "by_hand to_edges two_percent": (1, "gradient", "body.0", "Only body.0.weight differs"),
    "checkpoint dropout lose_masks": (1, "gradient", "body.3", "backward pass"),
    "fsdp1 two_percent": (1, "gradient", "body.0", "Only body.0.weight differs"),
    "fsdp1 original clip_by_rank": (1, "clipped_grad_norm", None, "the global norm"),
    "never_cleared": (2, "gradient", None, "Call zero_grad()"),
    "accumulate last_pass_unsynced": (1, "gradient", None, "not reduced"),
    "fsdp clip_by_shard": (1, "clipped_grad_norm", None, "the global norm"),
    "by_hand clip_first": (1, "clipped_grad_norm", None, "not yet reduced"),
    "checkpoint batch_norm": (1, "buffers", "body.1", "Recomputation"),
}
NOT_CHECKED = {
    "own_backward wrong": "the hand-written backward pass of Swish is",
    "straight_through": "`Rounded` has a backward pass that autograd cannot confirm",
    "by_hand in_optimizer": "still differ when the optimizer gets them",
    "class_counter": "two unwrapped copies differ from each other",
    "class_switch": "the attribute calls of a class or a global changed",
    "hidden_from_autograd": "parameters left out: 1",
    "changing_hook": "the script's hook <lambda> may change the model",
    "gradient_hook": "for the gradient of last.weight, the script's hook",
    "gradient_penalty": "the loss uses a tensor from inside Net",
    "weights_change": "the weights changed between the forward pass and the backward pass",
    "by_hand weighted": "by 0.333, 0.667",
    "twin_fails_on_one_rank": "the unwrapped copy raised ValueError in forward",
}


def entry(habits, keys="", name=None):
    return f"[[test]]\nname = '{name or habits}'\noverrides = ['{habits}']\n{keys}\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    entries = [entry(habits) for habits in (*SOUND, *EDITS, *FAULTS, *NOT_CHECKED)]
    entries += [entry(habits, "replay = false", f"plain {habits}") for habits in (INTRUSIVE, SHARDED)]
    entries.append(entry("two_percent", "ngpu = 1\nreplay = 1\ntolerance = { gradient = 0.03 }", "tolerated"))
    entries.append(entry("dropout", "ngpu = 1\nreplay = 2\nruns = [[], []]", "two jobs").replace("overrides", "args"))
    entries.append(entry("by_hand own_clipping", "replay = 1", "one step"))
    # Only replay may fail a test here.
    suite = f"[suite]\nscript = '{SCRIPT}'\nngpu = 2\nreplay = true\nignore = 'all'\n"
    return run_suite(tmp_path_factory.mktemp("replay"), suite + "".join(entries))


def evidence_of(run, name):
    return read_evidence(run.out, run[name].folder)


def edit_warnings(run, name):
    return [result.detail for result in replay(evidence_of(run, name)) if result.kind == "warning"]


@pytest.mark.parametrize("habits", SOUND)
def test_a_sound_script_passes(run, habits):
    check = run.check(habits, "replay")
    assert run[habits].status == "passed", run[habits].reason
    assert check.passed and "steps 1 to 3" in check.detail, check.detail
    assert not edit_warnings(run, habits)


@pytest.mark.parametrize("habits", EDITS)
def test_an_edit_after_the_reduction_passes_and_is_reported_with_its_line(run, habits):
    check, warnings = run.check(habits, "replay"), edit_warnings(run, habits)
    assert check.passed and all(warning in check.detail for warning in warnings), check.detail
    lines = SCRIPT.read_text().splitlines()
    expected = {number for code in EDITS[habits] for number, line in enumerate(lines, 1) if code in line}
    assert {int(re.search(r"train\.py:(\d+) edits the gradient of \w+\.", text)[1]) for text in warnings} == expected


@pytest.mark.parametrize(
    ("habits", "steps", "factor"),
    [
        ("by_hand summed reduce_in_bf16", (1, 2, 3), pytest.approx(2, rel=0.01)),
        ("never_cleared", (1,), None),
        ("class_switch", (1, 3), None),
        ("hidden_from_autograd", (), None),
    ],
)
def test_the_result_lists_the_steps_that_agreed(run, habits, steps, factor):
    [result] = replay(evidence_of(run, habits))
    assert (result.steps, result.gradient_factor) == (steps, factor)


def test_one_step_cannot_tell_clipping_by_hand_from_a_constant(run):
    check = run.check("one step", "replay")
    assert check.passed is None and "one step cannot show" in check.detail, check.detail


def test_clipping_may_be_off_by_the_rounding_of_torchs_own_norm(run):
    """Before torch 2.16, ten million equal elements put the float32 norm off by far more than a small gradient's."""
    equal = torch.full([10_000_000], 0.01)
    torch_is_off = abs(torch.nn.utils.get_total_norm([equal]) / equal.double().norm() - 1).item() > 1e-4
    large, small = (
        next(replayed_steps(evidence_of(run, name).repeated("replay"))).clipping[0]
        for name in ("large clip", "scaler clip")
    )
    assert (large.error > 1e-4) == torch_is_off
    assert large.error <= large.tolerance and small.tolerance < 2e-5


def test_memory_is_flat(run):
    """The weights take 40 MB, and the garbage collector is off."""
    log = (run.out / run["large clip"].jobs[0].logs[0]).read_text()
    first, *later = map(int, re.findall(r"resident MB (\d+)", log))
    assert len(later) == 3 and max(later) - first < 30, (first, later)


def test_every_reason_has_a_text():
    source = "".join(path.read_text() for path in Path(torchtitan_lite.__file__).parent.glob("[cp]*/**/*.py"))
    codes = set(re.findall(r'\b(?:Reason|NotReplayable)\("(\w+)"', source))
    assert codes and codes <= REASONS.keys()


@pytest.mark.parametrize("habits", FAULTS)
def test_a_fault_fails_at_its_step(run, habits):
    step, quantity, module, text = FAULTS[habits]
    check, divergence = run.check(habits, "replay"), run[habits].divergence
    assert check.passed is False and text in check.detail, check.detail
    assert (divergence.step, divergence.quantity, divergence.module) == (step, quantity, module)


@pytest.mark.parametrize("habits", NOT_CHECKED)
def test_what_cannot_be_replayed_is_not_checked(run, habits):
    check = run.check(habits, "replay")
    assert run[habits].status == "inconclusive", run[habits].reason
    assert check.passed is None and NOT_CHECKED[habits] in check.detail, check.detail


@pytest.mark.parametrize("habits", [INTRUSIVE, SHARDED])
def test_replay_changes_no_result(run, habits):
    """The script prints a hash of its weights, buffers and random state, and how often its hooks ran."""

    def final_states(name):
        logs = [(run.out / path).read_text() for path in run[name].jobs[0].logs]
        return [re.findall(r"final state .*", log) for log in logs]

    assert all(final_states(habits)) and final_states(habits) == final_states(f"plain {habits}")
    assert run[habits].steps == run[f"plain {habits}"].steps
    assert run[habits].collectives_per_step == run[f"plain {habits}"].collectives_per_step
    assert "replay" not in [check.name for check in run[f"plain {habits}"].checks]


def test_a_sum_over_ranks_is_reported(run):
    assert "2 times the unwrapped copies' mean" in run.check("by_hand summed reduce_in_bf16", "replay").detail


def test_compiled_code_is_not_disturbed(run):
    assert run["by_hand compile dropout"].compile.recompiles == run["by_hand compile dropout"].compile.graph_breaks == 0


@pytest.mark.parametrize(
    ("name", "source"),
    [(SHARDED, "rounding"), ("by_hand compile dropout", "measured"), ("tolerated", "set by the suite")],
)
def test_results_say_where_the_tolerance_came_from(run, name, source):
    [comparison] = run[name].comparisons
    assert comparison.check == "replay" and source in comparison.series[0].tolerance_source
    assert run[name].status == "passed"


def test_each_job_replays_its_first_steps(run):
    assert run.check("two jobs", "replay").detail.startswith("steps 1, 2, 5, 6 agreed")
