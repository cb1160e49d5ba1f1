"""Adds up the ranks' tables of one step into fingerprints of whole tensors.

The tables stay packed as the probe wrote them, and are unpacked when a check asks. A dict of 2,000 small arrays takes
ten times the memory of its table.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from cachetools import LRUCache, cached

from torchtitan_lite.core.fingerprints import WIDTH, Floats, Indices, unpack
from torchtitan_lite.core.records import ParameterShard, ParameterTable, StepRecord

Fingerprints = dict[str, Floats]
"""By parameter: the norm of the whole tensor, then its projections."""

# Fingerprints are stored in float32, and bfloat16 gradients round when they are reduced.
_SAME_GRADIENT = 1e-6
_REDUCED_GRADIENT = 2e-2
_CACHED_ROWS = 64_000


@dataclass(frozen=True)
class ShardId:
    """One shard of one parameter. Ranks that hold the same shard are replicas."""

    name: str
    ranges: str


@dataclass(frozen=True)
class Replica:
    """One rank's copy of a shard."""

    rank: int
    fingerprint: Floats
    checksum: int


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

    @staticmethod
    def of(by_rank: Mapping[int, Sequence[ParameterShard]], name_of: Callable[[int, ParameterShard], str]) -> "Layout":
        names: dict[str | None, int] = {}
        shards: dict[tuple[int, str | None], int] = {}
        numbers = {}
        for rank, described in by_rank.items():
            keys = [
                (names.setdefault(name_of(rank, shard), len(names)), str(shard.ranges) if all(shard.ranges) else None)
                for shard in described
            ]
            numbers[rank] = np.array([shards.setdefault(key, len(shards)) for key in keys], np.int64)
        return Layout(
            list(names), np.array([name for name, _ in shards], np.int64), [key[1] for key in shards], numbers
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
    present, of_row = np.unique(layout.name_of_shard[shards], return_inverse=True)
    totals = np.zeros((len(present), values.shape[1]))
    with np.errstate(invalid="ignore"):
        np.add.at(totals, of_row, values)
    totals[:, 0] **= 0.5
    left_out = tables.without_gradient if table in ("gradients", "clipped_norms") else ()
    named = zip((layout.names[index] for index in present.tolist()), totals, strict=True)
    return {name: row for name, row in named if name and name not in left_out}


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
            found[ShardId(name, ranges)].append(Replica(rank, row, int(checksum)))
    return dict(found)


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
