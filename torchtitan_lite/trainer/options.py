"""Every option of the built-in trainer, with its type and default. docs/trainer.md explains them."""

# ruff: noqa: RUF009 (option() returns a dataclass field)

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torchtitan_lite.core import folders

ScheduleName = Literal[
    "1F1B",
    "GPipe",
    "Interleaved1F1B",
    "LoopedBFS",
    "InterleavedZeroBubble",
    "ZBVZeroBubble",
    "DualPipeV",
    "PipelineScheduleMulti",
]
DatasetName = Literal["auto", "builtin", "txt", "jsonl", "c4_test", "c4_validation"]
TORCHTITAN_DATASETS = ("c4_test", "c4_validation")
"""The built-in text is used in their place."""

InReference = Literal["shared", "default", "config_file"]
"""The value that an option has in a test's one-rank reference.

shared: the test's own value, because the option decides what is trained.
default: the default given here, because the option only decides how it is trained.
config_file: the value in the job config file, because the option changes no result.
"""


def option(default: Any, in_reference: InReference, minimum: float | None = None) -> Any:
    return field(default=default, metadata={"in_reference": in_reference, "minimum": minimum})


@dataclass(frozen=True)
class Job:
    config_file: Path | None = option(None, "config_file")
    dump_folder: Path = option(Path("outputs"), "config_file")
    description: str = option("training job", "config_file")
    use_for_integration_test: bool = option(False, "config_file")


@dataclass(frozen=True)
class Profiling:
    enable_profiling: bool = option(False, "default")
    save_traces_folder: str = option(folders.PROFILE_TRACE, "default")
    profile_freq: int = option(10, "config_file", minimum=1)
    enable_memory_snapshot: bool = option(False, "default")
    save_memory_snapshot_folder: str = option("memory_snapshot", "default")


@dataclass(frozen=True)
class Metrics:
    log_freq: int = option(10, "config_file", minimum=1)
    enable_tensorboard: bool = option(False, "default")
    save_tb_folder: str = option(folders.TENSORBOARD, "default")
    rank_0_only: bool = option(True, "default")
    enable_color_printing: bool = option(False, "default")


@dataclass(frozen=True)
class Model:
    name: Literal["llama3"] = option("llama3", "shared")
    flavor: Literal["debugmodel", "debugmodel_moe", "8B"] = option("debugmodel", "shared")
    norm_type: Literal["rmsnorm", "fused_rmsnorm", "layernorm"] = option("rmsnorm", "shared")
    dropout: float = option(0.0, "shared", minimum=0)
    vocab_size: int | None = option(None, "shared", minimum=256)


@dataclass(frozen=True)
class Optimizer:
    name: Literal["Adam", "AdamW"] = option("AdamW", "shared")
    lr: float = option(8e-4, "shared", minimum=0)
    fused: bool = option(False, "default")
    foreach: bool | None = option(None, "default")
    early_step_in_backward: bool = option(False, "default")


@dataclass(frozen=True)
class Training:
    dataset: DatasetName = option("auto", "shared")
    dataset_path: Path | None = option(None, "shared")
    batch_size: int | None = option(None, "default", minimum=1)
    global_batch_size: int | None = option(None, "default", minimum=1)
    seq_len: int = option(2048, "shared", minimum=1)
    steps: int = option(10000, "shared", minimum=1)
    stop_after_step: int = option(0, "default", minimum=0)
    warmup_steps: int = option(200, "shared", minimum=0)
    max_norm: float = option(1.0, "shared", minimum=0)
    seed: int = option(0, "shared", minimum=0)
    deterministic: bool = option(False, "shared")
    data_parallel_shard_degree: int = option(-1, "default")
    data_parallel_replicate_degree: int = option(1, "default", minimum=1)
    tensor_parallel_degree: int = option(1, "default", minimum=1)
    enable_loss_parallel: bool = option(True, "default")
    enable_sequence_parallel: bool = option(True, "default")
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = option("default", "default")
    enable_cpu_offload: bool = option(False, "default")
    mixed_precision_param: Literal["float32", "bfloat16"] = option("float32", "shared")
    mixed_precision_reduce: Literal["float32", "bfloat16"] = option("float32", "shared")
    compile: bool = option(False, "default")
    gc_freq: int = option(50, "default", minimum=1)


@dataclass(frozen=True)
class Experimental:
    pipeline_parallel_degree: int = option(1, "default", minimum=1)
    pipeline_parallel_schedule: ScheduleName = option("1F1B", "default")
    pipeline_parallel_schedule_csv: Path | None = option(None, "default")
    pipeline_parallel_microbatches: int | None = option(None, "default", minimum=1)
    pipeline_parallel_microbatch_size: int | None = option(None, "default", minimum=1)
    pipeline_parallel_layers_per_stage: int | None = option(None, "default", minimum=1)
    pipeline_parallel_split_points: tuple[str, ...] = option((), "default")
    context_parallel_degree: int = option(1, "default", minimum=1)
    context_parallel_rotate_method: Literal["allgather", "alltoall"] = option("allgather", "default")
    expert_parallel_degree: int = option(1, "default", minimum=1)


@dataclass(frozen=True)
class Validation:
    enable: bool = option(False, "shared")
    freq: int = option(10, "shared", minimum=1)
    steps: int | None = option(None, "shared", minimum=1)
    dataset: DatasetName = option("auto", "shared")
    dataset_path: Path | None = option(None, "shared")


@dataclass(frozen=True)
class Checkpoint:
    enable_checkpoint: bool = option(False, "default")
    folder: str = option(folders.CHECKPOINT, "default")
    interval_type: Literal["steps", "seconds"] = option("steps", "config_file")
    interval: int = option(500, "config_file", minimum=1)
    model_weights_only: bool = option(False, "default")
    export_dtype: Literal["float32", "bfloat16", "float16"] = option("float32", "default")
    create_seed_checkpoint: bool = option(False, "default")
    async_mode: Literal["disabled", "async"] = option("disabled", "default")
    keep_latest_k: int = option(0, "default", minimum=0)
    load_step: int = option(-1, "default", minimum=-1)
    last_save_in_hf: bool = option(False, "default")
    initial_load_path: Path | None = option(None, "shared")

    @property
    def exports(self) -> bool:
        """Whether the last save holds only weights."""
        return self.enable_checkpoint and (self.model_weights_only or self.last_save_in_hf)


@dataclass(frozen=True)
class ActivationCheckpoint:
    mode: Literal["none", "selective", "full"] = option("selective", "default")
    selective_ac_option: str = option("2", "default")


@dataclass(frozen=True)
class Float8:
    enable_float8_linear: bool = option(False, "shared")


@dataclass(frozen=True)
class Comm:
    init_timeout_seconds: int = option(300, "config_file", minimum=1)
    train_timeout_seconds: int = option(100, "config_file", minimum=1)


@dataclass(frozen=True)
class MemoryEstimation:
    enabled: bool = option(False, "default")
    world_size: int | None = option(None, "default", minimum=1)


@dataclass(frozen=True)
class JobConfig:
    job: Job = Job()
    profiling: Profiling = Profiling()
    metrics: Metrics = Metrics()
    model: Model = Model()
    optimizer: Optimizer = Optimizer()
    training: Training = Training()
    experimental: Experimental = Experimental()
    checkpoint: Checkpoint = Checkpoint()
    activation_checkpoint: ActivationCheckpoint = ActivationCheckpoint()
    float8: Float8 = Float8()
    comm: Comm = Comm()
    memory_estimation: MemoryEstimation = MemoryEstimation()
    validation: Validation = Validation()


# For each option that turns a feature on, the options that tune it. Job configs preset intervals and folders, so
# those are left out.
TUNED_BY = {
    "checkpoint.enable_checkpoint": (
        "checkpoint.async_mode",
        "checkpoint.model_weights_only",
        "checkpoint.last_save_in_hf",
        "checkpoint.keep_latest_k",
    ),
    "experimental.pipeline_parallel_degree": tuple(
        f"experimental.pipeline_parallel_{key}"
        for key in ("schedule", "schedule_csv", "microbatches", "microbatch_size", "layers_per_stage", "split_points")
    ),
    "experimental.context_parallel_degree": ("experimental.context_parallel_rotate_method",),
    "training.tensor_parallel_degree": ("training.enable_sequence_parallel",),
    "memory_estimation.enabled": ("memory_estimation.world_size",),
}
