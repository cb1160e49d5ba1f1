"""Checks that a job config fits its number of ranks, before any rank starts. Does not import torch."""

import os
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from math import prod
from pathlib import Path

from torchtitan_lite.core.errors import DoesNotFit, UsageError
from torchtitan_lite.trainer.corpus import training_tokens, validation_tokens
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.huggingface import CONFIG_FILE, check_config, is_hf_folder
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.schedule_csv import CsvSchedule, read_schedule

SINGLE_STAGE_SCHEDULES = ("1F1B", "GPipe")
V_SCHEDULES = ("ZBVZeroBubble", "DualPipeV")
SPLIT_BACKWARD_SCHEDULES = ("InterleavedZeroBubble", *V_SCHEDULES)
CSV_SCHEDULE = "PipelineScheduleMulti"
MAX_SIMULATED_RANKS = 2**17
AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
"""The ranks form a grid with these axes, outermost first, so tensor-parallel ranks are neighbours."""


@dataclass(frozen=True)
class Degrees:
    dp_replicate: int
    dp_shard: int
    tp: int
    pp: int
    cp: int
    batch_size: int
    """Samples that one data-parallel rank takes in one pass."""
    global_batch_size: int
    accumulation_steps: int
    microbatches: int = 1
    stage_ranks: tuple[int, ...] = (0,)
    """The pipeline rank of each stage."""
    stage_layers: tuple[tuple[int, ...], ...] = ()
    ep: int = 1
    """Expert parallel adds no axis to the grid: its ranks come out of dp_shard and cp."""

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // self.microbatches

    @property
    def stages(self) -> int:
        return len(self.stage_ranks)

    @property
    def dp(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    def by_name(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    def coordinates(self, rank: int) -> dict[str, int]:
        """The rank's index along each axis of the grid."""
        indices = {}
        for axis in reversed(AXES):
            rank, indices[axis] = divmod(rank, getattr(self, axis))
        return indices


def check_job(config: JobConfig, world_size: int) -> Degrees:
    """The job's degrees on `world_size` ranks, or on the simulated ranks of a memory estimate."""
    training, experimental = config.training, config.experimental
    _check_values(config)
    csv = _csv_schedule(config)
    split_layers = _split_layers(config)
    if config.memory_estimation.enabled:
        world_size = config.memory_estimation.world_size or world_size
    else:
        training_tokens(training)
        if config.validation.enable:
            validation_tokens(config)

    # A path inside the dump folder may be written by an earlier job of the same test.
    if (initial := config.checkpoint.initial_load_path) and not initial.is_relative_to(config.job.dump_folder):
        check_initial_weights(config, initial)

    dp_shard = _shard_degree(config, world_size)
    dp = dp_shard * training.data_parallel_replicate_degree
    batch_size, global_batch_size = _batch_sizes(config, dp)
    _check_divisibility(config)
    _check_experts(config, dp_shard)
    stage_ranks = _stage_ranks(config, csv, split_layers)
    degrees = Degrees(
        dp_replicate=training.data_parallel_replicate_degree,
        dp_shard=dp_shard,
        tp=training.tensor_parallel_degree,
        pp=experimental.pipeline_parallel_degree,
        cp=experimental.context_parallel_degree,
        batch_size=batch_size,
        global_batch_size=global_batch_size,
        accumulation_steps=global_batch_size // (batch_size * dp),
        microbatches=_microbatches(config, csv, len(stage_ranks), batch_size),
        stage_ranks=stage_ranks,
        stage_layers=_stage_layers(model_shape(config.model).n_layers, len(stage_ranks), split_layers),
        ep=experimental.expert_parallel_degree,
    )
    _check_combinations(config, degrees)
    return degrees


def check_initial_weights(config: JobConfig, folder: Path) -> None:
    """Raises unless `folder` is a checkpoint of ours, or a Hugging Face folder for this model."""
    if is_hf_folder(folder):
        if model_shape(config.model).n_experts or config.model.norm_type == "layernorm":
            raise UsageError(f"{folder}: a Hugging Face Llama has neither experts nor model.norm_type layernorm")
        check_config(folder, model_shape(config.model))
        if not any(folder.glob("*.safetensors")):
            raise UsageError(f"{folder}: holds no .safetensors file")
    elif not os.path.isfile(folder / ".metadata"):
        raise UsageError(
            f"checkpoint.initial_load_path {folder}: expected a checkpoint's step-N folder, "
            f"or a Hugging Face folder with {CONFIG_FILE}"
        )


def missing_requirement(config: JobConfig) -> str | None:
    """Why the job cannot run with the installed packages."""
    if config.float8.enable_float8_linear and not _package_folder("torchao"):
        return "float8 needs torchao: pip install 'torchtitan-lite[float8]'"
    schedule = config.experimental.pipeline_parallel_schedule
    if config.experimental.pipeline_parallel_degree > 1 and not _torch_has_schedule(schedule):
        return f"the installed torch has no {schedule} pipeline schedule"
    return None


def splits_backward(config: JobConfig) -> bool:
    """Whether the pipeline computes the gradients of inputs and of weights in separate passes."""
    if csv := _csv_schedule(config):
        return csv.splits_backward
    experimental = config.experimental
    return (
        experimental.pipeline_parallel_degree > 1
        and experimental.pipeline_parallel_schedule in SPLIT_BACKWARD_SCHEDULES
    )


@cache
def _package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


@cache
def _torch_has_schedule(name: str) -> bool:
    source = (_package_folder("torch") or Path()) / "distributed" / "pipelining" / "schedules.py"
    return not source.is_file() or f'"{name}"' in source.read_text(encoding="utf-8")


def _check_values(config: JobConfig) -> None:
    training, checkpoint = config.training, config.checkpoint
    if training.data_parallel_shard_degree < 1 and training.data_parallel_shard_degree != -1:
        raise UsageError("training.data_parallel_shard_degree must be at least 1, or -1 for the ranks left over")
    if config.model.dropout >= 1:
        raise UsageError(f"model.dropout must be below 1, not {config.model.dropout}")
    if not re.fullmatch(r"op|[1-9][0-9]{0,5}", option := config.activation_checkpoint.selective_ac_option):
        raise UsageError(f"activation_checkpoint.selective_ac_option must be op or a count of layers, not {option!r}")
    if training.stop_after_step > training.steps:
        raise UsageError(f"training.stop_after_step {training.stop_after_step} is past training.steps {training.steps}")
    if (config.memory_estimation.world_size or 1) > MAX_SIMULATED_RANKS:
        raise UsageError(f"memory_estimation.world_size is above the limit of {MAX_SIMULATED_RANKS}")
    if checkpoint.create_seed_checkpoint and checkpoint.initial_load_path:
        raise UsageError("checkpoint.create_seed_checkpoint draws new weights; remove checkpoint.initial_load_path")
    if config.optimizer.fused and config.optimizer.foreach:
        raise UsageError("optimizer.fused and optimizer.foreach are two implementations; choose one")
    if checkpoint.enable_checkpoint:
        if checkpoint.export_dtype != "float32" and not checkpoint.exports:
            raise UsageError(
                "checkpoint.export_dtype needs checkpoint.model_weights_only: full checkpoints are float32"
            )
    elif checkpoint.create_seed_checkpoint or checkpoint.load_step >= 0:
        name = "create_seed_checkpoint" if checkpoint.create_seed_checkpoint else "load_step"
        raise UsageError(f"checkpoint.{name} needs checkpoint.enable_checkpoint")


def _csv_schedule(config: JobConfig) -> CsvSchedule | None:
    experimental = config.experimental
    path, schedule = experimental.pipeline_parallel_schedule_csv, experimental.pipeline_parallel_schedule
    if experimental.pipeline_parallel_degree == 1:
        return None
    if (path is not None) != (schedule == CSV_SCHEDULE):
        raise UsageError(
            f"experimental.pipeline_parallel_schedule_csv and experimental.pipeline_parallel_schedule {CSV_SCHEDULE} "
            "must be given together"
        )
    return read_schedule(path) if path else None


def _split_layers(config: JobConfig) -> list[int]:
    """The first layer of every stage but the first."""
    points, n_layers = config.experimental.pipeline_parallel_split_points, model_shape(config.model).n_layers
    valid = {f"layers.{layer}": layer for layer in range(1, n_layers)}
    layers = [valid[point] for point in points if point in valid]
    if len(layers) != len(points) or layers != sorted(set(layers)):
        raise UsageError(
            f"experimental.pipeline_parallel_split_points must be in ascending order, between layers.1 and "
            f"layers.{n_layers - 1}, not {','.join(points)!r:.200}"
        )
    if per_stage := config.experimental.pipeline_parallel_layers_per_stage:
        if points or per_stage >= n_layers:
            raise UsageError(
                f"experimental.pipeline_parallel_layers_per_stage must be below the model's {n_layers} layers, "
                "and cannot be combined with experimental.pipeline_parallel_split_points"
            )
        layers = list(range(per_stage, n_layers, per_stage))
    return layers if config.experimental.pipeline_parallel_degree > 1 else []


def _shard_degree(config: JobConfig, world_size: int) -> int:
    training, experimental = config.training, config.experimental
    named = {
        "training.data_parallel_shard_degree": training.data_parallel_shard_degree,
        "training.data_parallel_replicate_degree": training.data_parallel_replicate_degree,
        "training.tensor_parallel_degree": training.tensor_parallel_degree,
        "experimental.pipeline_parallel_degree": experimental.pipeline_parallel_degree,
        "experimental.context_parallel_degree": experimental.context_parallel_degree,
    }
    product = abs(prod(named.values()))
    shard = training.data_parallel_shard_degree
    if world_size % product if shard == -1 else world_size != product:
        factors = " x ".join(f"{name} {degree}" for name, degree in named.items() if degree > 1)
        needed = f"a multiple of {product}" if shard == -1 else str(product)
        factors = factors or "training.data_parallel_shard_degree 1"
        raise DoesNotFit(f"the degrees do not fit {world_size} ranks: {factors} needs {needed}")
    return world_size // product if shard == -1 else shard


def _batch_sizes(config: JobConfig, dp: int) -> tuple[int, int]:
    local, total = config.training.batch_size, config.training.global_batch_size
    if total is None:
        local = local or 8
        return local, local * dp
    if total % ((local or 1) * dp):
        per_rank = f"training.batch_size {local} x " if local else ""
        raise DoesNotFit(f"training.global_batch_size {total} is not a multiple of {per_rank}{dp} data-parallel ranks")
    return local or total // dp, total


def _check_divisibility(config: JobConfig) -> None:
    shape, seq_len = model_shape(config.model), config.training.seq_len
    tp, cp = config.training.tensor_parallel_degree, config.experimental.context_parallel_degree
    for what, size in [("key-value heads", shape.n_kv_heads), ("vocabulary entries", shape.vocab_size)]:
        if size % tp:
            raise DoesNotFit(f"training.tensor_parallel_degree {tp} does not divide the model's {size} {what}")
    if not config.training.enable_sequence_parallel:
        if seq_len % cp:
            raise DoesNotFit(f"experimental.context_parallel_degree {cp} does not divide training.seq_len {seq_len}")
    elif seq_len % (tp * cp):
        raise DoesNotFit(
            f"training.seq_len {seq_len} is not a multiple of training.tensor_parallel_degree {tp} x "
            f"experimental.context_parallel_degree {cp}"
        )


def _check_experts(config: JobConfig, dp_shard: int) -> None:
    experts, ep = model_shape(config.model).n_experts, config.experimental.expert_parallel_degree
    name, shards = f"experimental.expert_parallel_degree {ep}", dp_shard * config.experimental.context_parallel_degree
    if ep > 1 and not experts:
        raise DoesNotFit(f"{name} needs a model with experts, such as model.flavor debugmodel_moe")
    if experts % ep:
        raise DoesNotFit(f"{name} does not divide the model's {experts} experts")
    if shards % ep:
        raise DoesNotFit(f"{name} does not divide the {shards} data-parallel shards (times context parallel) it spans")


def _stage_ranks(config: JobConfig, csv: CsvSchedule | None, split_layers: list[int]) -> tuple[int, ...]:
    pp, schedule = config.experimental.pipeline_parallel_degree, config.experimental.pipeline_parallel_schedule
    if pp == 1:
        return (0,)
    if csv and len(csv.rows) != pp:
        path = config.experimental.pipeline_parallel_schedule_csv
        raise DoesNotFit(f"{path}: {len(csv.rows)} rows do not fit experimental.pipeline_parallel_degree {pp}")
    if csv:
        stages = len(csv.stage_ranks)
    elif schedule in SINGLE_STAGE_SCHEDULES:
        stages = pp
    elif schedule in V_SCHEDULES or not split_layers:
        stages = 2 * pp
    else:
        stages = max(2, -(-(len(split_layers) + 1) // pp)) * pp
    if split_layers and len(split_layers) + 1 != stages:
        raise DoesNotFit(
            f"experimental.pipeline_parallel_split_points or _layers_per_stage make {len(split_layers) + 1} stages, "
            f"but {schedule} on {pp} pipeline ranks needs {stages}"
        )
    if stages > (n_layers := model_shape(config.model).n_layers):
        raise DoesNotFit(
            f"{schedule} on {pp} pipeline ranks needs {stages} stages, but the model has {n_layers} layers"
        )
    if schedule in V_SCHEDULES:
        return (*range(pp), *reversed(range(pp)))
    return csv.stage_ranks if csv else tuple(stage % pp for stage in range(stages))


def _stage_layers(n_layers: int, stages: int, split_layers: list[int]) -> tuple[tuple[int, ...], ...]:
    starts = [0, *(split_layers or (stage * n_layers // stages for stage in range(1, stages)))]
    return tuple(tuple(range(start, stop)) for start, stop in zip(starts, [*starts[1:], n_layers], strict=True))


def _microbatches(config: JobConfig, csv: CsvSchedule | None, stages: int, batch_size: int) -> int:
    experimental = config.experimental
    pp, schedule = experimental.pipeline_parallel_degree, experimental.pipeline_parallel_schedule
    if pp == 1:
        return 1
    wanted = stages if schedule in V_SCHEDULES else pp
    default = next((count for count in range(wanted, 64 * wanted) if batch_size % count == 0), batch_size)
    count = experimental.pipeline_parallel_microbatches
    if size := experimental.pipeline_parallel_microbatch_size:
        count = count or batch_size // size
        if count * size != batch_size:
            raise DoesNotFit(
                f"{count} microbatches of experimental.pipeline_parallel_microbatch_size {size} "
                f"do not make a rank's batch of {batch_size}"
            )
    count = count or (csv.microbatches if csv else default)
    name = f"experimental.pipeline_parallel_microbatches {count}"
    if csv and count != csv.microbatches:
        raise UsageError(
            f"{experimental.pipeline_parallel_schedule_csv}: has {csv.microbatches} microbatches, not {name}"
        )
    if batch_size % count:
        raise DoesNotFit(f"{name} does not divide a rank's batch of {batch_size}")
    if schedule in (*SINGLE_STAGE_SCHEDULES, "DualPipeV") and count < stages:
        raise DoesNotFit(f"{schedule} needs a microbatch for each of its {stages} stages, but has {name}")
    if schedule.startswith("Interleaved") and count % max(1, count // pp):
        raise DoesNotFit(f"{schedule} cannot split {name} into {count // pp} equal rounds")
    return count


def _check_combinations(config: JobConfig, degrees: Degrees) -> None:
    training, ac = config.training, config.activation_checkpoint
    per_operator_ac = ac.mode == "selective" and ac.selective_ac_option == "op"
    early_step = "optimizer.early_step_in_backward"
    pipeline = "experimental.pipeline_parallel_degree above 1"
    refusals: list[tuple[bool, str, str, str]] = []
    if config.optimizer.early_step_in_backward:
        refusals += [
            (training.max_norm > 0, early_step, "training.max_norm above 0", "clipping needs every gradient first"),
            (degrees.pp > 1, early_step, pipeline, "a stage runs a backward pass for every microbatch"),
            (
                degrees.accumulation_steps > 1,
                early_step,
                "gradient accumulation",
                "it would step after every backward pass",
            ),
        ]
    if splits_backward(config):
        schedule = f"the {config.experimental.pipeline_parallel_schedule} schedule"
        refusals += [
            (
                per_operator_ac,
                schedule,
                "activation_checkpoint.selective_ac_option op",
                "torch can recompute such a block only once",
            ),
        ]
        always = training.fsdp_reshard_after_forward == "always"
        refusals += [(always, schedule, "training.fsdp_reshard_after_forward always", "FSDP frees weights too early")]
    if config.checkpoint.last_save_in_hf:
        hf, model = "checkpoint.last_save_in_hf", config.model
        refusals += [
            (model_shape(model).n_experts > 0, hf, f"model.flavor {model.flavor}", "a Llama has no experts"),
            (model.norm_type == "layernorm", hf, "model.norm_type layernorm", "a Llama uses RMSNorm"),
        ]
    if problems := [
        f"{one} cannot be combined with {other}: {why}" for applies, one, other, why in refusals if applies
    ]:
        raise DoesNotFit("\n".join(problems))
