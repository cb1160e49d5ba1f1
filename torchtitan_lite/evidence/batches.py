"""Joins the ranks' fingerprints of model inputs into each step's global batch, and compares two batches."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

import numpy as np

from torchtitan_lite.core.fingerprints import mix
from torchtitan_lite.core.records import ForwardRecord, GraphRecord, InputFingerprint, StepRecord
from torchtitan_lite.evidence.grid import Grid
from torchtitan_lite.evidence.records import JobRecords

# Autograd nodes of a model that takes whole samples on every rank and splits their positions itself.
_SPLITS_POSITIONS = re.compile(r"All_?(To|2)_?All|All_?Gather|Reduce_?Scatter|Ring(Flash)?Att|Ulysses", re.IGNORECASE)
_SAME_LOSS = 1e-5
# Rounding moves the sum of a batch by far less than this share of its norm, and other samples by far more.
_ROUNDING = 0.01
_CLOSE = 1e-4
_PADDING_VALUES = (-1000, 1 << 19)
# Ranks could read the same short rows by chance.
_MIN_ROW_LENGTH = 4

Inputs = dict[str, InputFingerprint]


@dataclass(frozen=True)
class Batch:
    """What the models were given in one step, over all ranks."""

    samples: list[InputFingerprint]
    """The inputs that change between steps, the most varied first. A fixed mask is not among them."""
    total_values: int
    """Of all inputs."""
    ranks: int
    """How many ranks read a share of it."""


@dataclass(frozen=True)
class SameSamples:
    ranks: list[int]
    step: int
    in_order: bool
    """True if they read the same batch in every step from `step`; False if the same samples in all up to `step`."""


class JobBatches:
    """The inputs of one job. Steps count from 1 in the job."""

    def __init__(self, ranks: JobRecords) -> None:
        self._ranks = ranks
        self.forwards = {rank: {r.step: r for r in records.all(ForwardRecord)} for rank, records in ranks.items()}
        self.grid = Grid(ranks)

    @cached_property
    def reading_groups(self) -> list[list[int]]:
        """The groups of the first pipeline stage that has inputs. A later stage may be given just a mask."""
        groups = [ranks for ranks in self.grid.data_parallel if any(r.inputs for r in self.forwards[ranks[0]].values())]
        return [group for group in groups if self.grid.stage(group[0]) == self.grid.stage(groups[0][0])]

    @cached_property
    def same_samples(self) -> SameSamples | None:
        for group in self.reading_groups:
            for ranks in self.with_equal_inputs(group):
                if len(ranks) > 1 and self._ranks_duplicate_batch(ranks):
                    return SameSamples(ranks, min(self.forwards[ranks[0]]), in_order=True)
            if found := self._same_in_another_order(group):
                return found
        return None

    def hashes(self, rank: int, name: str) -> list[int]:
        return [held.row_hash for record in self.forwards[rank].values() for held in record.inputs if held.name == name]

    def sample_names(self, rank: int) -> list[str]:
        """The names of the inputs that change between steps, the most varied first; or all, if none changes."""
        variety = defaultdict(set)
        for record in self.forwards[rank].values():
            for held in record.inputs:
                variety[held.name].add(held.row_hash)
        names = sorted(variety, key=lambda name: -len(variety[name]))
        return [name for name in names if len(variety[name]) > 1] or names

    def batch(self, step: int) -> Batch | None:
        shares: dict[tuple[int, ...], Inputs] = {}
        readers = 0
        for ranks in self._readers:
            if any(step not in self.forwards[rank] for rank in ranks):
                return None
            inputs = add_inputs(held for rank in ranks for held in self.forwards[rank][step].inputs)
            # The groups of tensor parallel all read one batch, which counts once.
            if (key := tuple(held.row_hash for held in inputs.values())) not in shares:
                shares[key], readers = inputs, readers + len(ranks)
        inputs = add_inputs(held for share in shares.values() for held in share.values())
        samples = [inputs[name] for name in self._sample_names if name in inputs]
        return Batch(samples, sum(held.values for held in inputs.values()), readers) if samples else None

    @cached_property
    def _sample_names(self) -> list[str]:
        return self.sample_names(self.reading_groups[0][0]) if self.reading_groups else []

    @cached_property
    def _readers(self) -> list[list[int]]:
        """The reading groups, with one rank left of those that split the same samples inside the model."""
        return [
            [
                rank
                for ranks in self.with_equal_inputs(group)
                for rank in (ranks if self._ranks_duplicate_batch(ranks) else ranks[:1])
            ]
            for group in self.reading_groups
        ]

    def with_equal_inputs(self, group: Sequence[int]) -> list[list[int]]:
        by_inputs = defaultdict(list)
        for rank in group:
            by_inputs[tuple(held.row_hash for r in self.forwards[rank].values() for held in r.inputs)].append(rank)
        return [ranks for inputs, ranks in by_inputs.items() if inputs]

    @cached_property
    def splits_positions(self) -> bool:
        graphs = (graph for records in self._ranks.values() for graph in records.all(GraphRecord))
        return any(_SPLITS_POSITIONS.search(node) for graph in graphs for node in graph.nodes)

    def _ranks_duplicate_batch(self, ranks: Sequence[int]) -> bool:
        """Equal inputs are sound if the ranks have other targets, or if the model gives each its own positions."""
        if self.splits_positions:
            return False
        losses = [self._ranks[rank].all(StepRecord)[0].loss for rank in ranks]
        known = [loss for loss in losses if loss is not None]
        if known and math.isclose(min(known), max(known), rel_tol=_SAME_LOSS):
            return True
        inputs_change = len(set(self.hashes(ranks[0], self.sample_names(ranks[0])[0]))) > 1
        return inputs_change and (not known or any(record.draws for record in self.forwards[ranks[0]].values()))

    def _same_in_another_order(self, group: Sequence[int]) -> SameSamples | None:
        """Each rank shuffles the whole dataset, so their running sums meet at an epoch's end."""
        name = self.sample_names(group[0])[0]
        first = next(held for record in self.forwards[group[0]].values() for held in record.inputs if held.name == name)
        hashes = {rank: self.hashes(rank, name) for rank in group}
        sums = {rank: [total % 2**64 for total in accumulate(own)] for rank, own in hashes.items()}
        for step, totals in enumerate(zip(*sums.values(), strict=False), 1):
            if len(set(totals)) == 1 and len({own[0] for own in hashes.values()}) > 1:
                is_telling = first.values >= _MIN_ROW_LENGTH * first.rows and len(set(hashes[group[0]][:step])) == step
                return SameSamples(list(group), step, in_order=False) if is_telling else None
        return None


def add_inputs(fingerprints: Iterable[InputFingerprint]) -> Inputs:
    by_name = defaultdict(list)
    for fingerprint in fingerprints:
        by_name[fingerprint.name].append(fingerprint)
    return {name: _sum(name, parts) for name, parts in by_name.items()}


def _sum(name: str, parts: Sequence[InputFingerprint]) -> InputFingerprint:
    value_hashes = [part.value_hash for part in parts if part.value_hash is not None]
    moments = [part.moments for part in parts if part.moments is not None]
    return InputFingerprint(
        name=name,
        calls=sum(part.calls for part in parts),
        rows=sum(part.rows for part in parts),
        values=sum(part.values for part in parts),
        row_hash=sum(part.row_hash for part in parts) % 2**64,
        value_hash=sum(value_hashes) % 2**64 if len(value_hashes) == len(parts) else None,
        moments=(sum(m[0] for m in moments), sum(m[1] for m in moments)) if len(moments) == len(parts) else None,
    )


def compare_batches(ours: Batch | None, theirs: Batch | None) -> Literal["same", "size", "samples", "unknown"]:
    """What differs. It is unknown where padding, rounding or a split along another dimension could account for it."""
    if ours is None or theirs is None:
        return "unknown"
    matched = [any(_same(held, other) for other in theirs.samples) for held in ours.samples]
    if all(matched):
        return "same"
    main, other = ours.samples[0], theirs.samples[0]
    if matched[0]:
        return "unknown"
    if main.values != other.values:
        in_proportion = math.isclose(main.rows / other.rows, main.values / other.values, rel_tol=0.25)
        is_resized = main.rows != other.rows and in_proportion and ours.total_values != theirs.total_values
        return "size" if is_resized else "unknown"
    if main.value_hash == other.value_hash is not None:
        return "unknown"
    if main.rows != other.rows and None in (main.value_hash, other.value_hash):
        return "unknown"
    return "samples" if differs_beyond_rounding(main, other) else "unknown"


def differs_beyond_rounding(ours: InputFingerprint, theirs: InputFingerprint) -> bool:
    if ours.moments is None or theirs.moments is None:
        return ours.row_hash != theirs.row_hash
    (total, squares), (other_total, other_squares) = ours.moments, theirs.moments
    return abs(total - other_total) > _ROUNDING * squares**0.5 or abs(squares - other_squares) > _ROUNDING * squares


def is_close(ours: InputFingerprint, theirs: InputFingerprint) -> bool:
    """For inputs that were computed, whose rounding depends on the batch's size. Padding with zeros adds nothing."""
    if ours.moments is None or theirs.moments is None or ours.rows != theirs.rows:
        return False
    (total, squares), (other_total, other_squares) = ours.moments, theirs.moments
    return abs(total - other_total) <= _CLOSE * squares**0.5 and abs(squares - other_squares) <= _CLOSE * squares


def differ_only_in_padding(ours: InputFingerprint, theirs: InputFingerprint) -> bool:
    """Whether they hold the same integers, but for the count of one value."""
    if ours.value_hash is None or theirs.value_hash is None:
        return False
    if ours.values == theirs.values:
        return ours.value_hash == theirs.value_hash
    gap, count = (
        (one - other) % 2**64 for one, other in [(ours.value_hash, theirs.value_hash), (ours.values, theirs.values)]
    )
    return bool((mix(np.arange(*_PADDING_VALUES).astype(np.uint64)) * np.uint64(count) == np.uint64(gap)).any())


def _same(ours: InputFingerprint, theirs: InputFingerprint) -> bool:
    if ours.rows == theirs.rows:
        return ours.row_hash == theirs.row_hash
    return ours.value_hash is not None and ours.value_hash == theirs.value_hash
