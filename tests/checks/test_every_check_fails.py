"""Each check passes on the folder of a correct job, and fails or is not checked once that folder is altered.

A verdict is a function of the folder, so only the first run needs ranks.
"""

import shutil

import pytest

from benchmarks.faults import catalogue
from tests.checks.folders import TestFolder
from tests.helpers import DEBUG_MODEL, run_suite
from torchtitan_lite.adapters.llama.checks.feature import is_built_in
from torchtitan_lite.checks import REGISTRY

SUITE = f"""
[suite]
config = '{DEBUG_MODEL}'
ngpu = 2
args = ["--training.steps 2"]
reference = false

[[test]]
name = "fsdp"
overrides = [
    "--training.batch_size 2 --model.norm_type fused_rmsnorm --optimizer.fused --training.enable_cpu_offload",
    "--checkpoint.enable_checkpoint --checkpoint.interval 1 --checkpoint.async_mode async",
]

[[test]]
name = "outputs"
ngpu = 1
overrides = [
    "--metrics.enable_tensorboard --metrics.log_freq 1 --checkpoint.enable_checkpoint --checkpoint.model_weights_only",
    "--profiling.enable_profiling --profiling.enable_memory_snapshot --profiling.profile_freq 2",
]

[[test]]
name = "tp"
overrides = ["--training.tensor_parallel_degree 2"]

[[test]]
name = "cp"
overrides = ["--experimental.context_parallel_degree 2"]

[[test]]
name = "pp"
overrides = ["--experimental.pipeline_parallel_degree 2"]

[[test]]
name = "experts"
model_flavor = "debugmodel_moe"
args = ["--training.steps 1 --experimental.expert_parallel_degree 2 --training.fsdp_reshard_after_forward always"]
runs = [
    ["--checkpoint.enable_checkpoint --validation.enable --validation.freq 1 --validation.steps 1"],
    ["--checkpoint.initial_load_path {{output_dir}}/checkpoint/step-1"],
]

[[test]]
name = "estimate"
ngpu = 1
overrides = ["--memory_estimation.enabled"]
"""


def records(kind, **fields):
    return lambda folder: folder.edit_records(kind, lambda record: record.update(fields))


def files(**fields):
    return lambda folder: folder.edit_json("files.json", lambda stored: stored["jobs"][0].update(fields))


def option(section, **values):
    """The test asked for something that the job did not do."""
    return lambda folder: folder.edit_json(
        "manifest.json", lambda stored: stored["jobs"][0]["settings"]["config"][section].update(values)
    )


def shards(**fields):
    return lambda folder: folder.edit_records(
        "parameters", lambda record: [shard.update(fields) for shard in record["parameters"]]
    )


def swap_initial_weights(folder):
    def swap(stored):
        weights = stored["jobs"][1]["initial_weights"]
        weights["output.weight"] = weights["tok_embeddings.weight"]

    folder.edit_json("files.json", swap)


FAULTS = [
    ("checkpoints", "fsdp", files(checkpoint_steps=[2]), "holds the steps [2], and should hold [1, 2]"),
    ("checkpoints", "fsdp", records("save", steps_done=2), "saved after steps [2], but"),
    ("export", "outputs", files(export_error="EOFError"), "the export cannot be opened"),
    ("export", "outputs", files(export={}), "the export lacks tok_embeddings.weight"),
    ("feature:sharding", "fsdp", shards(pieces=1), "holds 1/1 of"),
    ("feature:data_parallel", "fsdp", records("graph", shapes=[[8, 64, 64]]), "worked on 8 samples of 8, not on 2"),
    ("feature:tensor_parallel", "tp", records("graph", shapes=[[8, 64, 64]]), "no rank held a part of the logits"),
    ("feature:context_parallel", "cp", records("graph", shapes=[[8, 64, 64]]), "64 positions of 64, not on 32"),
    ("feature:context_parallel", "cp", option("experimental", context_parallel_rotate_method="alltoall"), "alltoall"),
    ("feature:pipeline", "pp", records("graph", schedules=["ScheduleGPipe"]), "ran ScheduleGPipe, not 1F1B"),
    ("feature:pipeline", "pp", records("collectives", by_op={}), "sent 0 and received 0"),
    ("feature:accumulation", "fsdp", records("effects", counts={"passes": 1}), "made 1 passes in a step, not 2"),
    ("feature:compile", "fsdp", option("training", compile=True), "compiled no graph"),
    ("feature:activation_checkpointing", "tp", records("effects", counts={"passes": 1}), "recomputed 0 of 4"),
    ("feature:dtype", "fsdp", records("graph", dtypes=["bfloat16"]), "computed in bfloat16, not in float32"),
    ("feature:float8", "fsdp", option("float8", enable_float8_linear=True), "ran no float8 linear layer"),
    ("feature:norm", "fsdp", records("model", modules=[]), "holds no such layer"),
    ("feature:optimizer", "fsdp", records("optimizer", fused=False), "stepped AdamW, not fused AdamW"),
    ("feature:clipping", "fsdp", records("step", clipped_norms=None), "clipping should leave"),
    ("feature:cpu_offload", "fsdp", shards(device="cuda"), "on cuda"),
    ("feature:async_checkpoint", "fsdp", records("save", in_background=False), "did not save in the background"),
    ("feature:tensorboard", "outputs", files(tensorboard_files=0), "0 event files"),
    ("feature:profiling", "outputs", files(traces=[]), "left no trace of step 2"),
    ("feature:memory_snapshot", "outputs", files(memory_snapshots=[]), "left no memory snapshot of step 2"),
    ("feature:tensor_parallel", "tp", option("training", enable_sequence_parallel=False), "held only 32 positions"),
    ("feature:optimizer", "tp", option("optimizer", foreach=True), "optimizer.foreach is True"),
    ("feature:reshard_after_forward", "fsdp", option("training", fsdp_reshard_after_forward="never"), "again 14 times"),
    ("feature:reshard_after_forward", "experts", records("effects", counts={}), "0 times in backward"),
    ("feature:experts", "experts", records("metrics", values={"loss": 1}), "loads add up to nan"),
    ("feature:expert_parallel", "experts", shards(ranges=[[[0, 8]]]), "holds 8 experts"),
    ("feature:expert_parallel", "experts", records("collectives", by_op={}), "made 0 all-to-alls"),
    ("feature:validation", "experts", records("metrics", values={"loss": 1}), "after steps [], not after [1]"),
    ("feature:initial_load", "experts", swap_initial_weights, "the starting value of output.weight"),
    ("feature:memory_estimate", "estimate", records("metrics", values={"estimated_peak_mib": 0.1}), "estimates 0.1"),
]

WITHOUT_EVIDENCE = [
    ("feature:data_parallel", "fsdp", "graph"),
    ("feature:tensor_parallel", "tp", "graph"),
    ("feature:context_parallel", "cp", "graph"),
    ("feature:pipeline", "pp", "graph"),
    ("feature:pipeline", "pp", "collectives"),
    ("feature:accumulation", "fsdp", "effects"),
    ("feature:activation_checkpointing", "fsdp", "effects"),
    ("feature:dtype", "fsdp", "graph"),
    ("feature:norm", "fsdp", "model"),
    ("feature:optimizer", "fsdp", "optimizer"),
]


@pytest.fixture(scope="module")
def correct(tmp_path_factory):
    run = run_suite(tmp_path_factory.mktemp("correct"), SUITE)
    assert [test.reason for test in run.result.tests if test.status != "passed"] == []
    return run.out


@pytest.fixture
def copy_of(correct, tmp_path):
    def copy_of(name):
        shutil.copytree(correct / name, tmp_path / name, ignore=shutil.ignore_patterns("profile_trace"))
        return TestFolder(tmp_path, name)

    return copy_of


@pytest.mark.parametrize("check, test, plant, message", FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_check_fails_on_its_fault(copy_of, check, test, plant, message):
    folder = copy_of(test)
    assert folder.judge().status == "passed"
    plant(folder)
    result = folder.judge()
    [stored] = [stored for stored in result.checks if stored.name == check]
    assert stored.passed is False and message in stored.detail
    assert result.status == "failed"


def test_every_check_of_the_trainer_has_a_fault():
    needs_a_reference = {"validation_loss"} & {fault.check for fault in catalogue.FAULTS}
    assert {check.name for check in REGISTRY if check.applies is is_built_in} == {
        fault[0] for fault in FAULTS
    } | needs_a_reference


@pytest.mark.parametrize("check, test, kind", WITHOUT_EVIDENCE)
def test_a_check_without_one_ranks_records_is_not_checked(copy_of, check, test, kind):
    folder = copy_of(test)
    folder.drop_records(kind, rank=1)
    [stored] = [stored for stored in folder.judge().checks if stored.name == check]
    assert stored.passed is None and f"rank 1 wrote no {kind} record" in stored.detail


@pytest.mark.parametrize("lost", [["graph", "forward", "epoch"], []])
def test_no_check_passes_on_records_that_the_probe_lost(copy_of, lost):
    folder = copy_of("fsdp")
    gap = {"subject": "effects", "step": 2, "reason": "error", "error_traceback": "...", "kinds": lost}
    folder.edit_json("manifest.json", lambda stored: stored.update(fail_on=["repeated_data"]))
    folder.edit_records("device", lambda record: record.update(kind="not_recorded", **gap), rank=1)
    result = folder.judge()
    unchecked = {check.name for check in result.unchecked}
    assert result.status == "inconclusive" and {"recording", "feature:dtype", "lint:repeated_data"} <= unchecked
    assert ("feature:optimizer" in unchecked) == (not lost)


@pytest.mark.parametrize(
    "budget, passes",
    [({"max_peak_memory_mb": 1e6}, True), ({"max_peak_memory_mb": 0.01}, False), ({"max_recompiles": 5}, False)],
)
def test_a_budget_is_judged_from_the_folder(copy_of, budget, passes):
    folder = copy_of("fsdp")
    folder.edit_json("manifest.json", lambda stored: stored["expect"].update(budget))
    [stored] = [stored for stored in folder.judge().checks if stored.name in budget]
    assert stored.passed is passes
