"""The options that the built-in suite does not cover, on real ranks."""

import json
import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import DEBUG_MODEL, run_suite

SUITE = f"""
[suite]
config = '{DEBUG_MODEL}'
ngpu = 1
args = ["--training.steps 4"]

[[test]]
name = "plain"

[[test]]
name = "idle_option"
overrides = ["--checkpoint.async_mode async"]

[[test]]
name = "profiled_in_backward"
profile = true
overrides = ["--optimizer.early_step_in_backward --training.max_norm 0"]

[[test]]
name = "outputs"
ngpu = 2
overrides = [
    "--job.description 'my own text' --metrics.log_freq 2 --metrics.enable_color_printing",
    "--metrics.enable_tensorboard --metrics.save_tb_folder board --metrics.rank_0_only false",
    "--profiling.enable_profiling --profiling.profile_freq 3 --profiling.save_traces_folder traces",
    "--profiling.enable_memory_snapshot --profiling.save_memory_snapshot_folder memory",
]

[[test]]
name = "txt"
overrides = ["--training.dataset_path 'my tëxt.txt' --training.seq_len 16 --optimizer.lr 0.01"]

[[test]]
name = "jsonl"
reference = false
overrides = ["--training.dataset jsonl --training.dataset_path lines --training.seq_len 16 --optimizer.lr 0.01"]

[[test]]
name = "seed"
reference = false
overrides = ["--training.seed 1 --training.warmup_steps 1 --model.norm_type layernorm"]

[[test]]
name = "no_loss_parallel"
ngpu = 2
overrides = ["--training.tensor_parallel_degree 2 --training.enable_loss_parallel false"]

[[test]]
name = "split_points"
ngpu = 2
overrides = ["--experimental.pipeline_parallel_degree 2 --experimental.pipeline_parallel_split_points layers.1"]

[[test]]
name = "reduce_in_bfloat16"
ngpu = 2
overrides = ["--training.mixed_precision_reduce bfloat16"]

[[test]]
name = "load_step"
runs = [
    ["--checkpoint.enable_checkpoint --checkpoint.folder saved --checkpoint.interval 2"],
    ["--checkpoint.enable_checkpoint --checkpoint.folder saved --checkpoint.load_step 2"],
]

[[test]]
name = "seed_checkpoint"
matches = "plain"
runs = [["--checkpoint.enable_checkpoint --checkpoint.create_seed_checkpoint"], ["--checkpoint.enable_checkpoint"]]

[[test]]
name = "timed_interval"
hooks = ["hooks.py:pause"]
overrides = ["--checkpoint.enable_checkpoint --checkpoint.interval_type seconds --checkpoint.interval 1"]

[[test]]
name = "idle_experts_on_one_rank"
reference = false
model_flavor = "debugmodel_moe"
hooks = ["starve.py:only_three_experts"]
overrides = ["--training.steps 2 --optimizer.implementation foreach"]

[[test]]
name = "idle_experts"
ngpu = 2
matches = "idle_experts_on_one_rank"
model_flavor = "debugmodel_moe"
hooks = ["starve.py:only_three_experts"]
overrides = ["--training.steps 2 --experimental.expert_parallel_degree 2"]

[[test]]
name = "short_timeout"
ngpu = 2
hooks = ["hooks.py:leave_rank_0_waiting"]
overrides = ["--comm.train_timeout_seconds 1"]
"""
HOOKS = """
import time

def pause(info):
    time.sleep(1.1 * (info.step == 2))

def leave_rank_0_waiting(info):
    time.sleep(30 * (info.step == 2 and info.rank == 1))
"""
STARVE = """
from torchtitan_lite.trainer.model import experts

def only_three_experts(info, choose=experts.choose_experts):
    experts.choose_experts = lambda logits, top_k: choose(logits[..., :3], top_k)
"""
TEXT = "Ein Bär läuft über den Fluss. " * 8


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    (folder / "hooks.py").write_text(HOOKS)
    (folder / "starve.py").write_text(STARVE)
    (folder / "my tëxt.txt").write_text(f"{TEXT}\0" * 2, encoding="utf-16")
    (folder / "lines").write_text(f"{json.dumps({'text': TEXT})}\n\n{json.dumps(TEXT)}\n")
    return run_suite(folder, SUITE, "--keep", "all")


def log(run, name, job=0):
    return (run.out / run[name].jobs[job].logs[0]).read_text()


@pytest.mark.parametrize("name", [name for name in re.findall(r'name = "(\w+)"', SUITE) if name != "short_timeout"])
def test_it_passes(run, name):
    assert run[name].status == "passed", run[name].reason


def test_nothing_extra_is_written_unless_a_test_asks(run):
    assert {path.name for path in (run.out / "plain").iterdir() if path.is_dir()} == {"logs", "records"}


@pytest.mark.parametrize("rank", [0, 1])
def test_tensorboards_own_reader_loads_the_metrics_at_log_freq(run, rank):
    events = EventAccumulator(str(run.out / "outputs" / "board" / f"rank{rank}")).Reload()
    assert set(events.Tags()["scalars"]) == {"loss", "grad_norm", "lr", "tokens_per_second", "memory_mib"}
    for tag in ("loss", "grad_norm", "lr"):
        expected = {step.step: getattr(step, tag) for step in run["outputs"].steps if step.step % 2 == 0}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected, rel=1e-5)
    assert all(event.value > 1 for tag in ("tokens_per_second", "memory_mib") for event in events.Scalars(tag))


def test_the_log_traces_and_snapshots_follow_their_options(run):
    text, folder = log(run, "outputs"), run.out / "outputs"
    assert "my own text" in text and re.findall(r"\x1b\[31mstep (\d)", text) == ["2", "4"]
    assert sorted(path.name for path in (folder / "traces").iterdir()) == [f"rank{r}_step3.json.gz" for r in (0, 1)]
    snapshot = json.loads((folder / "memory" / "rank1_step3.json").read_text())
    assert snapshot["optimizer_mib"] == pytest.approx(2 * snapshot["parameters_mib"], rel=0.01)


def test_the_users_text_is_learnt_in_either_format(run):
    assert run["txt"].steps == run["jsonl"].steps
    assert run["txt"].steps[-1].loss < 0.7 * run["txt"].steps[0].loss


def test_an_option_without_its_feature_gets_a_warning(run):
    assert run["idle_option"].warnings == ["checkpoint.async_mode has no effect without checkpoint.enable_checkpoint"]
    assert run["plain"].warnings == []


def test_an_optimizer_that_steps_in_backward_can_be_profiled(run):
    assert "aten::mm" in [op.name for op in run["profiled_in_backward"].profile.ops]


def test_the_seed_and_the_warm_up_change_what_is_trained(run):
    assert run["seed"].steps[0].loss != run["plain"].steps[0].loss
    assert [step.lr for step in run["seed"].steps] == pytest.approx([2e-3, 1.5e-3, 1e-3, 5e-4])


def test_load_step_goes_back_and_trains_the_same_again(run):
    losses = [step.loss for step in run["load_step"].steps]
    assert len(losses) == 6 and losses[4:] == losses[2:4]
    assert "saved/step-2" in log(run, "load_step", 1)


def test_a_rank_whose_experts_get_no_token_trains_as_one_rank_does(run):
    loads = [run["idle_experts"].steps[-1].metrics[f"expert_{expert}_load"] for expert in range(8)]
    assert min(loads[:3]) > 0 and loads[3:] == [0] * 5
    assert run.check("idle_experts", "matches").passed


def test_a_seed_checkpoint_is_started_from(run):
    assert "Starting from the weights in" in log(run, "seed_checkpoint", 1)


def test_an_interval_in_seconds_saves_when_the_time_is_up(run):
    assert (run.out / "timed_interval" / "checkpoint" / "step-2").is_dir()


def test_the_timeout_of_a_collective_ends_the_job(run):
    assert run["short_timeout"].status == "failed"
    assert re.search(r"[Tt]imed out.* 1000 ?ms", log(run, "short_timeout"))
