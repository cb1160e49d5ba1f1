"""Adds up the ranks' tables of one step into fingerprints of whole tensors.

The tables stay packed as the probe wrote them, and are unpacked when a check asks. A dict of 2,000 small arrays takes
ten times the memory of its table.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np
from cachetools import LRUCache, cached

from torchtitan_lite.core.fingerprints import WIDTH, Floats, Indices, tile_entries, unpack
from torchtitan_lite.core.records import ParameterShard, ParameterTable, Part, StepRecord

Fingerprints = dict[str, Floats]
"""By parameter: the norm of the whole tensor, then its projections."""

# Fingerprints are stored in float32, and bfloat16 gradients round when they are reduced.
_SAME_GRADIENT = 1e-6
_REDUCED_GRADIENT = 2e-2
_CACHED_ROWS = 64_000
_PIECE_SALT = 5


@dataclass(frozen=True)
class ShardId:
    """One shard of one parameter. Ranks that hold the same shard are replicas."""

    name: str
    ranges: str
    piece: int = 0


@dataclass(frozen=True)
class Replica:
    """One rank's copy of a shard."""

    rank: int
    fingerprint: Floats
    checksum: int


@dataclass(frozen=True)
class ModelWeight:
    rank: int
    checksum: float
    """Of the whole local tensor. It is 0 for a DTensor's, whose copies the master weights show."""
    stale: float
    """The share of the values that differ from this rank's master weights."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Which shard each of a job's parameter or buffer numbers stands for."""

    names: list[str | None]
    """None leaves a tensor out."""
    name_of_shard: Indices
    ranges_of_shard: list[str | None]
    """None for an empty shard."""
    shard_of_number: dict[int, Indices]
    """By rank."""
    piece_of_shard: Indices
    """From 1 for a parameter that is split by hand."""
    padded_shards: Indices
    """Their weights are left out, since one rank lacks the padding."""

    @staticmethod
    def of(by_rank: Mapping[int, Sequence[ParameterShard]], part_of: Callable[[int, ParameterShard], Part]) -> "Layout":
        names: dict[str | None, int] = {}
        shards: dict[tuple[int, str | None, int], int] = {}
        numbers: dict[int, list[int]] = {rank: [] for rank in by_rank}
        padded = set()
        for rank, shard in ((rank, shard) for rank, described in by_rank.items() for shard in described):
            part, ranges = part_of(rank, shard), str(shard.ranges) if all(shard.ranges) else None
            key = names.setdefault(part.whole, len(names)), ranges, part.piece
            numbers[rank].append(shards.setdefault(key, len(shards)))
            padded |= {shards[key]} if part.is_padded else set()
        indices = partial(np.fromiter, dtype=np.int64)
        return Layout(
            list(names),
            indices(name for name, _, _ in shards),
            [ranges for _, ranges, _ in shards],
            {rank: indices(own) for rank, own in numbers.items()},
            indices(piece for _, _, piece in shards),
            indices(padded),
        )

    def renamed(self, new_name: Callable[[str], str | None]) -> "Layout":
        return replace(self, names=[name and new_name(name) for name in self.names])


@dataclass(frozen=True)
class Rows:
    """One table of all ranks."""

    ranks: Indices
    shards: Indices
    values: Floats


@dataclass(frozen=True, eq=False)
class StepTables:
    records: Mapping[int, StepRecord]
    """By rank. The first replica of a shard stands for all of them."""
    parameters: Layout
    buffers: Layout
    lagging_ranks: frozenset[int] = frozenset()
    """Ranks that missed steps under `join()`, so that their optimizer state is not the others'."""
    without_gradient: frozenset[str] = frozenset()
    given_gradients: Fingerprints = field(default_factory=dict)
    """They stand in for gradients that an optimizer reduced out of sight."""

    def rows(self, table: str) -> Rows:
        layout = self.buffers if table == "buffer_values" else self.parameters
        ranks, shards, values = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], []
        for rank, record in self.records.items():
            packed: ParameterTable | None = getattr(record, table)
            if packed:
                values.append(unpack(packed.values, packed.dtype).reshape(-1, packed.width))
                shards.append(layout.shard_of_number[rank][packed.parameters or slice(len(values[-1]))])
                ranks.append(np.full(len(values[-1]), rank))
        return Rows(np.concatenate(ranks), np.concatenate(shards), np.vstack(values or [np.zeros((0, WIDTH + 2))]))


# Several checks read each table. The limit counts rows, so that all of a small test fits and memory is bounded.
@cached(LRUCache(_CACHED_ROWS, getsizeof=lambda rows: len(rows) + 1))
def full_fingerprints(tables: StepTables, table: str) -> Fingerprints:
    """Each tensor's fingerprint, from those of its shards."""
    rows = tables.rows(table)
    layout = tables.buffers if table == "buffer_values" else tables.parameters
    if table == "gradients":
        for position, row in _reduced_in_step(tables):
            rows.values[position] = rows.values[position] if row is None else row
    shards, first = np.unique(rows.shards, return_index=True)
    values = rows.values[first, :WIDTH]
    values[:, 0] **= 2
    if (pieces := layout.piece_of_shard[shards]).any():
        # Each piece was projected by itself. Without weights, two that swapped places would add up as before.
        values[:, 1:] *= np.where(pieces[:, None], tile_entries(pieces, _PIECE_SALT), 1.0)[:, : values.shape[1] - 1]
        values[np.isin(shards, layout.padded_shards) & table.endswith("weights")] = 0
    present, of_row = np.unique(layout.name_of_shard[shards], return_inverse=True)
    totals = np.zeros((len(present), values.shape[1]))
    with np.errstate(invalid="ignore"):
        np.add.at(totals, of_row, values)
    totals[:, 0] **= 0.5
    left_out = tables.without_gradient if table in ("gradients", "clipped_norms") else ()
    named = zip((layout.names[index] for index in present.tolist()), totals, strict=True)
    found = {name: row for name, row in named if name and name not in left_out}
    return found | tables.given_gradients if table == "gradients" else found


@lru_cache(maxsize=4)
def replicas(tables: StepTables) -> dict[ShardId, list[Replica]]:
    rows, layout = tables.rows("weights"), tables.parameters
    checksums = tables.rows("checksums").values[:, 0].tolist()
    found = defaultdict(list)
    for rank, shard, row, checksum in zip(
        rows.ranks.tolist(), rows.shards.tolist(), rows.values, checksums, strict=True
    ):
        name, ranges = layout.names[layout.name_of_shard[shard]], layout.ranges_of_shard[shard]
        if name and ranges and rank not in tables.lagging_ranks:
            found[ShardId(name, ranges, int(layout.piece_of_shard[shard]))].append(Replica(rank, row, int(checksum)))
    return dict(found)


def model_weights(tables: StepTables) -> dict[ShardId, list[ModelWeight]]:
    """The models' own copies of the parameters that have master weights, as the step's passes used them."""
    rows, layout = tables.rows("model_weights"), tables.parameters
    found = defaultdict(list)
    for rank, shard, (checksum, stale) in zip(
        rows.ranks.tolist(), rows.shards, rows.values[:, :2].tolist(), strict=True
    ):
        if (name := layout.names[layout.name_of_shard[shard]]) and rank not in tables.lagging_ranks:
            found[ShardId(name, "", int(layout.piece_of_shard[shard]))].append(ModelWeight(rank, checksum, stale))
    return dict(found)


def local_gradients(tables: StepTables, names: Collection[str]) -> dict[str, Floats]:
    """For each of these parameters, a row for each rank's gradient."""
    rows, layout = tables.rows("gradients"), tables.parameters
    found = defaultdict(list)
    for index, row in zip(layout.name_of_shard[rows.shards].tolist(), rows.values, strict=True):
        found[layout.names[index]].append(row)
    is_whole = Counter(layout.names[index] for index in layout.name_of_shard.tolist())
    return {name: np.array(found[name]) for name in names if name in found and is_whole[name] == 1}


def unequal_copies(tables: StepTables, table: str) -> list[str]:
    """The tensors whose copies of one shard differ between ranks."""
    rows, layout = tables.rows(table), tables.buffers if table == "buffer_values" else tables.parameters
    copies = defaultdict(set)
    for shard, row in zip(rows.shards.tolist(), rows.values, strict=True):
        copies[shard].add(row.tobytes())
    names = (layout.names[layout.name_of_shard[shard]] for shard, values in copies.items() if len(values) > 1)
    return [name for name in dict.fromkeys(names) if name]


def non_finite_buffers(tables: StepTables) -> list[tuple[str, str]]:
    """Each buffer that holds "NaN" or "infinity" on any rank, with which of the two."""
    rows, layout = tables.rows("buffer_values"), tables.buffers
    found = ((layout.name_of_shard[rows.shards[row]], kind) for row, kind in np.argwhere(rows.values[:, WIDTH:]))
    return [(name, ("NaN", "infinity")[kind]) for index, kind in found if (name := layout.names[index])]


def unreduced_gradients(tables: StepTables) -> set[str]:
    """Parameters whose optimizer reduced the ranks' gradients somewhere that the probe cannot read."""
    positions = [position for position, row in _reduced_in_step(tables) if row is None]
    layout = tables.parameters
    indices = layout.name_of_shard[tables.rows("gradients").shards[positions]].tolist() if positions else []
    return {name for index in indices if (name := layout.names[index])}


def _reduced_in_step(tables: StepTables) -> Iterator[tuple[int, Floats | None]]:
    """Rows of `gradients` that were still local when a communicating optimizer got them, each with its reduced row.

    The gradient after the update counts as reduced if it is the sum or the mean of the ranks' gradients before it.
    """
    if not any(record.gradients_after_update for record in tables.records.values()):
        return
    before, after = tables.rows("gradients"), tables.rows("gradients_after_update")
    positions = defaultdict(list)
    for position, shard in enumerate(before.shards.tolist()):
        positions[shard].append(position)
    communicating = {rank for rank, record in tables.records.items() if record.gradients_after_update}
    later = dict(zip(reversed(after.shards.tolist()), after.values[::-1], strict=True))
    for shard, copies in positions.items():
        local = before.values[copies]
        size = local[:, 0].max()
        if before.ranks[copies[0]] in communicating and np.ptp(local, axis=0).max() > _SAME_GRADIENT * size:
            total, row = local[:, 1:].sum(0), later.get(shard)
            is_reduced = row is not None and any(
                np.abs(row[1:] - total / divisor).max() <= _REDUCED_GRADIENT * size for divisor in (1, len(copies))
            )
            yield copies[0], row if is_reduced else None
