"""`trained`: every rank finished every step, all values are finite, and the weights moved."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed, warning
from torchtitan_lite.core.text import plural, rank_list
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.skips import SKIP_TOGETHER, first_skip
from torchtitan_lite.evidence.training import Training
from torchtitan_lite.results.model import Divergence

NAME = "trained"
NO_STEP = "it exited with code 0 without one optimizer step"
REACH_A_STEP = "give it arguments with which it trains, or set expect.steps = 0 if it trains nothing"
_NOT_FINITE = {
    "loss": "look for a log of 0, a division by 0 or an overflow in the forward pass, or lower the learning rate",
    "gradient": "find the operation with torch.autograd.set_detect_anomaly(True)",
    "weights": "check the optimizer's learning rate and eps, and the weights' dtype",
}


@check(required=True)
def trained(evidence: Evidence) -> Iterator[CheckResult]:
    training = evidence.training
    result = _wrong_step_count(evidence) or _not_finite(training) or _weights_moved(training)
    yield replace(result, steps=evidence.step_numbers) if result.passed else result


@warning
def training_warnings(evidence: Evidence) -> Iterator[str]:
    if evidence.training.precision == "tf32":
        yield "it computes in TF32, so comparisons need a repeat in float64; set deterministic = true to keep TF32 off"
    for job in evidence.jobs if evidence.finished and evidence.training.steps else ():
        if job.manifest.steps is None and not job.steps and not evidence.manifest.is_script_resume:
            yield f"job {job.number} took no optimizer step, so it tests no resume"


def _wrong_step_count(evidence: Evidence) -> CheckResult | None:
    training, total = evidence.training, evidence.manifest.expect.steps
    steps_before = 0
    for job, counts in zip(evidence.jobs, training.steps_by_rank, strict=True):
        where = f" in job {job.number}" if len(evidence.jobs) > 1 else ""
        planned = range(*job.manifest.steps) if job.manifest.steps else None
        expected = max(counts.values()) if planned is None else len(planned)
        if wrong := [rank for rank, count in counts.items() if count != expected]:
            detail = f"{rank_list(wrong)} finished {plural(counts[wrong[0]], 'step')}{where}, not {expected}"
            if (skip := first_skip(job.ranks)) and set(skip.ranks) <= set(wrong):
                seen = [skip.evidence, detail]
                return _miscounted(skip.summary, steps_before + skip.step - 1, evidence=seen, fix=SKIP_TOGETHER)
            return _miscounted(
                detail,
                steps_before + min(expected, *counts.values()),
                ranks=wrong,
                fix="give every rank the same number of batches",
            )
        for step, number in zip(job.steps, planned or (), strict=False):
            if step.trainer_step not in (None, number):
                detail = f"the trainer took its step {step.trainer_step}{where}, but step {number} was expected"
                return _miscounted(detail, step.number - 1)
        steps_before += len(job.steps)
    if total is not None and len(training.steps) != total:
        detail = f"it took {len(training.steps)} optimizer steps, but expect.steps is {total}"
        return _miscounted(detail, min(total, len(training.steps)))
    if total is None and not training.steps and all(job.manifest.steps is None for job in evidence.jobs):
        return _miscounted(NO_STEP, 0, fix=REACH_A_STEP)
    return None


def _miscounted(detail: str, correct_steps: int, **fields: Any) -> CheckResult:
    return failed(NAME, detail, Divergence(step=correct_steps + 1, quantity="steps"), step=None, **fields)


def _not_finite(training: Training) -> CheckResult | None:
    for step in training.steps:
        if step.loss is not None and not math.isfinite(step.loss):
            divergence = Divergence(step=step.number, quantity="loss", pattern="not finite")
            fix = _NOT_FINITE["loss"]
            return failed(NAME, f"the loss is not finite at step {step.number}", divergence, site="backward", fix=fix)
        for quantity, noun, fingerprints in [
            ("gradient", "gradient", step.gradients),
            ("weights", "value", step.weights),
        ]:
            for name, row in fingerprints.items():
                if not math.isfinite(row[0]):
                    divergence = Divergence(step=step.number, quantity=quantity, parameter=name, pattern="not finite")
                    what, module = f"the {noun} of {name} is not finite at step {step.number}", name.rpartition(".")[0]
                    fix = _NOT_FINITE[quantity]

                    return failed(NAME, what, divergence, module=module or None, fix=fix)
    return None


def _weights_moved(training: Training) -> CheckResult:
    if not training.steps:
        return passed(NAME, "no steps, as the test expects")
    first = {name: row for step in reversed(training.steps) for name, row in step.starting_weights.items()}
    last = {name: row for step in training.steps for name, row in step.weights.items()}
    if not last:
        return not_checked(NAME, "the probe could read no parameter")
    moved = sum(not np.array_equal(row, first.get(name, row)) for name, row in last.items())
    if not moved and {rate for step in training.steps for rate in step.rates} == {0}:
        return not_checked(NAME, "the learning rate is 0 in every step", fix="run more steps, or shorten the warm-up")
    if not moved:
        divergence = Divergence(step=len(training.steps), quantity="weights", pattern="unchanged")
        what = f"no weight changed in {plural(len(training.steps), 'step')}"
        fix = "check that the optimizer's parameters get gradients, and that the rate is large enough for their dtype"
        return failed(NAME, what, divergence, site="update", step=None, fix=fix)
    return passed(
        NAME, f"{len(training.steps)} steps on every rank, all finite, and {moved} of {len(last)} parameters moved"
    )
