"""Every option of the built-in trainer, with its type and default. docs/trainer.md explains them."""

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


def _at_least(minimum: float, default: Any) -> Any:
    return field(default=default, metadata={"minimum": minimum})


@dataclass(frozen=True)
class Job:
    config_file: Path | None = None
    dump_folder: Path = Path("outputs")
    description: str = "training job"
    use_for_integration_test: bool = False


@dataclass(frozen=True)
class Profiling:
    enable_profiling: bool = False
    save_traces_folder: str = folders.PROFILE_TRACE
    profile_freq: int = _at_least(1, default=10)
    enable_memory_snapshot: bool = False
    save_memory_snapshot_folder: str = "memory_snapshot"


@dataclass(frozen=True)
class Metrics:
    log_freq: int = _at_least(1, default=10)
    enable_tensorboard: bool = False
    save_tb_folder: str = folders.TENSORBOARD
    rank_0_only: bool = True
    enable_color_printing: bool = False


@dataclass(frozen=True)
class Model:
    name: Literal["llama3"] = "llama3"
    flavor: Literal["debugmodel", "8B"] = "debugmodel"
    norm_type: Literal["rmsnorm", "fused_rmsnorm", "layernorm"] = "rmsnorm"
    dropout: float = _at_least(0, default=0.0)
    vocab_size: int | None = _at_least(256, default=None)


@dataclass(frozen=True)
class Optimizer:
    name: Literal["Adam", "AdamW"] = "AdamW"
    lr: float = _at_least(0, default=8e-4)
    fused: bool = False
    early_step_in_backward: bool = False


@dataclass(frozen=True)
class Training:
    dataset: Literal["auto", "builtin", "txt", "jsonl"] = "auto"
    dataset_path: Path | None = None
    batch_size: int | None = _at_least(1, default=None)
    global_batch_size: int | None = _at_least(1, default=None)
    seq_len: int = _at_least(1, default=2048)
    steps: int = _at_least(1, default=10000)
    stop_after_step: int = _at_least(0, default=0)
    warmup_steps: int = _at_least(0, default=200)
    max_norm: float = _at_least(0, default=1.0)
    seed: int = _at_least(0, default=0)
    deterministic: bool = False
    data_parallel_shard_degree: int = -1
    data_parallel_replicate_degree: int = _at_least(1, default=1)
    tensor_parallel_degree: int = _at_least(1, default=1)
    enable_loss_parallel: bool = True
    enable_cpu_offload: bool = False
    mixed_precision_param: Literal["float32", "bfloat16"] = "float32"
    mixed_precision_reduce: Literal["float32", "bfloat16"] = "float32"
    compile: bool = False
    gc_freq: int = _at_least(1, default=50)


@dataclass(frozen=True)
class Experimental:
    pipeline_parallel_degree: int = _at_least(1, default=1)
    pipeline_parallel_schedule: ScheduleName = "1F1B"
    pipeline_parallel_schedule_csv: Path | None = None
    pipeline_parallel_microbatches: int | None = _at_least(1, default=None)
    pipeline_parallel_split_points: tuple[str, ...] = ()
    context_parallel_degree: int = _at_least(1, default=1)
    context_parallel_rotate_method: Literal["allgather", "alltoall"] = "allgather"


@dataclass(frozen=True)
class Checkpoint:
    enable_checkpoint: bool = False
    folder: str = folders.CHECKPOINT
    interval_type: Literal["steps", "seconds"] = "steps"
    interval: int = _at_least(1, default=500)
    model_weights_only: bool = False
    export_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    create_seed_checkpoint: bool = False
    async_mode: Literal["disabled", "async"] = "disabled"
    keep_latest_k: int = _at_least(0, default=0)
    load_step: int = _at_least(-1, default=-1)


@dataclass(frozen=True)
class ActivationCheckpoint:
    mode: Literal["none", "selective", "full"] = "selective"
    selective_ac_option: str = "2"


@dataclass(frozen=True)
class Float8:
    enable_float8_linear: bool = False


@dataclass(frozen=True)
class Comm:
    init_timeout_seconds: int = _at_least(1, default=300)
    train_timeout_seconds: int = _at_least(1, default=100)


@dataclass(frozen=True)
class MemoryEstimation:
    enabled: bool = False
    world_size: int | None = _at_least(1, default=None)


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


# By the option that turns a feature on. Intervals and folders are left out, since job configs set them in advance.
TUNED_BY = {
    "checkpoint.enable_checkpoint": (
        "checkpoint.async_mode",
        "checkpoint.model_weights_only",
        "checkpoint.keep_latest_k",
    ),
    "experimental.pipeline_parallel_degree": tuple(
        f"experimental.pipeline_parallel_{key}" for key in ("schedule", "schedule_csv", "microbatches", "split_points")
    ),
    "experimental.context_parallel_degree": ("experimental.context_parallel_rotate_method",),
    "memory_estimation.enabled": ("memory_estimation.world_size",),
}

# Options that torchtitan has and this trainer does not.
REFUSED = {
    "model.tokenizer_path": "the tokenizer is byte-level and needs no file",
    "metrics.enable_wandb": "metrics go to the log and to TensorBoard",
    "experimental.enable_async_tensor_parallel": "tensor parallel collectives are not overlapped with compute",
    "experimental.enable_compiled_autograd": "training.compile compiles each block's backward pass",
    "float8.enable_fsdp_float8_all_gather": "weights are gathered in high precision",
    "float8.precompute_float8_dynamic_scale_for_fsdp": "weights are gathered in high precision",
    "float8.scaling_type_input": "scaling is always dynamic",
    "float8.scaling_type_weight": "scaling is always dynamic",
    "float8.scaling_type_grad_output": "scaling is always dynamic",
    "comm.trace_buf_size": "set TORCH_FR_BUFFER_SIZE in the environment",
    "memory_estimation.disable_fake_mode": "estimates always use fake tensors",
}
