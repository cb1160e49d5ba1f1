"""What a difference between a script's ranks and its fed one-rank job means.

Agreement proves itself. A difference is a fault only once the two are shown to have had the same inputs, and only if
no loss that is local on purpose accounts for it.
"""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

from torchtitan_lite.compare.guesses import unproved_split
from torchtitan_lite.compare.stages import causes
from torchtitan_lite.compare.steps import Side, WrongStep
from torchtitan_lite.core.records import InputFingerprint, LossRecord, LossTerm, TapeRecord
from torchtitan_lite.core.text import times
from torchtitan_lite.evidence.batches import add_inputs, compare_batches, differ_only_in_padding, is_close
from torchtitan_lite.evidence.step_tables import unequal_copies
from torchtitan_lite.results.model import Stage

_GIVE_THE_BATCH = "give one rank the global batch size with reference_args (--reference-args)"

R = TypeVar("R", TapeRecord, LossRecord)


@dataclass(frozen=True)
class Meaning:
    kind: Literal["fault", "local", "suspect", "unknown"]
    """A suspect difference comes from equal inputs, and is not shown to be either of the first two."""
    cause: str | None = None
    """None for a fault that the stages explain."""
    stage: Stage | None = None
    is_proved: bool = False
    """Rounding cannot be the cause."""
    fix: str | None = None
    evidence: str | None = None
    place: str | None = None
    """The `file:line` of the loss that `cause` names."""


def other_inputs(ours: Side, theirs: Side) -> str | None:
    """How the models' inputs in a step differ, or why that is not known. None if they agree."""
    batch, expected = ours.batch, theirs.batch
    if batch is None or expected is None:
        return "no call of the model was seen, so its inputs cannot be shown to agree"
    if compare_batches(batch, expected) == "same":
        return None
    main, *others = batch.samples
    if _is_among(main, expected.samples):
        # Masks, positions and labels may change with the padding or the packing. Noise and timesteps may not.
        drawn = [one for one in others if one.moments or one.values == one.rows]
        if all(_is_among(one, expected.samples) or _is_resized(one, expected.samples) for one in drawn):
            return None
    if main.rows != (rows := expected.samples[0].rows):
        return f"the model was given {main.rows} rows in step {ours.number}, and {rows} on one rank"
    return f"the model was given other samples or draws in step {ours.number} than on one rank"


def _is_among(ours: InputFingerprint, theirs: Sequence[InputFingerprint]) -> bool:
    return any(
        ours.row_hash == one.row_hash or differ_only_in_padding(ours, one) or is_close(ours, one) for one in theirs
    )


def _is_resized(ours: InputFingerprint, theirs: Sequence[InputFingerprint]) -> bool:
    return all(one.values != ours.values for one in theirs)


def explain(step: WrongStep, joins: bool, is_exact: bool) -> Meaning:
    """`joins` says that the tape gave one rank a larger batch than it asked for. `is_exact` that this is float64."""
    tapes = [tape for side in (step.ours, step.theirs) for tape in _records(side, TapeRecord)]
    sources = {source for tape in _records(step.theirs, TapeRecord) for source in tape.sources}
    found = causes(step)
    if step.gradient_factor is not None:
        return _explain_factor(step, step.gradient_factor, joins, "cut" in sources)
    if any(tape.is_full for tape in tapes):
        return Meaning(
            "unknown",
            f"the tape of the ranks' samples was full by step {step.number}",
            fix="take fewer steps, or free some disk space",
        )
    if doubt := unproved_split(step, _Losses(step, is_exact, sources)._has_same_loss):
        return Meaning("suspect", doubt[0], fix=doubt[1])
    if given := next((cause.what for _, cause in found if cause.is_input), None):
        return Meaning("unknown", given)
    if any(tape.has_other_draws for tape in tapes) or step.ours.draws or step.theirs.draws:
        return Meaning(
            "unknown",
            "the model or the optimizer draws random numbers that one rank cannot be given",
            fix="turn those draws off in the test's arguments",
        )
    reads_gradients = not step.ours.evidence.training.unknown_gradients
    if reads_gradients and not step.gradients_differ:
        if joins and found[0][0] in ("settings", "state"):
            return Meaning(
                "unknown",
                "a setting may follow the batch size, and no option for that size was found",
                fix=_GIVE_THE_BATCH,
            )
        return Meaning("fault")
    if reads_gradients and unequal_copies(step.ours.step.tables, "gradients"):
        return Meaning(
            "unknown", "each rank updates its own weights from its own gradients, which one rank cannot imitate"
        )
    if why := other_inputs(step.ours, step.theirs):
        return Meaning("unknown", why)
    return _Losses(step, is_exact, sources).explain(joins)


def _explain_factor(step: WrongStep, factor: float, joins: bool, is_cut: bool) -> Meaning:
    """A script that divides by a count of its own does not see what the tape adds to its batch, or replaces."""
    batch = step.ours.batch
    counts = {len(step.ours.job.ranks), *([batch.ranks, batch.samples[0].calls // batch.ranks] if batch else [])}
    slips = [value for count in counts for value in ([count] if joins else [count, 1 / count])]
    if (joins or is_cut) and not any(math.isclose(factor, slip, rel_tol=0.01) for slip in slips):
        why = f"every gradient is {times(factor)} that of one rank, which may have divided by its own batch's size"
        return Meaning("unknown", why, fix=_GIVE_THE_BATCH)
    return Meaning("fault")


def _records(side: Side, kind: type[R]) -> list[R]:
    return [record for records in side.job.ranks.values() for record in records.all(kind) if record.step == side.number]


class _Losses:
    """The two losses of a step whose inputs agree, term by term."""

    def __init__(self, step: WrongStep, is_exact: bool, sources: set[str]) -> None:
        self._step, self._is_exact, self._sources = step, is_exact, sources
        self._records: list[list[LossRecord]] = [_records(side, LossRecord) for side in (step.ours, step.theirs)]
        # Drift from earlier steps is in the losses too.
        self._tolerance = 1e-9 * step.number**2 if is_exact else step.tolerances.of("loss")
        self._ranks = max(sum(bool(record.terms) for record in self._records[0]), 1)

    @cached_property
    def _terms(self) -> dict[str, tuple[list[LossTerm], list[LossTerm]]]:
        """By place, for those that both sides have."""
        sides: list[dict[str, list[LossTerm]]] = [defaultdict(list), defaultdict(list)]
        for by_place, records in zip(sides, self._records, strict=True):
            for term in (term for record in records for term in record.terms):
                by_place[term.place].append(term)
        return {place: (terms, sides[1][place]) for place, terms in sides[0].items() if place in sides[1]}

    def explain(self, joins: bool) -> Meaning:
        step = self._step
        if place := self._other_targets():
            if "loader" not in self._sources:
                return Meaning("unknown", f"the loss at {_short(place)} was given other targets than on one rank")
            what = f"the targets of the loss at {_short(place)} depend on which samples share a batch"
            seen, fix = "the samples agree with one rank's, and the targets do not", "check how a batch is collated"
            return Meaning("fault", what, "samples", fix=fix, evidence=seen, place=place)
        splits = step.theirs.evidence.training.splits
        if splits and splits.parts and (self._has_same_batches or self._has_wrong_layer):
            return Meaning("fault")  # A model that is split by hand gathers its own outputs.
        gathers = (record.gathered_at for record in self._records[0] if not self._splits_model)
        if place := next(filter(None, gathers), None):
            what = f"the loss gathers from other ranks at {_short(place)}, and still is not that of the whole batch"
            fix = "gather with gradients, as torch.distributed.nn.all_gather does, and offset the labels by rank"
            if not self._local and (mean := self._mean_of_means()):
                return mean
            return Meaning("fault", what, "backward" if self._has_same_loss else "loss", fix=fix, place=place)
        if self._has_same_batches or self._has_wrong_layer:
            return Meaning("fault")
        if self._local and (layer := self._layer_of_cut_samples):
            what = f"the ranks cut the same tokens into other rows, and the output of module `{layer}` differs"
            return Meaning("suspect", what, fix="check the positions and masks of each part")
        if self._local:
            place = self._local[0]
            return Meaning("local", f"the loss at {_short(place)} depends on which samples share a batch", place=place)
        if (joins or "cut" in self._sources) and step.ours.loss_ignores_samples:
            return Meaning("unknown", "the joined batch may not keep the order of rows that the loss relies on")
        if self._uneven:
            local = f"the weight of the loss at {_short(self._uneven[0])} depends on which samples share a batch"
            return self._mean_of_means() or Meaning("local", local, place=self._uneven[0])
        if self._has_same_loss and (self._is_exact or step.is_beyond_rounding):
            return Meaning("fault")
        if self._is_exact and not joins and (place := self._scaled_term()):
            what = f"the loss at {_short(place)} weighs more or less than on one rank"
            seen, fix = "it has the same value for each sample as on one rank", "average it over the global batch"
            return Meaning("fault", what, "loss", fix=fix, evidence=seen, place=place)
        what = f"step {step.number} has the same inputs and other gradients, as a fault or a loss that is local gives"
        return Meaning("suspect", what, fix="check whether each rank's loss is meant to depend on its own batch alone")

    def _close(self, ours: float, theirs: float, scale: float = 0.0) -> bool:
        return math.isclose(ours, theirs, rel_tol=self._tolerance, abs_tol=self._tolerance * scale)

    def _other_targets(self) -> str | None:
        ours, theirs = (add_inputs(one for record in side for one in record.targets) for side in self._records)
        shared = (place for place in ours if place in theirs)
        differing = (place for place in shared if not _same_targets(ours[place], theirs[place], self._is_unpadded))
        return None if self._splits_model else next(differing, None)

    @property
    def _splits_model(self) -> bool:
        """Several ranks then have each target, and they gather activations that are no other rank's samples."""
        return len(self._step.ours.job.batches.grid.data_parallel) > 1

    @property
    def _has_same_batches(self) -> bool:
        """The ranks split only the model, so no loss can be local."""
        batch, expected = self._step.ours.batch, self._step.theirs.batch
        assert batch
        assert expected
        return batch.ranks == 1 and batch.samples[0].calls == expected.samples[0].calls

    @property
    def _has_wrong_layer(self) -> bool:
        """In a split model, a layer's output differs. Padding alone would change what the layers are given."""
        step = self._step
        is_split = self._splits_model or step.ours.job.batches.splits_positions
        is_forward = step.first_wrong.direction == "forward"
        return is_split and self._is_unpadded and is_forward and bool(step.first_wrong.module)

    @property
    def _layer_of_cut_samples(self) -> str | None:
        """The first layer with other outputs, where the ranks hold the same values in another number of rows."""
        step = self._step
        rows = {batch.samples[0].rows for batch in (step.ours.batch, step.theirs.batch) if batch}
        errors = step.first_wrong.errors if len(rows) > 1 and self._is_unpadded else []
        wrong = (one for one in errors if one.error is None or one.error > one.tolerance)
        return next((one.module for one in wrong if one.direction == "forward"), None)

    @property
    def _is_unpadded(self) -> bool:
        return compare_batches(self._step.ours.batch, self._step.theirs.batch) == "same"

    @cached_property
    def _has_same_loss(self) -> bool:
        """Ranks average their losses, or divide them and add their gradients."""
        ours, theirs = self._step.ours.step.loss, self._step.theirs.step.loss
        if ours is None or theirs is None:
            return bool(self._terms) and all(self._contributes_the_same(*pair) for pair in self._terms.values())
        return any(self._close(ours * factor, theirs) for factor in (1, self._ranks, len(self._step.ours.job.ranks)))

    def _has_same_elements(self, ours: Sequence[LossTerm], theirs: Sequence[LossTerm]) -> bool:
        """Ranks that split the model each have a copy of them."""
        totals, squares = (
            [sum(getattr(t, key) for t in side) for side in (ours, theirs)] for key in ("total", "squares")
        )
        copies = round(squares[0] / squares[1]) if squares[1] else 1
        return (
            copies >= 1
            and self._close(squares[0], copies * squares[1])
            and self._close(totals[0], copies * totals[1], math.sqrt(squares[0]))
        )

    def _contributes_the_same(self, ours: Sequence[LossTerm], theirs: Sequence[LossTerm]) -> bool:
        own, expected = (sum(term.total * term.weight for term in side) for side in (ours, theirs))
        scale = sum(math.sqrt(term.squares) * abs(term.weight) for term in theirs)
        # A term that is zero by construction, such as the mean of normalised advantages, shows nothing.
        return abs(expected) > 1e-3 * scale and any(self._close(own, factor * expected) for factor in (1, self._ranks))

    @cached_property
    def _local(self) -> list[str]:
        return [
            place
            for place, pair in self._terms.items()
            if not self._has_same_elements(*pair) and not self._contributes_the_same(*pair)
        ]

    @cached_property
    def _uneven(self) -> list[str]:
        """The places whose elements weigh differently from pass to pass, in more ways than on one rank."""
        return [
            place
            for place, pair in self._terms.items()
            if len(_weights(pair[0])) > len(_weights(pair[1])) and not self._contributes_the_same(*pair)
        ]

    def _mean_of_means(self) -> Meaning | None:
        """Each pass divides by a count of its own, and those counts add up to one rank's."""
        for ours, theirs in (self._terms[place] for place in self._uneven):
            if not all(term.weight for term in (*ours, *theirs)):
                return None
            counts, expected = (sum(1 / term.weight for term in side) for side in (ours, theirs))
            passes = len(ours) / self._ranks / len(theirs)
            factors = (factor * shares for factor in (1, passes) for shares in (1, self._ranks))
            if not any(
                math.isclose(counts, factor * expected, rel_tol=max(self._tolerance, 1e-6)) for factor in factors
            ):
                return None
        if not self._uneven:
            return None
        weights = _weights(self._terms[place := self._uneven[0]][0])
        what = f"the loss at {_short(place)} is a mean of means, so tokens or samples weigh unequally"
        seen = "each rank or microbatch divides by its own number of tokens or samples, so one of those counts up to "
        seen += f"{times(weights[-1] / weights[0])} as much as another"
        fix = "sum the losses, and divide by the step's count over all ranks and microbatches. "
        fix += "Where gradients are then averaged, as by DDP, multiply by the number of ranks"
        return Meaning("fault", what, "loss", is_proved=True, fix=fix, evidence=seen, place=place)

    def _scaled_term(self) -> str | None:
        """One that is summed over the ranks, where the others are averaged."""
        ratios = {}
        for place, pair in self._terms.items():
            own, expected = (sum(term.total * term.weight for term in side) for side in pair)
            if expected and self._has_same_elements(*pair):
                ratios[place] = own / expected
        if not ratios or self._close(min(ratios.values()), max(ratios.values())):
            return None
        return next(place for place, ratio in ratios.items() if not self._close(ratio, self._ranks))


def _weights(terms: Sequence[LossTerm]) -> list[float]:
    return sorted({float(f"{abs(term.weight):.5g}") for term in terms if term.weight})


def _same_targets(ours: InputFingerprint, theirs: InputFingerprint, is_unpadded: bool) -> bool:
    """Floating-point targets may come from a model, or hold padding. Only classes are exact."""
    is_float = ours.moments is not None or theirs.moments is not None
    return is_float or ours.row_hash == theirs.row_hash or (not is_unpadded and differ_only_in_padding(ours, theirs))


def _short(place: str) -> str:
    return os.path.basename(place)
