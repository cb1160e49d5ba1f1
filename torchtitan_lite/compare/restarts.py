"""Holds each later job of a script against the unbroken run, one kind of state at a time.

Each kind is read where it does not depend on the others, so that one which was lost hides no other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Literal

from torchtitan_lite.compare.differences import distance, gradient_errors, rate_error
from torchtitan_lite.compare.steps import Side
from torchtitan_lite.compare.tolerances import DEFAULTS
from torchtitan_lite.core.records import BuffersRecord, ForwardRecord, LoaderDrawRecord, LoaderPosition, StepStateRecord
from torchtitan_lite.core.text import name_list, share
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.pairing import comparable
from torchtitan_lite.evidence.training import AVERAGE_PREFIX, Fingerprints, global_norm

# Fingerprints of equal tensors differ by this share when they are added up from other shards.
FINGERPRINT_ROUNDING = 2e-6
# Fewer samples than this may come up twice by chance.
_TELLING_ROWS = 4
# The probe finds any copy within half of the weights' norm.
_SURELY_NEAR = 0.25
_SAVE_THE_AVERAGE = "put the moving average (EMA) of the weights into the checkpoint without casting it, and load it"

Pair = tuple[Side, Side]
"""One step of the resumed test, and of the unbroken run."""


@dataclass(frozen=True)
class RestoredState:
    """One kind of state that could be compared."""

    kind: str
    lost: str | None = None
    """How it differs. None if it came back."""
    fix: str = ""


@dataclass(frozen=True)
class _OtherSamples:
    index: int
    """Of the first such step, among the resumed steps."""
    cause: Literal["position", "random", "either", "unknown"]
    again: int | None = None
    """The earlier step whose samples it reads."""


def restarts(evidence: Evidence, unbroken: Evidence) -> dict[int, "Restart"]:
    """By the number of the later job."""
    trainings = comparable(evidence.training, unbroken.training)
    sides = (replace(one, training=new) for one, new in zip((evidence, unbroken), trainings, strict=True))
    ours, theirs = ([Side(side, step) for step in side.training.steps] for side in sides)
    pairs = list(zip(ours, theirs, strict=False))
    return {
        job: Restart(pairs[:index], [pair for pair in pairs if pair[0].step.job == job])
        for index, (before, first) in enumerate(pairwise(ours[: len(pairs)]), 1)
        if (job := first.step.job) != before.step.job
    }


class Restart:
    def __init__(self, earlier: Sequence[Pair], resumed: Sequence[Pair]) -> None:
        self._earlier, self._first = earlier, resumed[0]
        self.step = resumed[0][0].step.number
        """The first after the restart."""
        # A batch that a loss scaler skips on one side shifts the samples and the schedule.
        self._resumed = list(takewhile(lambda pair: not _skips_differ(pair), resumed))
        # With `runs`, the later job may have another layout, in which a rank has other samples and draws.
        self._same_layout = bool(resumed[0][0].evidence.manifest.resume_at)

    def states(self) -> list[RestoredState]:
        kinds = (self._schedule, self._loss_scale, self._moving_average, self._buffers, self._data_position)
        return [state for kind in kinds if (state := kind())]

    def _schedule(self) -> RestoredState | None:
        tolerance = self._first[0].evidence.manifest.tolerance.lr or DEFAULTS["float32"]["lr"]
        if any(rate_error(ours.step.rates, theirs.step.rates) > tolerance for ours, theirs in self._earlier):
            return None
        for ours, theirs in self._resumed:
            if rate_error(ours.step.rates, theirs.step.rates) > tolerance:
                own, expected = (", ".join(f"{rate:.6g}" for rate in side.step.rates) for side in (ours, theirs))
                how = f"the learning rate at step {ours.step.number} is {own}, and {expected} in the unbroken run"
                return RestoredState(
                    "learning rate schedule", how, "save and load the scheduler's state_dict, or its step"
                )
        return RestoredState("learning rate schedule") if self._resumed else None

    def _loss_scale(self) -> RestoredState | None:
        before, after = ([_first_rank(side).loss_scale for side in pair] for pair in (self._earlier[-1], self._first))
        if None in after or before[0] != before[1] or _skips_differ(self._earlier[-1]):
            return None
        how = "the loss scaler began in another state than in the unbroken run" if after[0] != after[1] else None
        return RestoredState("loss scale", how, "save and load the GradScaler's state_dict")

    def _moving_average(self) -> RestoredState | None:
        found = [state for state in (self._average_beside_model(), self._average_inside_model()) if state]
        return max(found, key=lambda state: state.lost is not None, default=None)

    def _average_inside_model(self) -> RestoredState | None:
        """Parameters that move without an optimizer."""
        before, after = ([_untrained(side) for side in pair] for pair in (self._earlier[-1], self._first))
        moves = any(_untrained(theirs) != after[1] for _, theirs in self._earlier)
        if not (self._same_layout and moves and before[0] == before[1] and _same_weights(self._earlier[-1])):
            return None
        how = (
            "the parameters that no optimizer updates differ from those of the unbroken run"
            if after[0] != after[1]
            else None
        )
        return RestoredState("moving average", how, _SAVE_THE_AVERAGE)

    def _average_beside_model(self) -> RestoredState | None:
        """An average is a mix of its last value and the weights, so it is no further off than they are."""
        if not _averages(self._first[0]).keys() & _averages(self._first[1]).keys():
            return self._vanished_average()
        last, start = self._earlier[-1], self._earlier[0][1]
        allowed = _gap(*map(_averages, last)) + _gap(*(side.step.weights for side in last))
        if _gap(_as_weights(_averages(start)), start.step.starting_weights):  # It may have the step's own update.
            allowed += _gap(*(side.step.weights for side in self._first))
        size = global_norm(_averages(self._first[1]))
        if allowed or not self._same_layout:
            allowed = 2 * allowed + 5 * FINGERPRINT_ROUNDING * size
        gap = _gap(*map(_averages, self._first))
        how = (
            f"the moving average differs from the unbroken run's by about {share(gap / (size or 1))}"
            if gap > allowed
            else None
        )
        return RestoredState("moving average", how, _SAVE_THE_AVERAGE)

    def _vanished_average(self) -> RestoredState | None:
        """The probe knows an average by how near it is to the weights, so it does not find one that was made anew."""
        ours, theirs = self._first
        average = _as_weights(_averages(theirs))
        is_near = _gap(average, theirs.step.weights) < _SURELY_NEAR * global_norm(average)
        # The loaded checkpoint may hold copies too, but those stand still.
        is_missing = _count_copies(ours) < _count_copies(theirs) or any(
            0 < _gap(_averages(after), _averages(before)) < 4 * _gap(_as_weights(_averages(after)), before.step.weights)
            for (_, before), (_, after) in pairwise(self._resumed)
        )
        if not (self._same_layout and is_near and is_missing):
            return None
        return RestoredState("moving average", "no copy of the model follows its weights any more", _SAVE_THE_AVERAGE)

    def _buffers(self) -> RestoredState | None:
        """Only rank 0's, since DDP copies them to the other ranks."""
        before, after = ([_first_rank(side).buffers for side in pair] for pair in (self._earlier[-1], self._first))
        if not (self._same_layout and after[1] and before[0] == before[1] and _same_weights(self._earlier[-1])):
            return None
        how = (
            "the model's buffers, such as a batch norm's running statistics, differ from the unbroken run's"
            if after[0] != after[1]
            else None
        )
        return RestoredState("buffers", how, "save the model's state_dict, and not only its parameters")

    def _data_position(self) -> RestoredState | None:
        other = self._other_samples
        if not self._is_comparable or (other and other.cause in ("either", "unknown") and not other.again):
            return None
        if other is None or (other.cause == "random" and not other.again):
            return RestoredState("data position")
        step, fix = self.step + other.index, "checkpoint the data loader's position and its shuffling seed"
        if other.cause != "position":
            fix = "checkpoint the data loader's position, and every rank's random state, which may pick the samples"
        if other.again:
            return RestoredState("data position", f"step {step} reads the samples of step {other.again} again", fix)
        return RestoredState("data position", f"step {step} reads other samples than in the unbroken run", fix)

    @property
    def has_same_samples(self) -> bool:
        return self._is_comparable and self._other_samples is None

    @property
    def has_random_workers(self) -> bool:
        """Nothing outside a loader's worker can set its random state."""
        return any(draw.worker is not None for draw in _dataset_draws(self._first[1]))

    @cached_property
    def lost_random_state(self) -> str | None:
        """Whose random state was not restored, if a step came out differently that may depend on it."""
        if not self._is_comparable:
            return None
        other, differs = self._other_samples, self._first_other_gradients
        names = self._suspects_for_passes(differs) if differs is not None else []
        if other and other.cause in ("random", "either"):
            names += self._suspects_for_samples(other.index)
            return name_list(list(dict.fromkeys(names))) or "the data loader"
        if other and other.index == 0 and _sizes(self._first[0]) != _sizes(self._first[1]):
            # Other samples may have taken more or fewer draws from a generator that was restored.
            last, first = self._earlier[-1][1], self._first[1]
            names = [name for name in names if name not in _changed(_hashes(last, "end"), _hashes(first, "call"))]
        return name_list(names) or None

    @property
    def has_same_random_state(self) -> bool:
        used = _changed(_hashes(self._earlier[0][1], "call"), _hashes(self._first[1], "end"))
        return self._is_comparable and bool(used) and not (used & self._other_generators(0) or self.lost_random_state)

    @cached_property
    def _is_comparable(self) -> bool:
        """Whether each rank had the unbroken run's samples up to the restart."""
        inputs = [(_inputs(ours), _inputs(theirs)) for ours, theirs in self._earlier]
        return self._same_layout and bool(self._resumed) and all(ours and ours == theirs for ours, theirs in inputs)

    @cached_property
    def _other_samples(self) -> _OtherSamples | None:
        for index, (ours, theirs) in enumerate(self._resumed):
            if _inputs(ours) != _inputs(theirs):
                return _OtherSamples(index, self._why_other_samples(index), self._read_before(index))
        return None

    def _why_other_samples(self, index: int) -> Literal["position", "random", "either", "unknown"]:
        ours, theirs = (_positions(side) for side in self._resumed[index])
        may_be_random = bool(self._suspects_for_samples(index) or _dataset_draws(self._first[1]))
        # A script may go on with a part of its dataset, whose indices mean other samples.
        if ours and ours.keys() == theirs.keys() and all(ours[rank].samples == theirs[rank].samples for rank in ours):
            if any(ours[rank].indices != theirs[rank].indices for rank in ours):
                return "random" if any(position.is_drawn for position in theirs.values()) else "position"
            return "random" if _dataset_draws(self._first[1]) else "either" if may_be_random else "unknown"
        if may_be_random:
            return "either"
        # The model may make its own inputs, as in reinforcement learning.
        return "position" if _same_weights([self._earlier[-1], *self._resumed][index]) else "unknown"

    def _read_before(self, index: int) -> int | None:
        """The earlier step whose samples a rank reads again, although it does not in the unbroken run."""
        unbroken = [theirs for _, theirs in (*self._earlier, *self._resumed)]
        ours, count = [side for side, _ in self._resumed[index : index + 2]], len(self._earlier) + index
        is_telling = any(held.rows >= _TELLING_ROWS for one in ours[0].forwards for held in one.inputs)
        for read in (_inputs, _indices):
            for rank, now in read(ours[0]).items():
                history = [read(side).get(rank) for side in unbroken[: count + 1]]
                if now in history[:count] and history[count] not in history[:count]:
                    before = history.index(now)
                    if is_telling or (ours[1:] and read(ours[1]).get(rank) == history[before + 1]):
                        return before + 1
        return None

    @cached_property
    def _first_other_gradients(self) -> int | None:
        for index, (ours, theirs) in enumerate(self._resumed):
            errors = gradient_errors(ours.step.gradients, theirs.step.gradients)
            if max(errors.values(), default=0) > DEFAULTS["float32"]["gradient"]:
                return index
        return None

    def _other_generators(self, index: int) -> set[str]:
        return _changed(*(_hashes(side, "call") for side in self._resumed[index]))

    def _suspects_for_samples(self, index: int) -> list[str]:
        """A batch may be drawn a step ahead."""
        used = _changed(_hashes(self._earlier[-2:][0][1], "call"), _hashes(self._resumed[index][1], "call"))
        return sorted(used & self._other_generators(0) & self._other_generators(index))

    def _suspects_for_passes(self, index: int) -> list[str]:
        steps = (theirs for _, theirs in self._resumed[: index + 1])
        used = {name for side in steps for name in _changed(_hashes(side, "call"), _hashes(side, "end"))}
        return sorted(used & self._other_generators(0))


def _states(side: Side) -> dict[int, StepStateRecord]:
    step = slice(side.number - 1, side.number)
    return {rank: one for rank, records in side.job.ranks.items() for one in records.all(StepStateRecord)[step]}


def _first_rank(side: Side) -> StepStateRecord:
    return _states(side).get(0, StepStateRecord(side.number))


def _untrained(side: Side) -> list[int]:
    return [state.untrained for state in _states(side).values()]


def _hashes(side: Side, when: Literal["call", "end"]) -> dict[tuple[int, str], int]:
    """By rank and generator."""
    return {
        (rank, name): value
        for rank, state in _states(side).items()
        for name, value in (state.generators_at_call if when == "call" else state.generators_at_end).items()
    }


def _changed(one: dict[tuple[int, str], int], other: dict[tuple[int, str], int]) -> set[str]:
    return {name for rank, name in one.keys() & other.keys() if one[rank, name] != other[rank, name]}


def _forwards(side: Side) -> dict[int, ForwardRecord]:
    return {rank: steps[side.number] for rank, steps in side.job.batches.forwards.items() if side.number in steps}


def _inputs(side: Side) -> dict[int, object]:
    return {rank: [held.row_hash for held in one.inputs] for rank, one in _forwards(side).items() if one.inputs}


def _sizes(side: Side) -> list[int]:
    return [held.values for one in side.forwards for held in one.inputs]


def _positions(side: Side) -> dict[int, LoaderPosition]:
    return {rank: state.position for rank, state in _states(side).items() if state.position}


def _indices(side: Side) -> dict[int, object]:
    return {rank: (position.indices, position.samples) for rank, position in _positions(side).items()}


def _dataset_draws(side: Side) -> list[LoaderDrawRecord]:
    return [draw for records in side.job.ranks.values() for draw in records.all(LoaderDrawRecord)]


def _skips_differ(pair: Pair) -> bool:
    calls = [[one.calls for one in side.forwards] for side in pair]
    return _first_rank(pair[1]).loss_scale is not None and calls[0] != calls[1]


def _same_weights(pair: Pair) -> bool:
    return not _gap(*(side.step.weights for side in pair))


def _averages(side: Side) -> Fingerprints:
    return {name: row for name, row in side.step.buffers.items() if AVERAGE_PREFIX.match(name)}


def _as_weights(averages: Fingerprints) -> Fingerprints:
    return {AVERAGE_PREFIX.sub("", name, 1): row for name, row in averages.items()}


def _count_copies(side: Side) -> int:
    records = (record for rank in side.job.ranks.values() for record in rank.all(BuffersRecord))
    return len({shard.source for record in records for shard in record.buffers} - {"buffer"})


def _gap(ours: Fingerprints, theirs: Fingerprints) -> float:
    return math.hypot(*(distance(row, theirs[name]) for name, row in ours.items() if name in theirs))
