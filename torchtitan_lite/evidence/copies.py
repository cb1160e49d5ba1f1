"""Tells copies of a parameter from shards that were split by hand, from one job's records alone.

A one-rank reference settles this by experiment, and its finding replaces this one.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torchtitan_lite.core.fingerprints import unpack
from torchtitan_lite.core.layouts import declared_for, earlier_stages
from torchtitan_lite.core.records import (
    DeclaredLayout,
    ModelParallelRecord,
    ParameterShard,
    ParameterTable,
    Part,
    ReductionRecord,
    StepRecord,
)
from torchtitan_lite.evidence.records import JobRecords, RankRecords

_FIRST_STEPS = 4
"""A warm-up or a layer of zeros may keep a weight still for a step or two."""
_NUMBERED = re.compile(r"(^|\.)\d+(\.|$)")


@dataclass
class Copies:
    parts: dict[tuple[int, str], Part] = field(default_factory=dict)
    """By rank and name. Any other parameter is whole, under its own name."""
    undecided: set[str] = field(default_factory=set)
    """They start equal and then differ, as both shards and unreduced copies may."""
    equal_shards: list[str] = field(default_factory=list)
    """Matrices that are declared as split, and start the same on all ranks."""

    def part(self, rank: int, shard: ParameterShard) -> Part:
        return self.parts.get((rank, shard.name)) or Part(rank, shard.name, shard.name, shard.piece)


@dataclass
class _Holder:
    """One rank's tensor of a name."""

    rank: int
    stage: int
    shard: ParameterShard
    declared: DeclaredLayout | None
    start: bytes
    moved_to: bytes | None
    """Its first other value."""
    gradient: bytes | None
    """The first that is not zero."""
    reduction: tuple[int, ...] | None
    """The ranks over which a wrapper reduces it."""


Key = Callable[[_Holder], Hashable]
"""Holders with one key are copies. None says nothing."""


def find_copies(job: JobRecords, declared: Mapping[str, DeclaredLayout]) -> Copies:
    """Where no model needs another rank, all parameters of one name are copies."""
    layouts = {rank: layout for rank, records in job.items() for layout in records.written(ModelParallelRecord)}
    by_rank = {
        rank: list(_holders(rank, len(earlier_stages(rank, layouts)), records, declared))
        for rank, records in (job.items() if len(job) > 1 and (layouts or declared) else ())
    }
    everyone = [holder for holders in by_rank.values() for holder in holders]
    tied = [holder.shard.name for holder in everyone if holder.declared and holder.declared.is_tied]
    by_name: dict[str, list[_Holder]] = defaultdict(list)
    for holder in everyone:
        by_name[tied[0] if holder.shard.name in tied else holder.shard.name].append(holder)
    # Ranks that start alike in everything are data-parallel peers.
    peers = {rank: hash(frozenset((h.shard.name, h.start) for h in holders)) for rank, holders in by_rank.items()}
    stages_differ = len({frozenset(h.shard.name for h in holders) for holders in by_rank.values()}) > 1
    split_modules = {_module(name) for name, holders in by_name.items() if _start_apart(holders)}
    copies = Copies()
    for name, holders in by_name.items():
        may_be_tied = name in tied or (
            stages_differ and len(holders[0].shard.shape) == 2 and not _NUMBERED.search(name)
        )
        is_split = bool(holders[0].declared) or _module(name) in split_modules
        pieces = _connected(holders, _keys(holders, peers, may_be_tied, is_split))
        for holder, piece in zip(holders, pieces, strict=True):
            if max(pieces) > 1 or holder.shard.name != name:
                own = holder.rank, holder.shard.name
                copies.parts[own] = Part(*own, name, piece if max(pieces) > 1 else 0)
        first = holders[0]
        if first.declared and first.declared.dim is not None and max(pieces) > 1 and first.shard.shape[1:]:
            is_alike = len({holder.start for holder in holders}) == 1 and any(first.start)
            copies.equal_shards += [name] * is_alike
        if not is_split and _vary_in_a_stage(holders, pieces):
            copies.undecided.add(name)
    return copies


def _keys(holders: Sequence[_Holder], peers: Mapping[int, int], may_be_tied: bool, is_split: bool) -> Iterator[Key]:
    def stage(holder: _Holder) -> int:
        return 0 if may_be_tied else holder.stage

    yield lambda holder: holder.reduction
    yield lambda holder: holder.gradient and (stage(holder), holder.gradient)
    yield lambda holder: (stage(holder), holder.start, holder.moved_to) if holder.moved_to or not is_split else None
    declared = holders[0].declared
    if declared and declared.dim is None and not declared.is_expert:
        yield stage
    elif _start_apart(holders) or (may_be_tied and len({holder.stage for holder in holders}) > 1):
        yield lambda holder: (stage(holder), holder.start)
    elif declared is holders[0].shard.declared or len(set(peers.values())) > 1:  # Only a suite overrules this.
        yield lambda holder: (holder.stage, peers[holder.rank])


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _start_apart(holders: Sequence[_Holder]) -> bool:
    return _vary_in_a_stage(holders, [holder.start for holder in holders])


def _vary_in_a_stage(holders: Sequence[_Holder], values: Sequence[Hashable]) -> bool:
    stages = [holder.stage for holder in holders]
    return len(set(zip(stages, values, strict=True))) > len(set(stages))


def _connected(holders: Sequence[_Holder], keys: Iterable[Key]) -> list[int]:
    """Numbers the sets of copies from 1."""
    labels = list(range(len(holders)))
    for key in keys:
        first: dict[Hashable, int] = {}
        for index, holder in enumerate(holders):
            if (value := key(holder)) is not None:
                old, new = labels[index], labels[first.setdefault((value, holder.shard.shape), index)]
                labels = labels if old == new else [new if label == old else label for label in labels]
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels), 1)}
    return [numbers[label] for label in labels]


def _holders(rank: int, stage: int, records: RankRecords, declared: Mapping[str, DeclaredLayout]) -> Iterator[_Holder]:
    steps = records.written(StepRecord)[:_FIRST_STEPS]
    weights = [_rows(table) for step in steps for table in (step.starting_weights, step.weights)]
    of_models = [_rows(step.model_weights, columns=1) for step in steps]
    gradients = [_rows(step.gradients) for step in steps]
    groups = {name: tuple(found.ranks) for found in records.written(ReductionRecord) for name in found.parameters}
    for number, shard in enumerate(records.parameters):
        values = [table[number] for table in (of_models if shard.source == "master" else weights) if number in table]
        if values and shard.source in ("plain", "master"):
            moved_to = next((value for value in values if value != values[0]), None)
            gradient = next((row for table in gradients if any(row := table.get(number, b""))), None)
            told = declared_for(shard.name, declared) or shard.declared
            yield _Holder(rank, stage, shard, told, values[0], moved_to, gradient, groups.get(shard.name))


def _rows(table: ParameterTable | None, columns: int | None = None) -> dict[int, bytes]:
    if table is None:
        return {}
    rows = unpack(table.values, table.dtype).reshape(-1, table.width)[:, :columns]
    return {number: row.tobytes() for number, row in zip(table.parameters or range(len(rows)), rows, strict=True)}
