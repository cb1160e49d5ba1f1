"""Finds where the tensors that ranks split by hand lie in the model of one rank.

It runs in the one-rank job, which has the ranks' starting values and its own. Names are matched first: pipeline stages
and lists of experts may each count from 0. Then each tensor's pieces are placed, by a declaration, by equal values, or
by their shapes alone, which is a guess.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from os.path import commonprefix

import torch
from torch import Tensor

from torchtitan_lite.core.layouts import declared_for, earlier_stages
from torchtitan_lite.core.records import DeclaredLayout, GuessedSplit, ModelParallelRecord, Part, SplitsRecord

_INDEX = re.compile(r"(?<![^.])\d+(?=\.|$)")
_MOST_FUSED = 3


@dataclass(eq=False)
class RankTensor:
    """One parameter of one of the ranks."""

    rank: int
    name: str
    """In the rank's records."""
    path: str
    """In its own model."""
    first_call: float
    """When that model was first called."""
    shape: tuple[int, ...]
    declared: DeclaredLayout | None
    content: bytes | None
    """A hash of the values. None if DTensor or a flat buffer leaves the rank only a part of `shape`."""
    load: Callable[[], Tensor]

    @cached_property
    def is_constant(self) -> bool:
        return self.content is None or not bool(((values := self.load()) != values.flatten()[:1]).any())


@dataclass(frozen=True, eq=False)
class Piece:
    """What one rank holds of a tensor."""

    number: int
    """From 1."""
    dim: int
    indices: Tensor
    """Along `dim`, in the whole tensor."""
    size: int
    """Along `dim`, on the rank. What exceeds `indices` is padding."""

    @property
    def is_padded(self) -> bool:
        return self.size > len(self.indices)

    def shape_in(self, whole: Sequence[int]) -> tuple[int, ...]:
        return *whole[: self.dim], self.size, *whole[self.dim + 1 :]

    def cut(self, full: Tensor) -> Tensor:
        """With zeros for the padding."""
        values = full.detach().index_select(self.dim, self.indices.to(full.device))
        padding = [0, 0] * (full.ndim - 1 - self.dim) + [0, self.size - len(self.indices)]
        return torch.nn.functional.pad(values, padding) if padding[-1] else values


@dataclass
class Splits:
    names: dict[RankTensor, str] = field(default_factory=dict)
    """The one-rank name of each tensor that has one."""
    pieces: dict[RankTensor, Piece] = field(default_factory=dict)
    guesses: dict[str, GuessedSplit] = field(default_factory=dict)
    equal_shards: list[str] = field(default_factory=list)

    def record(self, held: Iterable[RankTensor], own: Iterable[str]) -> SplitsRecord:
        parts = []
        for tensor, name in self.names.items():
            if piece := self.pieces.get(tensor):
                parts.append(Part(tensor.rank, tensor.name, name, piece.number, piece.is_padded))
            elif name != tensor.name:
                parts.append(Part(tensor.rank, tensor.name, name))
        unplaced = sorted({t.name for t in held if t not in self.names} | set(own).difference(self.names.values()))
        return SplitsRecord(parts, list(self.guesses.values()), self.equal_shards, unplaced)


def find_splits(
    held: Sequence[RankTensor],
    layouts: Mapping[int, ModelParallelRecord],
    own: Mapping[str, Tensor],
    declared: Mapping[str, DeclaredLayout],
) -> Splits:
    """`own` has a tied parameter under each of its names, the usual one first. `declared` is the suite's, by glob."""
    paths = _renumber_stages(_as_wrapped_on_one_rank(held, own), layouts, own)
    holders: dict[tuple[str, ...], list[RankTensor]] = defaultdict(list)
    for tensor, targets in _targets(paths, own).items():
        holders[targets].append(tensor)
    placer = _Placer(own, declared, [group for layout in layouts.values() for group in layout.groups])
    placer.has_splits = any(t.shape != own[targets[0]].shape for targets, tensors in holders.items() for t in tensors)
    # A constant, such as a zero bias, shows nothing. It follows the other parameters.
    for targets, tensors in sorted(holders.items(), key=lambda item: len({t.content for t in item[1]}) == 1):
        placer.place(targets, sorted(tensors, key=lambda tensor: tensor.rank))
    placer.doubt_fused_projections()
    return placer.splits


# Names


def _lists(path: str) -> Iterator[tuple[str, int, str]]:
    """Each number in a path, with what comes before and after it."""
    return ((path[: found.start()], int(found[0]), path[found.end() :]) for found in _INDEX.finditer(path))


def _indices_by_list(paths: Iterable[str]) -> dict[str, list[int]]:
    found = defaultdict(set)
    for before, index, _ in (entry for path in paths for entry in _lists(path)):
        found[before].add(index)
    return {before: sorted(indices) for before, indices in found.items()}


def _as_wrapped_on_one_rank(held: Sequence[RankTensor], own: Mapping[str, Tensor]) -> Sequence[RankTensor]:
    """Either side may keep its whole model in a wrapper that the other lacks."""
    if held and own.keys().isdisjoint(tensor.path for tensor in held):
        both = [tensor.path for tensor in held], list(own)
        theirs, ours = (re.sub(r"[^.]*$", "", commonprefix(paths)) for paths in both)  # noqa: RUF071
        for tensor in held:
            tensor.path = ours + tensor.path.removeprefix(theirs)
    return held


def _renumber_stages(
    held: Sequence[RankTensor], layouts: Mapping[int, ModelParallelRecord], own: Mapping[str, Tensor]
) -> dict[RankTensor, str]:
    """A pipeline is a chain of ranks that each wait for the last one. Its layers are counted in the order of calls."""
    pipelines = defaultdict(list)
    for tensor in held:
        pipelines[[tensor.rank, *earlier_stages(tensor.rank, layouts)][-1]].append(tensor)
    paths: dict[RankTensor, str] = {}
    own_indices = _indices_by_list(own)
    for tensors in pipelines.values():
        is_pipeline = len({tensor.rank for tensor in tensors}) > 1
        paths |= {t: t.name if t.name in own else t.path for t in tensors}
        layers: dict[str, dict[tuple[float, int], list[tuple[RankTensor, str]]]] = defaultdict(dict)
        for tensor in tensors if is_pipeline else ():
            for before, index, after in list(_lists(tensor.path))[:1]:
                layers[before].setdefault((tensor.first_call, index), []).append((tensor, after))
        for before, by_layer in layers.items():
            wanted = own_indices.get(before, [])
            if len(by_layer) == len(wanted) and sorted(index for _, index in by_layer) != wanted:
                for layer, index in zip(sorted(by_layer), wanted, strict=True):
                    paths |= {tensor: f"{before}{index}{after}" for tensor, after in by_layer[layer]}
    return paths


def _targets(paths: Mapping[RankTensor, str], own: Mapping[str, Tensor]) -> dict[RankTensor, tuple[str, ...]]:
    """The one-rank parameters that a tensor may be. There are several where ranks share out a list of experts."""
    first_names = {id(tensor): name for name, tensor in reversed(list(own.items()))}
    seen, wanted = _indices_by_list(paths.values()), _indices_by_list(own)
    targets = {}
    for tensor, path in paths.items():
        names = [path]
        for before, index, after in _lists(path):
            count, indices = len(seen[before]), wanted.get(before, [])
            if len(indices) > count and len(indices) % count == 0 and seen[before] == indices[:count]:
                names = [f"{before}{other}{after}" for other in indices[indices.index(index) :: count]]
        if all(name in own for name in names):
            targets[tensor] = tuple(first_names[id(own[name])] for name in names)
    for tensor in paths.keys() - targets.keys():  # One rank may use a tied weight under one name only.
        if tied := [other for other in targets if _are_tied(tensor, other)]:
            targets[tensor] = targets[tied[0]]
    return targets


def _are_tied(first: RankTensor, second: RankTensor) -> bool:
    are_marked = all(tensor.declared and tensor.declared.is_tied for tensor in (first, second))
    are_equal = not first.is_constant and first.content == second.content
    return first.rank != second.rank and first.shape == second.shape and (are_marked or are_equal)


# Pieces


class _Placer:
    def __init__(
        self, own: Mapping[str, Tensor], declared: Mapping[str, DeclaredLayout], groups: Sequence[list[int]]
    ) -> None:
        self.splits, self.has_splits = Splits(), False
        self._own, self._declared, self._groups = own, declared, groups
        self._orders: list[tuple[str, dict[int, int]]] = []
        """For each split that unequal values showed: its module, and each rank's position in it."""
        self._by_values: dict[tuple[str, int], dict[int, Piece]] = {}
        """By module and whole size: each rank's piece, where the one-rank values showed it."""
        self._placed_lists: set[str] = set()
        """The modules whose place in a list of experts the values showed."""
        self._undeclared: dict[str, Piece] = {}

    def place(self, targets: Sequence[str], tensors: Sequence[RankTensor]) -> None:
        name, shape = targets[0], tuple(self._own[targets[0]].shape)
        declared = declared_for(name, self._declared) or tensors[0].declared
        if any(len(tensor.shape) != len(shape) for tensor in tensors):
            return
        dims = {dim for tensor in tensors for dim, size in enumerate(shape) if tensor.shape[dim] != size}
        told = declared.dim % len(shape) if declared and declared.dim is not None and shape else None
        if told is not None and self.has_splits and len({tensor.content for tensor in tensors}) > 1 and not targets[1:]:
            dims.add(told)  # With padding, a piece may be as large as the whole.
        if len(dims) > 1:
            return
        dim = dims.pop() if dims else None
        if dim is None and not targets[1:]:
            self.splits.names |= dict.fromkeys(tensors, name)
            return
        if not (declared and told == dim) and self._place_by_values(targets, tensors, dim):
            return
        sizes = [1 if dim is None else tensor.shape[dim] for tensor in tensors]
        whole = 1 if dim is None else shape[dim]
        order = self._order(name, tensors, len(targets), sizes, whole)
        count = (max(order.values(), default=0) + 1) // len(targets)
        by_position = {order[t.rank] % count: size for t, size in zip(tensors, sizes, strict=True) if count and order}
        local = [by_position[position] for position in sorted(by_position)]
        if len(local) != count or sum(local) < whole or (dim is None and count > 1) or not order:
            return
        indices = _indices(local, whole, declared.fused if declared and told == dim else [1])
        sibling = self._by_values.get((name.rpartition(".")[0], whole), {}) if not declared else {}
        for tensor in tensors:
            target, position = divmod(order[tensor.rank], count)
            self.splits.names[tensor] = targets[target]
            if dim is not None:
                like = sibling.get(tensor.rank)
                piece = Piece(position + 1, dim, indices[position], local[position])
                self.splits.pieces[tensor] = Piece(like.number, dim, like.indices, like.size) if like else piece
        if sum(local) > whole:
            self.splits.guesses[name] = GuessedSplit(name, dim, padded_size=sum(local))
        elif (
            not sibling
            and not (dim is None and name.rpartition(".")[0] in self._placed_lists)
            and not (declared and (told == dim if dim is not None else declared.is_expert))
        ):
            self.splits.guesses[name] = GuessedSplit(name, dim)
            self._undeclared |= {name: self.splits.pieces[tensors[0]]} if dim is not None else {}
        if len({tensor.content for tensor in tensors}) == 1 and not tensors[0].is_constant:
            self.splits.equal_shards.append(name)

    def _order(
        self, name: str, tensors: Sequence[RankTensor], lists: int, sizes: Sequence[int], whole: int
    ) -> dict[int, int]:
        """Each rank's position among the pieces. Ranks with one position hold copies."""
        module, ranks = name.rpartition(".")[0], sorted({tensor.rank for tensor in tensors})
        fewest = lists * math.ceil(whole / max(max(sizes), 1))
        by_content = {t.content: size for t, size in zip(tensors, sizes, strict=True)}
        contents, is_padded = list(by_content), whole % max(max(sizes), 1) or max(sizes) >= whole > 1
        is_uneven = sum(by_content.values()) == whole * lists
        if None not in contents and (is_uneven or len(contents) == fewest or (is_padded and len(contents) > fewest)):
            self._orders.append((module, {tensor.rank: contents.index(tensor.content) for tensor in tensors}))
            return self._orders[-1][1]
        for _, order in sorted(self._orders, key=lambda entry: entry[0] != module):
            if order.keys() >= set(ranks) and len({order[rank] for rank in ranks}) == fewest:
                return {rank: order[rank] for rank in ranks}
        in_groups = {rank: sorted(g).index(rank) for g in self._groups if len(g) == fewest for rank in g}
        if len(ranks) % fewest:
            return {}
        is_known = in_groups.keys() >= set(ranks)
        return {rank: in_groups[rank] if is_known else index % fewest for index, rank in enumerate(ranks)}

    def _place_by_values(self, targets: Sequence[str], tensors: Sequence[RankTensor], dim: int | None) -> bool:
        """A script that draws each whole tensor and keeps a part of it starts from the one-rank job's values."""
        like = self._own[targets[0]]
        places = {
            row: (name, index) for name in targets for index, row in enumerate(_rows(self._own[name], dim, like.dtype))
        }
        if len(places) < len(targets) * (1 if dim is None else like.shape[dim]) or any(t.is_constant for t in tensors):
            return False
        found = {t: tuple(map(places.get, _rows(t.load(), dim, like.dtype))) for t in tensors}
        distinct = list(dict.fromkeys(found.values()))
        taken = [place for part in distinct for place in part if place]
        if not len(places) == len(taken) == len(set(taken)) == sum(map(len, distinct)):
            return False
        module = targets[0].rpartition(".")[0]
        self._placed_lists.add(module)
        for tensor, part in found.items():
            names, indices = zip(*filter(None, part), strict=True)
            self.splits.names[tensor] = names[0]
            if dim is not None:
                piece = Piece(distinct.index(part) + 1, dim, torch.tensor(indices, device="cpu"), len(indices))
                self._by_values.setdefault((module, like.shape[dim]), {})[tensor.rank] = piece
                self.splits.pieces[tensor] = self._undeclared[names[0]] = piece
        firsts = sorted(distinct, key=lambda part: (targets.index(part[0][0]), part[0][1]) if part[0] else (0, 0))
        self._orders.append((module, {tensor.rank: firsts.index(part) for tensor, part in found.items()}))
        return True

    def doubt_fused_projections(self) -> None:
        """A rank may read its consecutive rows as a part of each of several projections. Values do not show that.

        Such a weight has more rows than the projection that follows it has columns.
        """
        sizes = {name: self._own[name].shape[piece.dim] for name, piece in self._undeclared.items()}
        columns = {_block(name): sizes[name] for name, piece in self._undeclared.items() if piece.dim == 1}
        for name, piece in self._undeclared.items():
            ratio = sizes[name] / columns.get(_block(name), math.inf)
            if piece.dim == 0 and 1 < ratio <= _MOST_FUSED and bool((piece.indices.diff() == 1).all()):
                known = self.splits.guesses.get(name, GuessedSplit(name, 0))
                self.splits.guesses[name] = GuessedSplit(name, 0, math.ceil(ratio), known.padded_size)


def _block(name: str) -> str:
    """The module around a parameter's layer."""
    return ".".join(name.split(".")[: -2 if name.endswith((".weight", ".bias")) else -1])


def _rows(values: Tensor, dim: int | None, dtype: torch.dtype) -> list[int]:
    """A hash of each slice along `dim`, or one of the whole tensor."""
    values = values.detach().to("cpu", dtype)
    rows = values.reshape(1, -1) if dim is None else values.movedim(dim, 0).reshape(values.size(dim), -1)
    return [hash(row.tobytes()) for row in rows.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()]


def _indices(sizes: Sequence[int], whole: int, fused: Sequence[int]) -> list[Tensor]:
    """For pieces of these sizes, in order. Each has its share of every fused projection."""
    everything = torch.arange(sum(sizes), device="cpu")
    if any(size * part % sum(fused) for size in sizes for part in fused):
        fused = [1]
    ends = [sum(sizes) * part // sum(fused) for part in accumulate(fused)]
    projections = everything.tensor_split(ends[:-1])
    shares = [one.split([size * len(one) // sum(sizes) for size in sizes]) for one in projections]
    pieces = [torch.cat(parts) for parts in zip(*shares, strict=True)]
    return [piece[piece < whole] for piece in pieces]
