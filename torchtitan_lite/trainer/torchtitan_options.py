"""torchtitan's options that have another name here, and those that this trainer lacks."""

from dataclasses import dataclass

_PARALLELISM = {
    "training": (
        "data_parallel_replicate_degree",
        "data_parallel_shard_degree",
        "tensor_parallel_degree",
        "enable_sequence_parallel",
        "fsdp_reshard_after_forward",
    ),
    "experimental": (
        "pipeline_parallel_degree",
        "pipeline_parallel_schedule",
        "pipeline_parallel_schedule_csv",
        "pipeline_parallel_split_points",
        "pipeline_parallel_layers_per_stage",
        "pipeline_parallel_microbatches",
        "pipeline_parallel_microbatch_size",
        "context_parallel_degree",
        "context_parallel_rotate_method",
        "expert_parallel_degree",
    ),
}

RENAMED = {
    **{f"parallelism.{key}": f"{section}.{key}" for section, keys in _PARALLELISM.items() for key in keys},
    "checkpoint.enable": "checkpoint.enable_checkpoint",
    "checkpoint.last_save_model_only": "checkpoint.model_weights_only",
    "checkpoint.last_save_model_weights_only": "checkpoint.model_weights_only",
    "compile.enable": "training.compile",
    "debug.deterministic": "training.deterministic",
    "debug.seed": "training.seed",
    "lr_scheduler.warmup_steps": "training.warmup_steps",
    "memory_estimation.enable": "memory_estimation.enabled",
    "training.local_batch_size": "training.batch_size",
}

NEGATED = {
    "metrics.disable_color_printing": "metrics.enable_color_printing",
    "metrics.save_for_all_ranks": "metrics.rank_0_only",
    "parallelism.disable_loss_parallel": "training.enable_loss_parallel",
    "training.disable_loss_parallel": "training.enable_loss_parallel",
}

# For each choice, the options that it sets.
CHOICES: dict[str, dict[str, dict[str, bool]]] = {
    "optimizer.implementation": {
        "for-loop": {"optimizer.fused": False, "optimizer.foreach": False},
        "foreach": {"optimizer.fused": False, "optimizer.foreach": True},
        "fused": {"optimizer.fused": True, "optimizer.foreach": False},
    },
    "model.converters": {
        "": {"float8.enable_float8_linear": False},
        "float8": {"float8.enable_float8_linear": True},
        "quantize.linear.float8": {"float8.enable_float8_linear": True},
    },
}


@dataclass(frozen=True)
class Unsupported:
    reason: str
    accepted: tuple[object, ...]
    """The values that switch the option off, or that ask for what this trainer does anyway."""


def _unsupported(names: str, reason: str, *accepted: object) -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), Unsupported(reason, accepted or (False,)))


UNSUPPORTED = {
    **_unsupported("job.print_args job.print_config", "the log does not list the options"),
    **_unsupported("model.tokenizer_path model.hf_assets_path", "the tokenizer is byte-level and needs no file", ""),
    **_unsupported("model.print_after_conversion", "the log does not show the model"),
    **_unsupported("metrics.enable_wandb", "metrics go to the log and to TensorBoard"),
    **_unsupported("optimizer.beta1", "it is fixed", 0.9),
    **_unsupported("optimizer.beta2", "it is fixed", 0.95),
    **_unsupported("optimizer.eps", "it is fixed", 1e-8),
    **_unsupported("optimizer.weight_decay", "AdamW's is fixed, and Adam has none", 0.1),
    **_unsupported("lr_scheduler.decay_type", "the decay is linear", "linear"),
    **_unsupported("lr_scheduler.decay_ratio", "the decay starts right after the warm-up", ""),
    **_unsupported("lr_scheduler.min_lr_factor", "the learning rate decays to zero", 0),
    **_unsupported("training.dtype", "weights are float32; see training.mixed_precision_param", "float32"),
    **_unsupported("training.gc_debug", "garbage collections are not logged"),
    **_unsupported("training.dataloader.num_workers", "the dataset is in memory", 0),
    **_unsupported("training.dataloader.prefetch_factor", "the dataset is in memory", ""),
    **_unsupported("training.dataloader.pin_memory training.dataloader.persistent_workers", "the dataset is in memory"),
    **_unsupported(
        "experimental.enable_async_tensor_parallel parallelism.enable_async_tensor_parallel",
        "tensor parallel collectives are not overlapped with compute",
    ),
    **_unsupported(
        "experimental.enable_compiled_autograd parallelism.enable_compiled_autograd",
        "training.compile compiles each block's backward pass",
    ),
    **_unsupported("parallelism.expert_tensor_parallel_degree", "experts follow training.tensor_parallel_degree", 1),
    **_unsupported("compile.backend", "blocks are compiled with inductor", "inductor"),
    **_unsupported("compile.components", "the model's blocks are compiled", "model", "model,loss"),
    **_unsupported("checkpoint.initial_load_model_only", "checkpoint.initial_load_path loads weights only", True),
    **_unsupported("checkpoint.initial_load_in_hf", "the format is detected", True, False),
    **_unsupported("checkpoint.exclude_from_loading", "use checkpoint.initial_load_path to load weights only", ""),
    **_unsupported("checkpoint.enable_first_step_checkpoint", "use checkpoint.interval"),
    **_unsupported("checkpoint.load_only", "use checkpoint.initial_load_path"),
    **_unsupported(
        "float8.enable_fsdp_float8_all_gather float8.precompute_float8_dynamic_scale_for_fsdp "
        "quantize.linear.float8.enable_fsdp_float8_all_gather "
        "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp",
        "weights are gathered in high precision",
    ),
    **_unsupported(
        "float8.scaling_type_input float8.scaling_type_weight float8.scaling_type_grad_output",
        "scaling is always dynamic",
        "dynamic",
    ),
    **_unsupported("quantize.linear.float8.emulate", "float8 is emulated when the hardware lacks it", True, False),
    **_unsupported("quantize.linear.float8.filter_fqns", "every linear layer but the output is converted", "output"),
    **_unsupported("comm.trace_buf_size", "set TORCH_FR_BUFFER_SIZE in the environment", 0),
    **_unsupported("memory_estimation.disable_fake_mode", "estimates always use fake tensors"),
    **_unsupported("debug.deterministic_warn_only", "a nondeterministic operator is an error"),
    **_unsupported("debug.moe_force_load_balance", "the router always chooses the experts"),
    **_unsupported("fault_tolerance.enable", "a failed rank ends the job"),
}
