"""Checks for the built-in trainer. The config says what to look for, and the probe's records show what happened."""

from torchtitan_lite.adapters.llama.checks import computation, layout, outputs, validation
from torchtitan_lite.checks.base import CheckFunction

CHECKS: list[CheckFunction] = [
    outputs.checkpoints,
    outputs.export,
    validation.validation_loss,
    layout.sharding,
    layout.reshard_after_forward,
    layout.data_parallel,
    layout.tensor_parallel,
    layout.context_parallel,
    layout.expert_parallel,
    layout.pipeline,
    layout.accumulation,
    computation.experts,
    computation.compiled,
    computation.activation_checkpointing,
    computation.dtype,
    computation.float8,
    computation.norm,
    computation.optimizer,
    computation.clipping,
    computation.cpu_offload,
    validation.validated,
    outputs.initial_load,
    outputs.async_checkpoint,
    outputs.tensorboard,
    outputs.profiling,
    outputs.memory_snapshot,
    outputs.memory_estimate,
]
