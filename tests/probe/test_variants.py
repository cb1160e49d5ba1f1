"""Other ways to shard and to step, and faults that leave the steps looking fine. Each fault has a correct twin."""

from pathlib import Path

import pytest

from tests.checks.folders import TestFolder
from tests.helpers import run_suite, said
from torchtitan_lite.core.records import LayersRecord
from torchtitan_lite.evidence.batches import compare_batches
from torchtitan_lite.evidence.load import read_evidence

SCRIPT = Path(__file__).parent / "programs" / "variants.py"

ONE_RANK = ["plain", "clip", "average", "snapshot", "scaler", "batch_norm", "warm_up", "saliency", "listed", "keyed"]
ONE_RANK += ["zero_loss", "scaler nan_at_3", "scaler nan_from_3", "clip nan_at_3", "clip nan_from_3"]
ONE_RANK += ["guard_loss nan_at_3", "guard_loss nan_from_3", "reentrant", "compile recompute bfloat16 accumulate"]
ONE_RANK[:0] = ["catches error_at_3", "catches error_from_3", "kept_trial_batch"]
SAME_AS_ONE_RANK = {
    "ddp engine": "plain",
    "ddp trial_batch": "plain",
    "fsdp2 trial_batch in_place": "plain",
    "fsdp1 clip": "clip",
    "fsdp1 original clip": "clip",
    "ddp wrappers": "plain",
    "reduce_in_place": "plain",
    "reduce_copies": "plain",
    "fsdp2 allocate": "plain",
    "ddp average": "average",
    "ddp listed": "listed",
}
DIFFERENT = {
    "fsdp1 original wrong_bias": "plain",
    "wrappers wrong_bias": "plain",
    "reduce_in_place wrong_bias": "plain",
    "no_group": "plain",
}
RESUMES = ["average", "average lose_shadow", "snapshot", "scaler", "scaler lose_scaler"]
RESUMES += ["listed", "listed lose_shadow", "keyed", "keyed lose_shadow"]


def entry(variants, ngpu, name=None, keys=""):
    return f"[[test]]\nname = '{name or variants}'\nngpu = {ngpu}\noverrides = ['{variants}']\n{keys}\n"


def resume(variants):
    runs = [[f"{variants} first_half"], [f"{variants} second_half"]]
    return f"[[test]]\nname = 'resume {variants}'\nngpu = 1\nruns = {runs}\nmatches = '{variants.split()[0]}'\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    entries = [entry(variants, 1) for variants in ONE_RANK] + [resume(variants) for variants in RESUMES]
    entries += [entry(ours, 2, keys=f"matches = '{one}'") for ours, one in (SAME_AS_ONE_RANK | DIFFERENT).items()]
    entries += [
        entry(variants, 2) for variants in ("ddp join", "fsdp2 forward_first", "batch_norm spoil_statistics nan")
    ]
    entries += [
        entry("batch_norm spoil_statistics", 1, keys="matches = 'batch_norm'"),
        entry("engine no_zero_grad", 1, keys="replay = true"),
        entry("snapshot", 1, "no_average", "matches = 'average'"),
        entry("own_head", 2, keys="replicas = ['first.*', 'second.*']"),
    ]
    head = f"[suite]\nscript = '{SCRIPT}'\nargs = ['{{output_dir}}']\n"
    return run_suite(tmp_path_factory.mktemp("variants"), head + "".join(entries))


def judged_with(run, test, change, *references):
    """The result with a changed manifest. The change stays, so each test makes its own."""
    folder = TestFolder(run.out, run[test].folder)
    folder.edit_json("manifest.json", change)
    return folder.judge(*references)


@pytest.mark.parametrize("name", [name for name in SAME_AS_ONE_RANK if name != "reduce_copies"])
def test_two_ranks_match_one_under_the_models_own_names(run, name):
    assert run[name].status == "passed", run[name].reason
    assert run.check(name, "matches").passed and run.check(name, "exchange").passed and len(run[name].steps) == 6


@pytest.mark.parametrize("name", [name for name in DIFFERENT if "wrong_bias" in name])
def test_one_wrong_gradient_is_named(run, name):
    divergence = run[name].divergence
    assert (divergence.step, divergence.quantity, divergence.parameter) == (1, "gradient", "head.bias")


def test_gradients_that_are_reduced_in_copies_are_marked_as_unseen_and_the_steps_are_compared(run):
    assert run["reduce_copies"].status == "passed" and run.check("reduce_copies", "matches").passed
    recording = run.check("reduce_copies", "recording")
    assert recording.passed is None and "the optimizer reduces them" in recording.detail
    assert "recording" not in [check.name for check in run["reduce_in_place"].checks]


def test_a_moving_average_that_only_the_reference_has_is_not_checked(run):
    buffers = run.check("no_average", "buffers")
    assert buffers.passed is None and "has a moving average, and this test has none" in buffers.detail


def test_tables_in_a_temporary_file_give_the_same_result(run, monkeypatch):
    monkeypatch.setattr("torchtitan_lite.evidence.records._TABLE_BYTES_IN_MEMORY", 1000)
    stored = run["fsdp1 clip"]
    again = TestFolder(run.out, stored.folder).judge(run["clip"].folder)
    assert (again.checks, again.steps) == (stored.checks, stored.steps)


def test_a_first_step_with_a_zero_rate_still_counts(run):
    assert [step.lr for step in run["warm_up"].steps] == [0, *[0.05] * 5]


def first_job(run, name):
    return read_evidence(run.out, run[name].folder).jobs[0]


def test_the_loss_is_seen_when_the_engine_is_called_directly(run):
    assert [step.loss for step in run["ddp engine"].steps] == pytest.approx([step.loss for step in run["plain"].steps])


@pytest.mark.parametrize("name", ["ddp trial_batch", "fsdp2 trial_batch in_place"])
def test_a_discarded_batch_is_no_part_of_the_first_step(run, name):
    ours, plain = first_job(run, name), first_job(run, "plain")
    assert run[name].steps[0].loss == pytest.approx(run["plain"].steps[0].loss)
    assert compare_batches(ours.batches.batch(1), plain.batches.batch(1)) == "same"
    assert ours.batches.forwards[0][1].calls == 1
    [record], [expected] = ours.ranks[0].all(LayersRecord), plain.ranks[0].all(LayersRecord)
    assert [2 * layer.output.sums[0] for layer in record.layers] == [layer.output.sums[0] for layer in expected.layers]


def test_a_batch_whose_gradients_are_kept_is_part_of_the_first_step(run):
    assert first_job(run, "kept_trial_batch").batches.forwards[0][1].calls == 2
    assert run["kept_trial_batch"].steps[0].loss > run["plain"].steps[0].loss


@pytest.mark.parametrize(
    "name, is_wrapped, groups",
    [
        *((name, True, [[0, 1]]) for name in ("ddp wrappers", "fsdp1 clip", "fsdp1 original clip", "fsdp2 allocate")),
        ("reduce_copies", False, [[0, 1]]),
        ("own_head", False, [[0], [1]]),
    ],
)
def test_the_grid_has_the_groups_that_reduce_the_gradients(run, name, is_wrapped, groups):
    grid = first_job(run, name).batches.grid
    assert (grid.data_parallel, bool(grid.wrapper_reductions)) == (groups, is_wrapped)


def test_join_lets_ranks_take_different_numbers_of_steps(run):
    assert (run["ddp join"].status, len(run["ddp join"].steps)) == ("passed", 6), run["ddp join"].reason
    assert "rank 0 from step 4" in run.check("ddp join", "recording").detail


def test_only_the_parameters_that_replicas_names_are_copies(run):
    assert run["own_head"].status == "passed" and "12 parameters" in run.check("own_head", "replicas").detail
    for globs, reason in [(["*"], "head."), (["frist.*"], "matches no parameter")]:
        result = judged_with(run, "own_head", lambda manifest, globs=globs: manifest.update(replicas=globs))
        assert result.status == "failed" and reason in result.reason


def test_ranks_that_exchange_nothing_fail_unless_they_are_meant_to(run):
    assert run["no_group"].status == "failed" and "ranks 0 and 1 exchanged nothing" in run["no_group"].reason
    assert judged_with(run, "no_group", lambda stored: stored.update(replicas=False, references=[])).status == "passed"


@pytest.mark.parametrize(
    "name, step, reason",
    [
        ("zero_loss", 1, "every gradient is zero"),
        ("scaler nan_from_3", 3, "the loss scaler skipped every update"),
        ("clip nan_from_3", 3, "the script skipped every update"),
        ("guard_loss nan_from_3", 3, "the script skipped every update"),
        ("catches error_from_3", 3, "4 in a row"),
        ("catches error_from_3", 3, "evidence: the model raised RuntimeError"),
        ("engine no_zero_grad", 2, "call zero_grad()"),
        ("fsdp2 forward_first", 1, "the optimizer holds stale tensors for second.norm.weight"),
        ("batch_norm spoil_statistics nan", 4, "first.norm.running_var is not finite"),
        ("batch_norm spoil_statistics", 4, "first.norm.running_var differs"),
        *(
            (f"resume {kind} lose_shadow", 4, "the moving average was not restored")
            for kind in ("average", "listed", "keyed")
        ),
    ],
)
def test_a_silent_fault_fails_at_its_step(run, name, step, reason):
    assert run[name].status == "failed" and reason in said(run[name])
    assert run[name].divergence.step == step


@pytest.mark.parametrize(
    "name",
    ["scaler nan_at_3", "clip nan_at_3", "guard_loss nan_at_3", "catches error_at_3", "saliency", "batch_norm"]
    + [f"resume {variants}" for variants in RESUMES if "lose" not in variants],
)
def test_its_correct_twin_passes(run, name):
    assert run[name].status == "passed", run[name].reason
    assert run.check(name, "learning").passed and run.check(name, "buffers").passed


@pytest.mark.parametrize(
    "name, observed",
    [
        ("plain", {}),
        ("scaler nan_at_3", {}),
        ("ddp wrappers", {"data_parallel": "ddp"}),
        ("fsdp1 clip", {"data_parallel": "fsdp1", "shards": 2}),
        ("fsdp2 allocate", {"data_parallel": "fsdp2", "shards": 2}),
        ("reentrant", {"recomputed_modules": 2}),
        (ONE_RANK[-1], {"compiled_graphs": 1, "recomputed_modules": 2, "precision": "bfloat16", "accumulation": 2}),
    ],
)
def test_the_result_says_what_the_script_did(run, name, observed):
    assert run[name].observed.model_dump(exclude_defaults=True) == observed


def test_expect_requires_what_the_script_did(run):
    did = {"compiled": True, "recomputed": True, "precision": "bfloat16", "accumulation": 2}
    for name, expect, passes in [
        (ONE_RANK[-1], did | {"data_parallel": "none", "shards": 1}, True),
        ("saliency", did | {"data_parallel": "ddp", "shards": 2}, False),
    ]:
        result = judged_with(run, name, lambda manifest, expect=expect: manifest["expect"].update(expect))
        assert [check.passed for check in result.checks if check.name in expect] == [passes] * 6
