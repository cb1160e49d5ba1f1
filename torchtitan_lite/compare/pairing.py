"""Lines up the tensors of two jobs on the same ranks. It goes by their values, so names and order do not matter."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torchtitan_lite.core.fingerprints import WIDTH, Floats, unpack
from torchtitan_lite.core.records import BuffersRecord, ParameterShard
from torchtitan_lite.evidence.load import JobEvidence
from torchtitan_lite.evidence.training import TrainedStep

# Within these, two tensors count as near: starting values, and then first gradients in any precision.
_NEAR = (1e-5, 0.2)
_MOST_STEPS_SEARCHED = 8


@dataclass(frozen=True)
class Tensor:
    rank: int | None
    """None for a full tensor, added up over the ranks."""
    name: str
    shape: tuple[int, ...]
    dtype: str
    ranges: str = ""
    is_copy: bool = False
    """It belongs to an untrained copy of a model, such as a moving average."""


class Tensors:
    """A job's parameters or its buffers. Each table of a step becomes a matrix with one row for each."""

    def __init__(self, job: JobEvidence, are_buffers: bool, by_rank: bool) -> None:
        self._job, self._are_buffers, self._by_rank = job, are_buffers, by_rank
        shards = {rank: _shards(job, rank, are_buffers) for rank in job.ranks}
        self._first_row = dict(zip(shards, np.cumsum([0, *map(len, shards.values())]).tolist(), strict=False))
        self.all = [
            Tensor(rank, one.name, tuple(one.shape), one.dtype, str(one.ranges), one.source.startswith("copy"))
            for rank in shards
            for one in shards[rank]
        ]
        self._parts = self.all
        if not by_rank:
            whole = [replace(part, rank=None, ranges="") for part in self._parts]
            rows = {tensor: row for row, tensor in enumerate(dict.fromkeys(whole))}
            copies = Counter((part.name, part.ranges) for part in self._parts)
            self.all, self._row_of_part = list(rows), [rows[tensor] for tensor in whole]
            self._share = np.array([[1 / copies[part.name, part.ranges]] for part in self._parts]).reshape(-1, 1)

    def matrix(self, step: TrainedStep, table: str) -> Floats:
        """A tensor that the table lacks has zeros, as a parameter with no gradient does."""
        values = np.zeros((len(self._parts), 1 if table in ("checksums", "clipped_norms") else WIDTH))
        for rank, record in step.tables.records.items():
            if packed := getattr(record, table):
                rows = unpack(packed.values, packed.dtype).reshape(-1, packed.width)[:, :WIDTH]
                values[self._first_row[rank] + np.array(packed.parameters or range(len(rows)))] = rows
        if self._by_rank:
            return values
        # Shards add up. The copies of a shard are averaged, so that a change on any rank shows.
        totals = np.zeros((len(self.all), values.shape[1]))
        values[:, 0] **= 2
        np.add.at(totals, self._row_of_part, values * self._share)
        totals[:, 0] **= 0.5
        return totals

    @cached_property
    def signatures(self) -> tuple[Floats, Floats]:
        """Two rows that tell a tensor from others: its start and first gradient, or a buffer's first and last value."""
        steps = self._job.steps
        if self._are_buffers:
            return self._first("buffer_values", steps), self._first("buffer_values", steps[::-1])
        return self._first("starting_weights", steps), self._first("gradients", steps)

    def _first(self, table: str, steps: Sequence[TrainedStep]) -> Floats:
        found = np.zeros((len(self.all), WIDTH))
        for step in steps[:_MOST_STEPS_SEARCHED]:
            found = np.where(found.any(1, keepdims=True), found, np.nan_to_num(self.matrix(step, table)))
        return found


@dataclass(frozen=True)
class Paired:
    new: Tensors
    old: Tensors
    new_rows: list[int]
    old_rows: list[int]

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.new.all[i], self.old.all[j]) for i, j in zip(self.new_rows, self.old_rows, strict=True)]

    def matrices(self, new: TrainedStep, old: TrainedStep, table: str) -> tuple[Floats, Floats]:
        return self.new.matrix(new, table)[self.new_rows], self.old.matrix(old, table)[self.old_rows]

    def unpaired(self, is_new: bool, only_changing: bool = False) -> list[Tensor]:
        side, rows = (self.new, set(self.new_rows)) if is_new else (self.old, set(self.old_rows))
        changes = (side.signatures[0] != side.signatures[1]).any(1)
        return [one for row, one in enumerate(side.all) if row not in rows and (changes[row] or not only_changing)]


def has_same_layout(new: JobEvidence, old: JobEvidence) -> bool:
    """Whether each rank holds the same parts of the tensors that both jobs have."""
    for rank in new.ranks.keys() & old.ranks.keys():
        ours, theirs = (
            Counter((tuple(one.shape), str(one.ranges)) for one in job.ranks[rank].parameters) for job in (new, old)
        )
        if ours != theirs:
            return False
    return new.ranks.keys() == old.ranks.keys()


def pair(new: JobEvidence, old: JobEvidence, are_buffers: bool, by_rank: bool) -> Paired:
    sides = Tensors(new, are_buffers, by_rank), Tensors(old, are_buffers, by_rank)
    matched = _identical(*sides)
    groups: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, (side, taken) in enumerate(zip(sides, (set(matched), set(matched.values())), strict=True)):
        for row, tensor in enumerate(side.all):
            if row not in taken:
                groups[tensor.rank, tensor.shape, tensor.ranges, tensor.is_copy][index].append(row)
    for ours, theirs in groups.values():
        matched |= _nearest(*sides, ours, theirs) if ours and theirs else {}
    rows = sorted(matched)
    return Paired(*sides, rows, [matched[row] for row in rows])


def _identical(new: Tensors, old: Tensors) -> dict[int, int]:
    def rows(side: Tensors) -> dict[object, int]:
        values = np.hstack(side.signatures)
        return {(tensor, values[row].tobytes()): row for row, tensor in enumerate(side.all)}

    theirs = rows(old)
    return {row: theirs[key] for key, row in rows(new).items() if key in theirs}


def _nearest(new: Tensors, old: Tensors, ours: list[int], theirs: list[int]) -> dict[int, int]:
    """By their signatures where those are near, then by name, then in order."""
    keys = []
    for own, other, near in zip(new.signatures, old.signatures, _NEAR, strict=True):
        gaps = np.linalg.norm(own[ours, None] - other[None, theirs], axis=2)
        gaps /= np.maximum(np.linalg.norm(other[theirs], axis=1), np.finfo(float).tiny ** 0.5)
        keys.append(np.where(gaps <= near, gaps, 1.0))
    names = np.array([[new.all[i].name != old.all[j].name for j in theirs] for i in ours])
    order = np.lexsort([names.ravel(), keys[1].ravel(), (keys[0] == 1).ravel()])
    matched: dict[int, int] = {}
    taken = set()
    for i, j in (divmod(position, len(theirs)) for position in order.tolist()):
        if ours[i] not in matched and j not in taken:
            matched[ours[i]] = theirs[j]
            taken.add(j)
    return matched


def _shards(job: JobEvidence, rank: int, are_buffers: bool) -> list[ParameterShard]:
    records = job.ranks[rank]
    return [one for new in records.all(BuffersRecord) for one in new.buffers] if are_buffers else records.parameters
