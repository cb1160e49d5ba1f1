"""It trained: every rank finished every step, all values are finite, and the weights moved."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from torchtitan_lite.analysis.training import TrainedStep, Training
from torchtitan_lite.checks.finding import Finding, failed, passed
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.results.model import Divergence

NAME = "trained"


def check_trained(training: Training, ranks: int, planned: Sequence[range] | None, total: int | None) -> Finding:
    """`planned` is each run's steps where they are known, and `total` what the test says it takes."""
    if problem := _wrong_count(training, ranks, planned, total):
        return problem
    if not training.steps:
        return passed(NAME, "no steps, as the test says")
    for step in training.steps:
        if divergence := _not_finite(step):
            what = f"the {divergence.quantity} of {divergence.parameter}" if divergence.parameter else "the loss"
            return failed(NAME, f"{what} is not finite at step {step.number}", divergence)
    moved, trainable = _moved(training)
    if not moved:
        return failed(NAME, f"no weight changed in {len(training.steps)} steps")
    counted = f"{len(training.steps)} steps on every rank"
    return passed(NAME, f"{counted}, all finite; {moved} of {trainable} parameters moved")


def doubts(training: Training, has_a_plan: bool) -> Iterator[str]:
    """What is often a slip, but may be meant."""
    if names := training.never_stepped:
        more = f" and {len(names) - 3} more" if names[3:] else ""
        yield f"no optimizer steps {', '.join(names[:3])}{more}, though requires_grad is set"
    if training.steps and not has_a_plan:
        for run in range(1, len(training.steps_by_rank) + 1):
            if not training.steps_of_job(run):
                yield f"run {run} took no optimizer step, so it tests no resume"


def _wrong_count(training: Training, ranks: int, planned: Sequence[range] | None, total: int | None) -> Finding | None:
    for run, by_rank in enumerate(training.steps_by_rank, 1):
        where = f" in run {run}" if len(training.steps_by_rank) > 1 else ""
        counts = {rank: by_rank.get(rank, 0) for rank in range(ranks)}
        before = sum(step.job < run for step in training.steps)
        due = len(planned[run - 1]) if planned else max(counts.values())
        if wrong := [rank for rank, count in counts.items() if count != due]:
            return _miscounted(
                f"{rank_list(wrong)} finished {counts[wrong[0]]} steps{where}, not {due}",
                before + min(due, *counts.values()),
            )
        for step, number in zip(training.steps_of_job(run), planned[run - 1] if planned else (), strict=False):
            if step.trainer_step not in (None, number):
                detail = f"the trainer took its step {step.trainer_step}{where} where step {number} was due"
                return _miscounted(detail, step.number - 1)
    if total is not None and len(training.steps) != total:
        detail = f"it took {len(training.steps)} optimizer steps, but expect.steps is {total}"
        return _miscounted(detail, min(total, len(training.steps)))
    if total is None and planned is None and not training.steps:
        return _miscounted("it exited 0 without one optimizer step; set expect.steps = 0 if it trains nothing", 0)
    return None


def _miscounted(detail: str, right_steps: int) -> Finding:
    return failed(NAME, detail, Divergence(step=right_steps + 1, quantity="steps"))


def _not_finite(step: TrainedStep) -> Divergence | None:
    if step.loss is not None and not math.isfinite(step.loss):
        return Divergence(step=step.number, quantity="loss", pattern="not finite")
    for quantity, fingerprints in [("gradient", step.gradients), ("weights", step.weights)]:
        for name, row in fingerprints.items():
            if not math.isfinite(row[0]):
                return Divergence(step=step.number, quantity=quantity, parameter=name, pattern="not finite")
    return None


def _moved(training: Training) -> tuple[int, int]:
    first = {name: row for step in reversed(training.steps) for name, row in step.starting_weights.items()}
    last = {name: row for step in training.steps for name, row in step.weights.items()}
    return sum(not np.array_equal(row, first[name]) for name, row in last.items()), len(last)
