"""Explains the first difference between a test and its reference.

Causes come before their effects: starting weights, buffers, samples, random draws and the optimizer's settings, then
the forward pass, the backward pass, clipping and the update.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np

from torchtitan_lite.analysis.batches import Batch, compare_batches, differs_beyond_rounding
from torchtitan_lite.analysis.differences import Difference, StepComparison, gradient_errors, relative, weight_errors
from torchtitan_lite.analysis.evidence import Evidence, JobEvidence
from torchtitan_lite.analysis.settings import Settings, settings_by_step
from torchtitan_lite.analysis.training import Fingerprints
from torchtitan_lite.checks.tolerances import Tolerances, tolerances_for
from torchtitan_lite.core.records import ClipRecord, ForwardRecord, ModesRecord, StartingBuffersRecord, StepRecord
from torchtitan_lite.core.text import name_list, plural, rank_list

_NAMES_SHOWN = 3
_SAME_FORWARD = 1e-6
_FROM_THE_PASSES = ("gradient", "grad_norm", "loss", "buffers", "random_state")
_HINTS = {
    "update": "this points at weights or optimizer state that were not restored",
    "buffers": "it is a buffer or a moving average, and the parameters agree",
    "loss": "the gradients agree, so only the reported loss is off",
}


@dataclass(frozen=True)
class Cause:
    """Something that a test was given, and that differs from what its reference was given."""

    kind: Literal["starting_weights", "buffers", "batch_size", "same_data", "samples", "dropout", "batch_norm"]
    step: int
    what: str
    fix: str

    def __str__(self) -> str:
        return f"{self.what}; {self.fix}"


@dataclass(frozen=True)
class _Step:
    """One side of a compared step."""

    job: JobEvidence
    number: int
    """From 1 in the job."""

    @staticmethod
    def of(evidence: Evidence, number: int) -> "_Step":
        job = evidence.jobs[evidence.training.steps[number - 1].job - 1]
        return _Step(job, number - job.steps[0].number + 1)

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
    def modes(self) -> list[ModesRecord]:
        by_rank = (records.all(ModesRecord) for records in self.job.ranks.values())
        return [last for modes in by_rank for last in [one for one in modes if one.step <= self.number][-1:]]

    @property
    def clips(self) -> dict[int, ClipRecord]:
        by_rank = self.job.ranks.items()
        return {rank: clip for rank, records in by_rank for clip in records.all(ClipRecord) if clip.step == self.number}

    @property
    def settings(self) -> Settings:
        return next(islice(settings_by_step(self.job.ranks), self.number - 1, None))


def why_incomparable(evidence: Evidence, reference: Evidence) -> Cause | None:
    """Why two tests that may both be sound do not train the same, and what would make them.

    None if their gradients agree, or if they were given the same as far as the records show.
    """
    tolerances = tolerances_for(evidence, reference)
    for ours, theirs in zip(evidence.training.steps, reference.training.steps, strict=False):
        if ours.number == 1:
            errors = weight_errors(ours.starting_weights, theirs.starting_weights, reference.training.shapes)
            if max(errors.values(), default=0.0) > tolerances.of("weights"):
                return _starting_weights(evidence)
        if max(gradient_errors(ours.gradients, theirs.gradients).values(), default=0.0) > tolerances.of("gradient"):
            return input_difference(evidence, reference, ours.number)
    return None


def input_difference(evidence: Evidence, reference: Evidence, step: int) -> Cause | None:
    """The first thing that the forward pass was given and that differs, in a step that both tests took."""
    loss, expected = (side.training.steps[step - 1].loss for side in (evidence, reference))
    if loss and expected and relative(loss, expected) <= _SAME_FORWARD:
        return None  # Whatever differs left the forward pass alone.
    ours, theirs = _Step.of(evidence, step), _Step.of(reference, step)
    return (
        (replicas_began_apart(evidence) or _starting_buffers(ours.job, theirs.job) if step == 1 else None)
        or _samples(ours, theirs, step)
        or _random_draws(ours, theirs, step)
        or _batch_norm(ours, theirs, step)
    )


def _starting_weights(evidence: Evidence) -> Cause:
    if apart := replicas_began_apart(evidence):
        return apart
    fix = "use one fixed seed before building the model, and initialize it before it is sharded"
    return Cause("starting_weights", 1, "it starts from other weights than the reference", fix)


def replicas_began_apart(evidence: Evidence) -> Cause | None:
    """Whether ranks that hold the same shards had different values in them before the first step."""
    starts: dict[str, tuple[int, Any]] = {}
    for rank, records in evidence.jobs[0].ranks.items() if evidence.manifest.replicas is True else ():
        for step in records.all(StepRecord)[:1]:
            shards = str([(shard.name, shard.ranges) for shard in records.parameters])
            first_rank, weights = starts.setdefault(shards, (rank, step.starting_weights))
            if weights != step.starting_weights:
                what = f"{rank_list([first_rank, rank])} began with different weights"
                fix = "build the model from one seed on every rank, or broadcast rank 0's weights"
                return Cause("starting_weights", 1, what, fix)
    return None


def _starting_buffers(ours: JobEvidence, theirs: JobEvidence) -> Cause | None:
    expected = defaultdict(list)
    for record in (record for records in theirs.ranks.values() for record in records.all(StartingBuffersRecord)):
        for buffer in record.buffers:
            expected[buffer.name, buffer.values].append(buffer)
    for rank, records in ours.ranks.items():
        for buffer in (buffer for record in records.all(StartingBuffersRecord) for buffer in record.buffers):
            others = expected[buffer.name, buffer.values]
            if others and all(differs_beyond_rounding(buffer, other) for other in others):
                what = f"on rank {rank} the buffer {buffer.name} starts with other values than in the reference"
                return Cause("buffers", 1, what, "fill it the same way on every rank, also after to_empty() or loading")
    return None


def _samples(ours: _Step, theirs: _Step, step: int) -> Cause | None:
    batch, expected = ours.batch, theirs.batch
    difference = compare_batches(batch, expected)
    if batch is None or expected is None or difference == "same":
        return None
    if (same := ours.job.batches.same_samples) and same.in_order and not theirs.job.batches.same_samples:
        what = f"{rank_list(same.ranks)} read the same samples"
        return Cause("same_data", step, what, "give each rank its own share, as DistributedSampler does")
    if difference == "size":
        rows, expected_rows = batch.samples[0].rows, expected.samples[0].rows
        what = f"{plural(batch.ranks, 'rank')} saw {rows} samples a step and the reference {expected_rows}"
        if step > 1:
            return Cause("batch_size", step, what.replace("a step", "in this step"), "look for a short or padded batch")
        if rows == expected_rows * batch.ranks / expected.ranks:
            factor = rows / expected_rows
            verb = "halve" if factor == 2 else "divide" if factor > 1 else "multiply"
            by = "" if factor == 2 else f" by {max(factor, 1 / factor):g}"
            return Cause("batch_size", step, what, f"{verb} the batch size for each rank{by}")
        return Cause("batch_size", step, what, "keep ranks times batch size times accumulation steps the same")
    if difference == "unknown":
        return None
    if ours.is_resume:
        fix = "save and restore the position in the data, and the random state that picks the samples"
    elif step > 1:
        fix = "the steps before agree, so check how an epoch ends and how the next is shuffled"
    else:
        fix = "pick each step's global batch with one seed on every rank, and then split it"
    return Cause("samples", step, "it read other samples than the reference", fix)


def _random_draws(ours: _Step, theirs: _Step, step: int) -> Cause | None:
    def draws(side: _Step) -> list[tuple[int, list[int]]]:
        return [(r.random_state, [held.calls for held in r.inputs[:1]]) for r in side.forwards if r.draws]

    if not ours.forwards or not theirs.forwards:
        return None
    names, their_names = ({name: 0 for modes in side.modes for name in modes.dropout} for side in (ours, theirs))
    if draws(ours) == draws(theirs):
        return None
    if bool(draws(ours)) != bool(draws(theirs)):
        where = "this test" if draws(ours) else "the reference"
        what = f"the forward pass draws random numbers, as dropout does, only in {where}"
        return Cause("dropout", step, what, "check model.train() and the dropout rate")
    same_layout = [calls for _, calls in draws(ours)] == [calls for _, calls in draws(theirs)]
    # Some models draw a number and never use it. Then the steps before would not have agreed.
    if step > 1 and not same_layout and not names:
        return None
    layers = f"dropout ({name_list(list(names))})" if names and their_names else "dropout or noise in the forward pass"
    if ours.is_resume and same_layout:
        fix = "save and restore every rank's random state"
    elif same_layout:
        fix = "use the same seed, and draw nothing in between that the reference does not"
    else:
        fix = "its draws depend on how the batch is split, so set dropout to 0 in both tests, or use replay"
    return Cause("dropout", step, f"{layers} drew other random numbers than in the reference", fix)


def _batch_norm(ours: _Step, theirs: _Step, step: int) -> Cause | None:
    names = list({name: 0 for modes in ours.modes for name in modes.batch_norm})
    batch, expected = ours.batch, theirs.batch
    if not names or batch is None or expected is None:
        return None
    rows, expected_rows = (side.samples[0].rows // side.samples[0].calls for side in (batch, expected))
    if rows == expected_rows:
        return None
    what = f"batch norm ({name_list(names)}) averages over {rows} samples, and {expected_rows} in the reference"
    return Cause(
        "batch_norm", step, what, "use SyncBatchNorm, compare tests with the same number of ranks, or use replay"
    )


def explain(
    evidence: Evidence, reference: Evidence, step: StepComparison, difference: Difference, tolerances: Tolerances
) -> str | None:
    """The cause and its fix, or else what the differing values have in common. `difference` is the first of `step`."""
    number, quantity = step.ours.number, difference.quantity
    ours, theirs = _Step.of(evidence, number), _Step.of(reference, number)
    factor = gradient_factor(step, difference, tolerances)
    notes: list[str | None]
    if quantity == "starting_weights" and number == 1:
        notes = [_which_differ(step, quantity, tolerances), str(_starting_weights(evidence))]
    elif factor is not None:
        notes = [f"every gradient is {_times_the_reference(factor, evidence.manifest.divisors)}"]
    elif quantity in _FROM_THE_PASSES and (cause := input_difference(evidence, reference, number)):
        notes = [str(cause)]
    elif quantity in ("gradient", "grad_norm"):
        notes = [_which_differ(step, quantity, tolerances), _gradients(ours, theirs, step, tolerances)]
    elif quantity == "lr":
        rates = " against ".join(", ".join(f"{rate:.6g}" for rate in side.rates) for side in (step.ours, step.theirs))
        notes = [rates]
    elif quantity == "clipped_grad_norm":
        norms = f"{step.ours.clipped_grad_norm:.6g} against {step.theirs.clipped_grad_norm:.6g}"
        notes = [f"{norms}; the gradients agree before clipping", _clipping(ours, theirs)]
    elif quantity in ("weights", "update", "optimizer_state"):
        hint = "the gradients, the learning rate and the settings agree, which points at the optimizer's state"
        known = ours.settings and theirs.settings
        fallback = _HINTS.get(quantity) or (hint if known and quantity == "weights" else None)
        notes = [_which_differ(step, quantity, tolerances), _settings(ours, theirs, with_class=True) or fallback]
    else:
        notes = [_which_differ(step, quantity, tolerances), _HINTS.get(quantity)]
    if ours.is_resume:
        notes.append(f"this is the first step of job {ours.job.number}")
    return "; ".join(filter(None, notes)) or None


def gradient_factor(step: StepComparison, difference: Difference, tolerances: Tolerances) -> float | None:
    """The factor between every gradient and the reference's, if that is the whole difference."""
    if difference.quantity not in ("gradient", "grad_norm"):
        return None
    factor = common_factor(step.ours.gradients, step.theirs.gradients, tolerances.of("gradient"))
    return factor if factor is not None and abs(factor - 1) > tolerances.of(difference.quantity) else None


def _which_differ(step: StepComparison, quantity: str, tolerances: Tolerances) -> str | None:
    errors = step.by_parameter.get(quantity, {})
    differing = [name for name, error in errors.items() if error > tolerances.of(quantity)]
    return which_parameters(differing, list(errors)) if differing else None


def _gradients(ours: _Step, theirs: _Step, step: StepComparison, tolerances: Tolerances) -> str | None:
    """No input is known to differ."""
    if _local_norms(ours) and not _local_norms(theirs):
        return f"{_local_norms(ours)}; clip after the gradients are reduced, and by their global norm"
    if ours.number > 1 and theirs.number > 1 and (settings := _settings(ours, theirs, with_class=False)):
        return settings
    same_samples = compare_batches(ours.batch, theirs.batch) == "same"
    if step.ours.loss is None or step.theirs.loss is None:
        return "the samples agree, which points at the forward or the backward pass" if same_samples else None
    if relative(step.ours.loss, step.theirs.loss) <= tolerances.of("loss"):
        return "the loss agrees, which points at the backward pass or at how gradients are reduced or cleared"
    if same_samples:
        return "the samples agree and the loss does not, which points at the forward pass or how the loss is averaged"
    if "loss" in step.differences:
        return "the loss differs too, from equal weights, which points at the data or the forward pass"
    return None


def _local_norms(side: _Step) -> str | None:
    norms = {rank: clip.norm for rank, clip in side.clips.items() if clip.norm is not None}
    low, high = (pick(norms, key=norms.__getitem__, default=0) for pick in (min, max))
    if not norms or math.isclose(norms[low], norms[high], rel_tol=1e-3):
        return None
    return f"rank {low} clipped by a norm of {norms[low]:.3g} and rank {high} by {norms[high]:.3g}"


def _clipping(ours: _Step, theirs: _Step) -> str | None:
    if local := _local_norms(ours):
        return f"{local}; add up the squared norms over the ranks before clipping"
    limit, expected = (next((f"{clip.limit:g}" for clip in side.clips.values()), None) for side in (ours, theirs))
    if limit == expected:
        return None
    if limit is None or expected is None:
        return f"only {'the reference' if limit is None else 'this test'} calls one of torch's clipping functions"
    return f"it clips to {limit} and the reference to {expected}"


def _settings(ours: _Step, theirs: _Step, with_class: bool) -> str | None:
    differences = defaultdict(list)
    for name, key, value, expected in _different_settings(ours.settings, theirs.settings):
        if with_class or key != "optimizer":
            differences[key, str(value), str(expected)].append(name)
    # Wrappers rename an optimizer, so its class comes last.
    for (key, value, expected), names in sorted(differences.items(), key=lambda item: item[0][0] == "optimizer"):
        what = "the optimizer" if key == "optimizer" else f"the optimizer's {key}"
        return f"{what} is {value} for {name_list(names)}, and {expected} in the reference; make the settings equal"
    return None


def _different_settings(ours: Settings, theirs: Settings) -> Iterator[tuple[str, str, Any, Any]]:
    for name, settings in ours.items():
        for key, expected in theirs.get(name, {}).items():
            value: Any = settings.get(key, expected)
            are_floats = isinstance(value, float) and isinstance(expected, float)
            if not (math.isclose(value, expected, rel_tol=1e-6) if are_floats else value == expected):
                yield name, key, value, expected


def common_factor(gradients: Fingerprints, reference: Fingerprints, tolerance: float) -> float | None:
    """The factor between each gradient and that of the reference, if all share one."""
    if gradients.keys() != reference.keys() or not reference:
        return None
    ours, theirs = (np.concatenate([side[name][1:] for name in reference]) for side in (gradients, reference))
    if not np.isfinite(ours).all() or not theirs.any():
        return None
    factor = float(ours @ theirs / (theirs @ theirs))
    scaled = {name: np.r_[row[0] * abs(factor), row[1:] * factor] for name, row in reference.items()}
    return factor if max(gradient_errors(gradients, scaled).values()) <= max(tolerance, 1e-5) else None


def _times_the_reference(factor: float, divisors: Mapping[str, int]) -> str:
    text = f"{factor:.2f}" if abs(factor - 1) >= 0.01 and abs(factor) >= 0.1 else f"{factor:.5g}"
    for name, divisor in divisors.items():
        for value, prefix in [(divisor, ""), (1 / divisor, "one over ")]:
            if divisor > 1 and math.isclose(factor, value, rel_tol=0.01):
                return f"{text} times the reference, which is {prefix}{name}"
    return f"{text} times the reference"


def which_parameters(differing: Sequence[str], everything: Sequence[str]) -> str:
    if len(differing) >= len(everything):
        return "every parameter differs"
    if len(differing) == 1:
        return f"only {differing[0]} differs"
    count = f"{len(differing)} of {len(everything)} parameters"
    if all("norm" in name.lower() for name in differing):
        return f"only the norm weights differ ({count})"
    kinds = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in differing))
    if len(kinds) <= _NAMES_SHOWN and len(kinds) < len(differing):
        return f"only {', '.join(kinds)} differ ({count})"
    more = ", ..." if len(differing) > _NAMES_SHOWN else ""
    return f"{count} differ: {', '.join(differing[:_NAMES_SHOWN])}{more}"
