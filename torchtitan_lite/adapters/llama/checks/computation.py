"""The model and the optimizer computed as configured: compiled, recomputed, in the right precision, clipped."""

import math

from torchtitan_lite.adapters.llama.checks.feature import NoEffect, ObservedJob, feature
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import OptimizerRecord, StepRecord
from torchtitan_lite.trainer.flavors import model_shape

_CLIPPING_ROUNDING = 1e-3
_NORM_MODULES = {"fused_rmsnorm": "torch.nn.modules.normalization.RMSNorm", "layernorm": "LayerNorm"}


@feature("experts")
def experts(job: ObservedJob) -> str | None:
    shape = model_shape(job.config.model)
    if not shape.n_experts:
        return None
    for step in job.evidence.steps:
        loads = [step.metrics.get(f"expert_{expert}_load", math.nan) for expert in range(shape.n_experts)]
        if not math.isclose(sum(loads), 1, rel_tol=1e-6):
            raise NoEffect(f"at step {step.number} the experts' loads add up to {sum(loads):.4g}, not to 1")
        for name in shape.parameter_shapes():
            if ".moe." in name and not (name in step.gradients and step.gradients[name][0]):
                raise NoEffect(f"at step {step.number} {name} got no gradient")
    return f"the load on each expert in the last step: {', '.join(f'{load:.0%}' for load in loads)}"


@feature("compile")
def compiled(job: ObservedJob) -> str | None:
    if not job.config.training.compile:
        return None
    frames = {rank.rank: len(rank.frames) for rank in job.compiles}
    for rank, graph in job.graphs.items():
        ran = sum(count for name, count in graph.nodes.items() if name.startswith("CompiledFunction"))
        if not frames.get(rank):
            raise NoEffect(f"training.compile is on, but rank {rank} compiled no graph")
        if ran < (expected := len(job.layers(rank)) * job.expected_passes):
            raise NoEffect(
                f"rank {rank} ran compiled code {ran} times in its first step, for {expected} passes of a block"
            )
    return f"every block ran compiled; graphs on a rank: {max(frames.values(), default=0)}"


@feature("activation_checkpointing")
def activation_checkpointing(job: ObservedJob) -> str | None:
    settings = job.config.activation_checkpoint
    if settings.mode == "none":
        return None
    per_operator = settings.mode == "selective" and settings.selective_ac_option == "op"
    if per_operator and job.config.training.compile:
        regions = {rank.rank: rank.checkpointed_regions for rank in job.compiles}
        if without := [rank for rank in job.graphs if not regions.get(rank)]:
            raise NoEffect(f"activation checkpointing is on, but rank {without[0]} compiled no checkpointed region")
        return "every rank's graph has a checkpointed region"
    every = int(settings.selective_ac_option) if settings.mode == "selective" and not per_operator else 1
    if every > (layers := model_shape(job.config.model).n_layers):
        raise NoEffect(f"activation checkpointing of one block in {every} reaches none of the {layers} blocks")
    for rank in job.graphs:
        expected = sum((layer + 1) % every == 0 for layer in job.layers(rank)) * job.expected_passes
        count = min(job.counts(rank, "per_operator_recomputations" if per_operator else "recomputations"))
        if count < expected:
            raise NoEffect(f"activation checkpointing is on, but rank {rank} recomputed {count} of {expected} blocks")
    blocks = "each block" if every == 1 else f"one block in {every}"
    return f"{blocks} was recomputed{', except for its costly operators' if per_operator else ''}"


@feature("dtype")
def dtype(job: ObservedJob) -> str:
    wanted = job.config.training.mixed_precision_param
    for rank, graph in job.graphs.items():
        # Losses and norms are taken in float32 under any precision.
        coarse = [name for name in graph.dtypes if name in ("bfloat16", "float16")]
        if (coarse or ["float32"]) != [wanted]:
            raise NoEffect(f"rank {rank} computed in {' and '.join(coarse) or 'float32'}, not in {wanted}")
    return f"computed in {wanted}"


@feature("float8")
def float8(job: ObservedJob) -> str | None:
    if not job.config.float8.enable_float8_linear:
        return None
    for rank, graph in job.graphs.items():
        multiplied = job.config.training.compile or any("float8" in name.lower() for name in graph.nodes)
        if not multiplied or not any(name.endswith(".Float8Linear") for name in job.modules(rank)):
            raise NoEffect(f"float8 is on, but rank {rank} ran no float8 linear layer")
    return "the blocks' linear layers multiplied in float8"


@feature("norm")
def norm(job: ObservedJob) -> str | None:
    kind = job.config.model.norm_type
    if kind not in _NORM_MODULES:
        return None
    for rank in job.graphs:
        if not any(name.endswith(_NORM_MODULES[kind]) for name in job.modules(rank)):
            raise NoEffect(f"model.norm_type is {kind}, but rank {rank} holds no such layer")
    return f"the norms are torch's {_NORM_MODULES[kind].rpartition('.')[2]}"


@feature("optimizer")
def optimizer(job: ObservedJob) -> str:
    settings = job.config.optimizer
    wanted = _optimizer_name(settings.name, settings.fused, settings.early_step_in_backward)
    for rank, records in job.evidence.records(OptimizerRecord).items():
        in_backward = any(step.in_backward for step in job.evidence.records(StepRecord)[rank])
        for record in records:
            if (ran := _optimizer_name(record.name, record.fused, in_backward)) != wanted:
                raise NoEffect(f"rank {rank} stepped {ran}, not {wanted}")
            if settings.foreach not in (None, record.foreach):
                raise NoEffect(f"optimizer.foreach is {settings.foreach}, but {record.foreach} on rank {rank}")
    return f"stepped {wanted}"


@feature("clipping")
def clipping(job: ObservedJob) -> str | None:
    limit = job.config.training.max_norm
    if limit <= 0:
        return None
    for step in job.evidence.steps:
        expected = min(step.grad_norm, limit)
        if not math.isclose(step.clipped_grad_norm, expected, rel_tol=_CLIPPING_ROUNDING):
            given = f"a gradient of norm {step.clipped_grad_norm:.4g}"
            raise NoEffect(
                f"at step {step.number} the optimizer was given {given}; clipping should leave {expected:.4g}"
            )
    if clipped := sum(step.grad_norm > limit for step in job.evidence.steps):
        return f"clipped to {limit:g} in {clipped} of {len(job.evidence.steps)} steps"
    raise MissingEvidence(f"no gradient norm was above {limit:g}")


@feature("cpu_offload")
def cpu_offload(job: ObservedJob) -> str | None:
    if not job.config.training.enable_cpu_offload:
        return None
    for rank, parameter in job.parameters:
        if parameter.device != "cpu":
            raise NoEffect(f"offload is on, but rank {rank} keeps {parameter.name} on {parameter.device}")
    if job.test.manifest.device == "cpu":
        raise MissingEvidence("the ranks run on the CPU, where the parameters are with or without offload")
    return "the parameters are on the CPU"


def _optimizer_name(name: str, fused: bool, in_backward: bool) -> str:
    return f"{'fused ' if fused else ''}{name}{' inside backward' if in_backward else ''}"
