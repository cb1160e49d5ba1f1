"""Lints about what happens to gradients between the backward pass and the update."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from torchtitan_lite.checks.base import CheckResult, found, lint
from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.core.records import ClipRecord, LossScaleRecord, PassesRecord, StaleGradientRecord
from torchtitan_lite.evidence.load import Evidence

# A limit above this, or near the divisor, was multiplied by the loss scale on purpose.
_MAX_USUAL_LIMIT = 100
_MIN_LOSS_SCALE = 8
# A reduction by hand also changes a gradient's norm, but by far less than the root of this.
_MIN_TELLING_SCALE = 256
# As the sine of an angle. A reduction in bfloat16 turns a gradient by less.
_SAME_DIRECTION = 0.02


@lint(fails=True)
def stale_gradients(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        for stale in (stale for records in job.ranks.values() for stale in records.all(StaleGradientRecord)):
            step = job.step_in_test(stale.step)
            detail = f"step {step} adds the gradient of {stale.parameter} to the one that the last update used"
            yield found(detail, "call zero_grad() after each step", step, site="backward")


@lint(fails=True)
def discarded_gradients(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        by_parameter: dict[str, dict[int, list[PassesRecord]]] = defaultdict(lambda: defaultdict(list))
        for record in (record for records in job.ranks.values() for record in records.all(PassesRecord)):
            if record.step <= len(job.steps) and record.parameter in job.steps[record.step - 1].gradients:
                by_parameter[record.parameter][record.step].append(record)
        for name, steps in by_parameter.items():
            if all(_used_only_the_last(job.steps[step - 1].gradients[name], ranks) for step, ranks in steps.items()):
                step = min(steps)
                detail = f"each update uses only the last of its {steps[step][0].passes} backward passes"
                seen = ["the other passes' gradients are discarded"]
                fix = "call zero_grad() once for each update, and not for each backward pass"
                yield found(detail, fix, job.step_in_test(step), site="backward", evidence=seen)


def _used_only_the_last(gradient: Floats, ranks: list[PassesRecord]) -> bool:
    """Directions are compared, since averaging and unscaling change the length."""
    last, total = (np.sum([getattr(record, part) for record in ranks], 0) for part in ("last", "total"))
    from_last, from_total = _sine(gradient[1:], last), _sine(gradient[1:], total)
    return from_last < min(_SAME_DIRECTION, from_total / 20) and from_total > 1e-3


def _sine(first: Floats, second: Floats) -> float:
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    return max(1 - (float(first @ second) / lengths) ** 2, 0.0) ** 0.5 if lengths else 1.0


@lint(fails=True)
def scaled_clipping(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        for clip in (clip for records in job.ranks.values() for clip in records.all(ClipRecord)):
            divisor = clip.later_divisor or 1.0
            if divisor >= max(_MIN_LOSS_SCALE, 16 * clip.limit) and clip.limit <= _MAX_USUAL_LIMIT:
                detail = f"gradients are clipped to {clip.limit:g} and then divided by the loss scale, {divisor:.0f}"
                fix = "call scaler.unscale_(optimizer) before clipping"
                seen = [f"so the real limit is {clip.limit / divisor:.1e}"]
                yield found(detail, fix, job.step_in_test(clip.step), site="clipping", evidence=seen)


@lint(fails=True)
def scaled_update(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        updates = [update for records in job.ranks.values() for update in records.all(LossScaleRecord)]
        if updates and all(one.scale >= _MIN_TELLING_SCALE and one.divisor < one.scale**0.5 for one in updates):
            detail = (
                f"the optimizer is given gradients that are still multiplied by the loss scale, {updates[0].scale:.0f}"
            )
            fix = "call scaler.step(optimizer) and scaler.update() in place of optimizer.step()"
            yield found(detail, fix, job.step_in_test(updates[0].step), site="update")
