"""Job configs and overrides."""

import re
from contextlib import suppress
from dataclasses import make_dataclass, replace
from operator import attrgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from tests.helpers import DEBUG_MODEL, ROOT
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.trainer.config import OPTIONS, list_options, load_job_config
from torchtitan_lite.trainer.options import REFUSED
from torchtitan_lite.trainer.validate import DoesNotFit, check_job

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)
PP = "--experimental.pipeline_parallel_degree 2"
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
        *((f"--{name} 1", f"{name} is not supported") for name in REFUSED),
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
overrides = st.tuples(st.sampled_from([f"--{name}" for name in OPTIONS]) | args, st.lists(args, max_size=2))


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
