"""The probe in unchanged training scripts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import run_suite

PROGRAMS = Path(__file__).parent / "programs"

# By name: the arguments on two ranks, and those of the one-rank run that it has to match.
SAME_TRAINING = {
    "ddp": ("", ""),
    "fsdp": ("--parallel fsdp", ""),
    "tp": ("--parallel tp", "--parallel tp"),
    "no_sync": ("--passes 2", ""),
    "scaler": ("--scaler", ""),
    "overflow": ("--scaler --overflow-at 2", ""),
    "fused_overflow": ("--scaler --fused --overflow-at 2", "--fused"),
    "closure": ("--closure", ""),
    "wrapped": ("--wrapped", ""),
    "two_optimizers": ("--two-optimizers --parallel fsdp", "--two-optimizers"),
    "frozen_and_tied": ("--frozen --tied --parallel fsdp", "--frozen --tied"),
    "large": ("--width 9001 --parallel fsdp", "--width 9001"),
}
EVERYTHING = "--scaler --overflow-at 2 --two-optimizers --tied --dropout --passes 2 --report"


def entry(name, arguments, ngpu=2, **keys):
    lines = [f"{key} = {value if isinstance(value, Table) else json.dumps(value)}" for key, value in keys.items()]
    return "\n".join(["[[test]]", f'name = "{name}"', f"ngpu = {ngpu}", f'overrides = ["{arguments}"]', *lines, ""])


class Table(str):
    """Already TOML."""


def reference_name(arguments):
    return "one" + arguments.replace("--", "_").replace(" ", "")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, extras = tmp_path_factory.mktemp("probe"), PROGRAMS / "extras.py"
    entries = [entry(reference_name(plain), plain, 1) for plain in {plain for _, plain in SAME_TRAINING.values()}]
    entries += [entry(name, ours, matches=reference_name(plain)) for name, (ours, plain) in SAME_TRAINING.items()]
    entries += [
        entry("everything", EVERYTHING),
        entry("doubled", "--doubled", matches="one"),
        entry("reported_one", "--report", 1),
        entry("reported", "--report --doubled", matches="reported_one"),
        entry("misreported", "--report", matches="reported_one", env=Table('{ LOSS_OFFSET = "0.001" }')),
        entry("other_rate", "--lr 0.0101", matches="one"),
        entry("own_tolerance", "--lr 0.010001", matches="one", tolerance=Table("{ lr = 1e-3, weights = 1e-3 }")),
        entry("other_model", "--width 12", matches="one"),
        entry("shorter", "--steps 3", matches="one"),
        entry("no_steps", "--steps 0"),
        entry("meant_no_steps", "--steps 0", expect=Table("{ steps = 0 }")),
        entry("zero_rate", "--lr 0"),
        entry("after_a_failure", "", matches="bad_hook"),
        entry(
            "extended",
            "--wrapped",
            hooks=[f"{extras}:note_step"],
            checks=[f"{extras}:has_four_steps"],
            env=Table(f'{{ NOTES = "{folder}/notes" }}'),
            writes=["."],
        ),
        entry("bad_hook", "", hooks=[f"{extras}:breaks_at_three"]),
        entry("bad_check", "", checks=[f"{extras}:wants_a_tiny_loss"]),
    ]
    head = f'[suite]\nscript = "{PROGRAMS / "train.py"}"\nargs = ["--out {{output_dir}}"]\n'
    return run_suite(folder, head + "".join(entries))


def truth(folder):
    return json.loads((folder / "truth.json").read_text())


@pytest.mark.parametrize("name", SAME_TRAINING)
def test_two_ranks_match_one(run, name):
    assert run[name].status == "passed", run[name].reason
    assert run.check(name, "matches").passed and run.check(name, "loss").passed


@pytest.mark.parametrize("name", SAME_TRAINING)
def test_recorded_values_equal_the_scripts_own(run, name):
    seen = [step.model_dump(include={"loss", "grad_norm", "lr"}) for step in run[name].steps]
    assert seen == [pytest.approx(step, rel=1e-5) for step in truth(run.out / name)["steps"]]
    assert len(seen) == 4


def test_a_probed_run_is_bit_for_bit_the_plain_one(run, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    arguments = [PROGRAMS / "train.py", "--out", tmp_path, *EVERYTHING.split()]
    subprocess.run([*torchrun, *arguments], check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert truth(tmp_path) == truth(run.out / "everything")


def test_a_scaled_loss_is_reported_as_not_checked(run):
    assert run["doubled"].status == "passed"
    loss = run.check("doubled", "loss")
    assert loss.passed is None and "2 times" in loss.detail


def test_a_reported_loss_replaces_the_seen_one_and_is_compared(run):
    assert run["reported"].status == "passed"
    assert [step.metrics["tokens"] for step in run["reported"].steps] == [40, 80, 120, 160]
    assert (run["misreported"].divergence.step, run["misreported"].divergence.quantity) == (1, "loss")


@pytest.mark.parametrize(
    "name, step, quantity", [("other_rate", 1, "lr"), ("other_model", 1, "parameters"), ("shorter", 4, "steps")]
)
def test_another_training_does_not_match(run, name, step, quantity):
    assert (run[name].status, run[name].divergence.step, run[name].divergence.quantity) == ("failed", step, quantity)


def test_a_test_may_set_its_own_tolerance(run):
    assert run["own_tolerance"].status == "passed", run["own_tolerance"].reason
    [rates] = [series for series in run["own_tolerance"].comparisons[0].series if series.quantity == "lr"]
    assert rates.tolerance == 1e-3 and min(rates.errors) > 1e-5


def test_exit_0_without_training_fails_unless_the_test_says_so(run):
    assert run["no_steps"].status == "failed" and "without one optimizer step" in run["no_steps"].reason
    assert run["zero_rate"].status == "inconclusive" and "learning rate is 0" in run["zero_rate"].reason
    assert run["meant_no_steps"].status == "passed"


def test_a_failed_reference_fails_its_dependents(run):
    assert run["after_a_failure"].status == "failed"
    assert "its reference, bad_hook, failed" in run["after_a_failure"].reason


def test_a_test_with_no_reference_says_so(run):
    assert run.check("everything", "matches").passed is None
    assert run.check("everything", "replicas").passed


def test_hooks_see_every_step_in_every_rank_under_unwrapped_names(run):
    assert run["extended"].status == "passed" and run.check("extended", "check:has_four_steps").passed
    names = "embed.weight mlp.0.weight mlp.0.bias mlp.2.weight mlp.2.bias head.weight"
    lines = [f"{step} {rate} 1 {names}" for step, rate in enumerate(["0.0100", "0.0090", "0.0081", "0.0073"], 1)]
    for rank in range(2):
        assert (run.out.parent / f"notes{rank}").read_text().splitlines() == lines


def test_an_exception_in_a_hook_or_check_fails_the_test_and_names_it(run):
    assert (run["bad_hook"].status, run["bad_hook"].culprit_ranks) == ("failed", [1])
    assert "extras.py:breaks_at_three failed at step 3: ValueError: a planted problem" in run["bad_hook"].reason
    assert run["bad_check"].status == "failed"
    assert "extras.py:wants_a_tiny_loss raised AssertionError: the loss is too high" in run["bad_check"].reason
