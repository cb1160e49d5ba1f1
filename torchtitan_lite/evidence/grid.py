"""The grid of a job's ranks: which of them are data-parallel peers, and which pipeline stage each one holds."""

from collections import defaultdict
from functools import cached_property

from torchtitan_lite.core.fingerprints import unpack
from torchtitan_lite.core.records import ModelRecord, ParameterTable, ReductionRecord, StepRecord
from torchtitan_lite.evidence.records import JobRecords

Group = frozenset[int]


class Grid:
    """It has the ranks that took a step."""

    def __init__(self, ranks: JobRecords) -> None:
        self._ranks = {rank: records for rank, records in ranks.items() if records.all(StepRecord)}

    @cached_property
    def data_parallel(self) -> list[list[int]]:
        """Ranks that reduce all of their gradients with each other, so each should read other samples."""
        groups = defaultdict(list)
        for rank in self._ranks:
            shared = [self.reduction(rank, name) for name in self._trained[rank]]
            groups[frozenset(self._ranks).intersection(*shared) if shared else frozenset([rank])].append(rank)
        return list(groups.values())

    def reduction(self, rank: int, name: str) -> Group:
        """The ranks over which this rank's gradient of a parameter is reduced.

        A wrapper names its process groups. A reduction by hand shows in its result: the ranks hold the same shard,
        bit for bit, after the first update.
        """
        return self.wrapper_reductions.get((rank, name)) or self._equal_copies.get((rank, name), frozenset([rank]))

    def stage(self, rank: int) -> frozenset[str]:
        """What tells pipeline stages apart. A part of a flat buffer covers only some of its stage's parameters."""
        records = self._ranks[rank]
        if any(shard.source not in ("plain", "dtensor", "master") for shard in records.parameters):
            return frozenset(name for model in records.all(ModelRecord) for name in model.modules)
        return frozenset(shard.name for shard in records.parameters)

    @cached_property
    def wrapper_reductions(self) -> dict[tuple[int, str], Group]:
        """By rank and parameter. Groups that share a rank, as under hybrid sharding, are one reduction."""
        by_name: dict[str, set[Group]] = defaultdict(set)
        for records in self._ranks.values():
            for record in records.all(ReductionRecord):
                ranks = frozenset(record.ranks)
                for name in record.parameters:
                    overlapping = {group for group in by_name[name] if group & ranks}
                    by_name[name] = by_name[name] - overlapping | {ranks.union(*overlapping)}
        return {(rank, name): group for name, groups in by_name.items() for group in groups for rank in group}

    @cached_property
    def _equal_copies(self) -> dict[tuple[int, str], Group]:
        holders = defaultdict(list)
        for rank, records in self._ranks.items():
            shards, steps = records.parameters, records.all(StepRecord)
            # Ranks with different slices of the master weights still have equal models.
            of_models = {n: found for n, found in _first_column(steps[:2][-1].model_weights).items() if found}
            for number, found in (_first_column(steps[0].checksums) | of_models).items():
                ranges = None if number in of_models else str(shards[number].ranges)
                holders[shards[number].name, ranges, found].append(rank)
        groups = ((name, frozenset(ranks)) for (name, _, _), ranks in holders.items())
        return {(rank, name): group for name, group in groups for rank in group}

    @cached_property
    def _trained(self) -> dict[int, list[str]]:
        """By rank, the parameters that had a gradient in the first step."""
        trained = {}
        for rank, records in self._ranks.items():
            shards = records.parameters
            trained[rank] = [shards[number].name for number in _first_column(records.all(StepRecord)[0].gradients)]
        return trained


def _first_column(table: ParameterTable | None) -> dict[int, float]:
    """By parameter number."""
    if table is None:
        return {}
    values = unpack(table.values, table.dtype)[:: table.width].tolist()
    return dict(zip(table.parameters or range(len(values)), values, strict=True))
