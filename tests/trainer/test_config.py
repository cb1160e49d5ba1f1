"""Job configs and overrides."""

import re
from contextlib import suppress
from dataclasses import make_dataclass, replace
from operator import attrgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from tests.helpers import DEBUG_MODEL, ROOT, titan_test
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.trainer.config import OPTIONS, list_options, load_job_config
from torchtitan_lite.trainer.torchtitan_options import CHOICES, NEGATED, RENAMED, UNSUPPORTED
from torchtitan_lite.trainer.validate import DoesNotFit, check_job

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)
PP = "--experimental.pipeline_parallel_degree 2"
MOE = "--model.flavor debugmodel_moe"
EARLY = "--optimizer.early_step_in_backward --training.max_norm 0"


def load(overrides="", file=DEBUG_MODEL):
    return load_job_config(["--job.config_file", str(file), *overrides.split()])


@pytest.mark.parametrize(
    ("overrides", "name", "value"),
    [
        ("", "training.steps", 10),
        ("--training.steps 3 --training.steps=4", "training.steps", 4),
        ("--training.seq-len 32", "training.seq_len", 32),
        ("--training.compile", "training.compile", True),
        ("--training.deterministic False", "training.deterministic", False),
        ("--compile.enable", "training.compile", True),
        ("--training.warmup_steps 1 --lr_scheduler.warmup-steps 2", "training.warmup_steps", 2),
        ("--parallelism.disable_loss_parallel", "training.enable_loss_parallel", False),
        ("--optimizer.fused --optimizer.implementation foreach", "optimizer.fused", False),
        ("--model.converters quantize.linear.float8", "float8.enable_float8_linear", True),
        ("--optimizer.name adam", "optimizer.name", "Adam"),
        (
            "--experimental.pipeline_parallel_split_points layers.1,layers.3 layers.5",
            "experimental.pipeline_parallel_split_points",
            ("layers.1", "layers.3", "layers.5"),
        ),
    ],
)
def test_an_override_wins_over_the_file(overrides, name, value):
    assert attrgetter(name)(load(overrides)) == value


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("--training.stepz 3", "did you mean 'training.steps'"),
        ("--model.seq_len 3", "did you mean 'training.seq_len'"),
        ("--training.steps", "needs a value"),
        ("--training.steps 1 2", "takes one value"),
        ("--training.steps 0", "at least 1"),
        ("--optimizer.lr nan", "must be a number"),
        ("--optimizer.name SGD", "one of Adam, AdamW"),
        ("--parallelism.tensor_parallel_degree 0", "parallelism.tensor_parallel_degree must be at least 1"),
        ("--training.enable_los_parallel false", "did you mean 'training.enable_loss_parallel'"),
        ("--metrics.enable_wandb", "remove it, or set it to false"),
        *((f"--{name} 7", f"{name} is not supported") for name in UNSUPPORTED),
    ],
)
def test_a_bad_override_is_named(overrides, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load(overrides)


@pytest.mark.parametrize(
    ("ranks", "overrides", "message"),
    [
        (3, PP, "do not fit 3 ranks"),
        (3, "", "global_batch_size 8 is not a multiple of 3"),
        (8, "--training.tensor_parallel_degree 8", "4 key-value heads"),
        (2, "--experimental.expert_parallel_degree 2", "needs a model with experts"),
        (4, f"{MOE} {PP} --experimental.expert_parallel_degree 4", "does not divide the 2 data-parallel shards"),
        (1, f"{MOE} --checkpoint.enable --checkpoint.last_save_in_hf", "a Llama has no experts"),
        (2, f"{PP} --parallelism.pipeline_parallel_layers_per_stage 2", "make 4 stages"),
        (2, f"{PP} --parallelism.pipeline_parallel_microbatch_size 3", "do not make a rank's batch of 8"),
        (2, "--optimizer.early_step_in_backward", "clipping needs every gradient first"),
        (2, f"{EARLY} {PP} --training.enable_cpu_offload", "early_step_in_backward cannot be combined with exp"),
        (2, f"{EARLY} --training.batch_size 2", "gradient accumulation"),
        (2, f"{PP} --experimental.pipeline_parallel_microbatches 3", "does not divide a rank's batch of 8"),
        (
            2,
            f"{PP} --experimental.pipeline_parallel_schedule DualPipeV --activation_checkpoint.selective_ac_option op",
            "DualPipeV schedule cannot be combined",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(ranks, overrides, message):
    with pytest.raises(DoesNotFit, match=re.escape(message)):
        check_job(load(overrides), ranks)


def test_the_shard_degree_and_the_batch_follow_from_the_ranks():
    degrees = check_job(load(f"{PP} --training.tensor_parallel_degree 2 --training.batch_size 2"), 8)
    assert (degrees.dp_shard, degrees.accumulation_steps, degrees.microbatches) == (2, 2, 2)
    assert degrees.stage_layers == ((0, 1, 2, 3), (4, 5, 6, 7))


def test_stages_and_microbatches_can_be_given_by_their_size():
    sizes = "--parallelism.pipeline_parallel_layers_per_stage 5 --parallelism.pipeline_parallel_microbatch_size 2"
    degrees = check_job(load(f"{PP} {sizes}"), 2)
    assert (degrees.microbatches, degrees.stage_layers) == (4, ((0, 1, 2, 3, 4), (5, 6, 7)))


def test_options_that_are_switched_off_are_accepted_in_any_table(tmp_path):
    (file := tmp_path / "job.toml").write_text(
        "[metrics]\nenable_wandb = false\n[optimizer]\neps = 1e-8\n[compile]\ncomponents = ['model', 'loss']\n"
        "[quantize.linear.float8]\nenable_fsdp_float8_all_gather = false\n[training.dataloader]\nnum_workers = 0\n"
    )
    config = load("--experimental.enable_async_tensor_parallel false", file)
    assert replace(config, job=None) == replace(load_job_config([]), job=None)


TORCHTITAN_LIST = """
from torchtitan_lite import OverrideDefinitions

def build_test_list():
    return [
        OverrideDefinitions([["--compile.enable"]], "first"),
        OverrideDefinitions([["--optimizer.implementation fused"]], "No name of its own", skip_rocm_test=True),
        OverrideDefinitions([["--no.such_option"]], "off", "off", disabled=True),
        OverrideDefinitions([["--optimizer.early_step_in_backward"], ["--a.b --optimizer.lr x"]], "", "bad"),
    ]
"""


def test_one_attempt_lists_every_problem_of_a_torchtitan_list_once(tmp_path):
    (tmp_path / "tests.py").write_text(TORCHTITAN_LIST)
    (config := tmp_path / "debug_model.toml").write_text("[model]\ntokenizer_path = 'x'\n[job]\nprint_args = true\n")
    command = "list", "--suite", tmp_path / "tests.py", "--config_dir", tmp_path
    lines = titan_test(*command).stderr.splitlines()
    causes = ["tokenizer_path", "print_args", "job 1: optimizer.early_step", "job 2: unknown option", "optimizer.lr"]
    assert len(lines) == len(causes) and all(cause in line for cause, line in zip(causes, lines, strict=True))
    config.write_text("")
    listed = titan_test(*command, "--exclude", "bad").stdout
    assert "no_name_of_its_own" in listed and "disabled" in listed


def test_a_config_and_its_degrees_survive_json():
    config = load(f"{PP} --experimental.pipeline_parallel_split_points layers.3 --training.dataset_path {__file__}.txt")
    for value in (config, check_job(load(PP), 4)):
        adapter = TypeAdapter(type(value))
        assert adapter.validate_json(adapter.dump_json(value)) == value


def test_an_option_must_say_what_the_reference_does_with_it():
    section = make_dataclass("Section", [("forgotten", int, 1)], frozen=True)
    with pytest.raises(TypeError, match=r"new\.forgotten must be declared with option"):
        dict(list_options(make_dataclass("Config", [("new", section, section())])))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_as_windows_saves_it_gives_the_same_config(tmp_path, encoding):
    file = tmp_path / "a cönfig.toml"
    file.write_bytes(DEBUG_MODEL.read_text().replace("\n", " \r\n").replace("AdamW", "ADAMW").encode(encoding))
    clean = load()
    assert load_job_config(["--job.config_file", str(file)]) == replace(clean, job=replace(clean.job, config_file=file))


def test_a_bad_file_is_named_with_its_line(tmp_path):
    (file := tmp_path / "job.toml").write_text("[training]\nsteps = = 3\n")
    with pytest.raises(UsageError, match=r"job\.toml:2: "):
        load(file=file)


def test_the_manual_has_every_option():
    manual = (ROOT / "docs" / "trainer.md").read_text()
    sections = dict(re.findall(r"^### \[(\w+)\]\n(.*?)(?=^##|\Z)", manual, re.MULTILINE | re.DOTALL))
    assert [name for name in OPTIONS if f"`{name.partition('.')[2]}`" not in sections[name.partition(".")[0]]] == []


LIKELY = ["0", "1", "2", "-1", "4", "1e999", "9" * 30, "true", "", "op", "full", "DualPipeV", "layers.2", "~", "\0"]
args = st.sampled_from(LIKELY) | st.text(max_size=6)
overrides = st.tuples(
    st.sampled_from([f"--{name}" for name in [*OPTIONS, *RENAMED, *NEGATED, *CHOICES, *UNSUPPORTED]]) | args,
    st.lists(args, max_size=2),
)


@seeded
@given(st.lists(overrides, max_size=3), st.integers(1, 8))
def test_any_overrides_give_a_job_or_a_clear_error(groups, ranks):
    with suppress(UsageError):
        config = load_job_config([f"--job.config_file={DEBUG_MODEL}", *(w for a, b in groups for w in (a, *b))])
        degrees = check_job(config, ranks)
        assert degrees.world_size == ranks or config.memory_estimation.enabled
        assert degrees.batch_size * degrees.dp * degrees.accumulation_steps == degrees.global_batch_size


def test_a_ranks_coordinates_put_tensor_parallel_innermost():
    degrees = check_job(load(f"{PP} --training.tensor_parallel_degree 2"), 16)
    assert degrees.coordinates(13) == {"pp": 1, "dp_replicate": 0, "dp_shard": 2, "cp": 0, "tp": 1}


def test_values_may_follow_an_attached_one_or_start_with_a_dash():
    args = ["--experimental.pipeline_parallel_split_points=layers.2", "layers.4", "--job.description", "-x"]
    config = load_job_config(args)
    assert config.experimental.pipeline_parallel_split_points == ("layers.2", "layers.4")
    assert config.job.description == "-x"
