"""The optimizer is the one asked for, and it was given clipped gradients."""

import math

from torchtitan_lite.checks.features.seen import Judgement, SeenRun, holds, lacks, unseen
from torchtitan_lite.core.records import OptimizerRecord, StepRecord

_CLIPPING_ROUNDING = 1e-3


def optimizer(seen: SeenRun) -> Judgement:
    settings = seen.config.optimizer
    wanted = _in_words(settings.name, settings.fused, settings.early_step_in_backward)
    for rank, kinds in seen.ranks.items():
        in_backward = any(step.in_backward for step in kinds.all(StepRecord))
        for record in kinds.all(OptimizerRecord):
            if (ran := _in_words(record.name, record.fused, in_backward)) != wanted:
                return lacks(f"rank {rank} stepped {ran}, not {wanted}")
    return holds(f"stepped {wanted}")


def clipping(seen: SeenRun) -> Judgement | None:
    limit = seen.config.training.max_norm
    if limit <= 0:
        return None
    for step in seen.steps:
        due = min(step.grad_norm, limit)
        if not math.isclose(step.clipped_grad_norm, due, rel_tol=_CLIPPING_ROUNDING):
            given = f"a gradient of norm {step.clipped_grad_norm:.4g}"
            return lacks(f"at step {step.number} the optimizer was given {given}; clipping should leave {due:.4g}")
    if clipped := sum(step.grad_norm > limit for step in seen.steps):
        return holds(f"clipped to {limit:g} in {clipped} of {len(seen.steps)} steps")
    return unseen(f"no gradient norm was above {limit:g}")


def cpu_offload(seen: SeenRun) -> Judgement | None:
    if not seen.config.training.enable_cpu_offload:
        return None
    for rank, parameter in seen.parameters:
        if parameter.device != "cpu":
            return lacks(f"offload is on, but rank {rank} keeps {parameter.name} on {parameter.device}")
    if seen.device == "cpu":
        return unseen("the ranks run on the CPU, where the parameters lie with or without offload")
    return holds("the parameters lie on the CPU")


def _in_words(name: str, fused: bool, in_backward: bool) -> str:
    return f"{'fused ' if fused else ''}{name}{' inside backward' if in_backward else ''}"
