"""The first step that differs between two tests, with what the stages need to know about each side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from torchtitan_lite.compare.differences import Difference, StepComparison, distance, gradient_errors, relative
from torchtitan_lite.compare.layers import FirstWrongLayer, Measured, first_wrong_between
from torchtitan_lite.compare.tolerances import Tolerances
from torchtitan_lite.core.layouts import without_numbers
from torchtitan_lite.core.records import ClipRecord, ForwardRecord, ModesRecord
from torchtitan_lite.core.text import name_list
from torchtitan_lite.evidence.batches import Batch
from torchtitan_lite.evidence.load import Evidence, JobEvidence
from torchtitan_lite.evidence.settings import Settings, settings_by_step
from torchtitan_lite.evidence.training import TrainedStep

_NAMES_SHOWN = 3
# From equal weights, no rounding changes all gradients together by this share. float64 must not excuse it, since the
# fault may be in code that only low precision runs.
_NEVER_ROUNDING = 0.4


@dataclass(frozen=True)
class Side:
    evidence: Evidence
    step: TrainedStep

    @property
    def job(self) -> JobEvidence:
        return self.evidence.jobs[self.step.job - 1]

    @property
    def number(self) -> int:
        """From 1 in the job."""
        return self.step.number - self.job.steps[0].number + 1

    @property
    def is_resume(self) -> bool:
        return self.number == 1 and self.job.number > 1

    @property
    def batch(self) -> Batch | None:
        return self.job.batches.batch(self.number)

    @property
    def forwards(self) -> list[ForwardRecord]:
        return [by_step[self.number] for by_step in self.job.batches.forwards.values() if self.number in by_step]

    @property
    def loss_ignores_samples(self) -> bool:
        """Ranks with different samples have one loss, as in DPO's first step, whose loss is always log 2."""
        losses = [record.loss for record in self.step.tables.records.values() if record.loss is not None]
        has_shares = any(
            len(self.job.batches.with_equal_inputs(group)) > 1 for group in self.job.batches.reading_groups
        )
        return has_shares and len(losses) > 1 and relative(min(losses), max(losses)) <= 1e-6

    @property
    def draws(self) -> list[tuple[int, list[int]]]:
        """For each rank whose forward pass drew random numbers: the generator's state, and the count of calls."""
        return [(one.random_state, [held.calls for held in one.inputs[:1]]) for one in self.forwards if one.draws]

    @property
    def dropout(self) -> dict[str, float]:
        return {name: rate for modes in self._modes for name, rate in modes.dropout.items()}

    @property
    def batch_norms(self) -> list[str]:
        return list(dict.fromkeys(name for modes in self._modes for name in modes.batch_norm))

    @property
    def clips(self) -> dict[int, ClipRecord]:
        by_rank = self.job.ranks.items()
        return {rank: clip for rank, records in by_rank for clip in records.all(ClipRecord) if clip.step == self.number}

    @property
    def settings(self) -> Settings:
        return next(islice(settings_by_step(self.job.ranks), self.number - 1, None))

    @property
    def _modes(self) -> list[ModesRecord]:
        by_rank = (records.all(ModesRecord) for records in self.job.ranks.values())
        return [last for modes in by_rank for last in [one for one in modes if one.step <= self.number][-1:]]


@dataclass(frozen=True)
class WrongStep:
    ours: Side
    theirs: Side
    errors: StepComparison
    tolerances: Tolerances
    too_large: Sequence[Difference]
    """With causes before their effects."""

    @property
    def number(self) -> int:
        return self.ours.step.number

    def differs_in(self, *quantities: str) -> bool:
        return any(difference.quantity in quantities for difference in self.too_large)

    @property
    def gradients_differ(self) -> bool:
        return self.differs_in("gradient", "grad_norm")

    @property
    def is_beyond_rounding(self) -> bool:
        ours, theirs = self.ours.step.gradients, self.theirs.step.gradients
        gaps = (distance(ours[name], row) if name in ours else row[0] for name, row in theirs.items())
        return math.hypot(*gaps) > _NEVER_ROUNDING * self.theirs.step.grad_norm

    @property
    def loss_error(self) -> float | None:
        ours, theirs = self.ours.step.loss, self.theirs.step.loss
        return None if ours is None or theirs is None else relative(ours, theirs)

    @property
    def inputs_may_differ(self) -> bool:
        """Whatever else differs between two sides that have the same loss has left the forward pass alone."""
        same_loss = 1e-12 if self.tolerances.precision == "float64" else 1e-6
        has_same_loss = self.ours.step.loss and self.loss_error is not None and self.loss_error <= same_loss
        from_the_passes = self.gradients_differ or self.differs_in("loss", "buffers", "random_state")
        return from_the_passes and not has_same_loss and self.gradient_factor is None

    @cached_property
    def gradient_factor(self) -> float | None:
        """The factor between every gradient and the reference's, if that is the whole difference."""
        gradients, reference = self.ours.step.gradients, self.theirs.step.gradients
        if not self.gradients_differ or gradients.keys() != reference.keys() or not reference:
            return None
        ours, theirs = (np.concatenate([side[name][1:] for name in reference]) for side in (gradients, reference))
        if not np.isfinite(ours).all() or not theirs.any():
            return None
        factor = float(ours @ theirs / (theirs @ theirs))
        scaled = {name: np.r_[row[0] * abs(factor), row[1:] * factor] for name, row in reference.items()}
        is_common = max(gradient_errors(gradients, scaled).values()) <= (self.tolerances.of("gradient") or 1e-5)
        smallest = min(self.tolerances.of("gradient"), self.tolerances.of("grad_norm"))
        return factor if is_common and not math.isclose(factor, 1, abs_tol=smallest) else None

    @cached_property
    def first_wrong(self) -> FirstWrongLayer:
        if not self.differs_in("gradient"):
            return FirstWrongLayer()
        tolerance = self.tolerances.of("gradient")
        gradients = {name: Measured(error, tolerance) for name, error in self.errors.by_parameter["gradient"].items()}
        return first_wrong_between(self.ours.evidence, self.theirs.evidence, self.number, gradients)

    def which_differ(self, quantity: str) -> str | None:
        errors = self.errors.by_parameter.get(quantity, {})
        differing = [name for name, error in errors.items() if error > self.tolerances.of(quantity)]
        return which_parameters(differing, list(errors)) if differing else None


def which_parameters(differing: Sequence[str], everything: Sequence[str]) -> str:
    """Whichever is shorter and exact: those that differ, a pattern for them, or those that agree."""
    if len(differing) >= len(everything):
        return "every parameter differs" if everything[1:] else "it is the only parameter"
    if len(differing) == 1:
        return f"only {differing[0]} differs"
    wrong = set(differing)
    agreeing = [name for name in everything if name not in wrong]
    if len(agreeing) < len(differing) and len(agreeing) <= _NAMES_SHOWN:
        return f"every parameter differs except {name_list(agreeing)}"
    count = f"{len(differing)} of {len(everything)} parameters"
    kinds = list(dict.fromkeys(map(without_numbers, differing)))
    # A pattern such as `*.weight` names no kind of module.
    is_telling = all(kind.rpartition(".")[0].strip("*.") or "*" not in kind for kind in kinds)
    is_exclusive = set(kinds).isdisjoint(map(without_numbers, agreeing))
    if len(kinds) <= _NAMES_SHOWN and len(kinds) < len(differing) and is_exclusive and is_telling:
        return f"only {name_list(kinds)} {'differ' if kinds[1:] else 'differs'} ({count})"
    return f"{count} differ: {name_list(differing, _NAMES_SHOWN)}"
