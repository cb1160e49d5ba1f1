"""Turns a tensor that an optimizer updates into the model's own parameters, whichever way they are sharded.

A plain tensor or a DTensor is one parameter. A flat buffer of FSDP1 or DeepSpeed ZeRO holds slices of many. A script's
own master weights may be either.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from torchtitan_lite.compat import c10d, flat_parameters
from torchtitan_lite.compat.flat_parameters import FlatSlice
from torchtitan_lite.compat.tensors import is_dtensor
from torchtitan_lite.probe.context import Unreadable
from torchtitan_lite.probe.masters import MasterSlice, find_masters
from torchtitan_lite.probe.names import ParameterOwner, find_owners, named_modules
from torchtitan_lite.probe.splits import Piece
from torchtitan_lite.probe.tensors import Shard, dense_values, flat_shard, gradient_of, shard_of


@dataclass(frozen=True, eq=False)
class LocalParameter:
    """This rank's part of one of the model's parameters."""

    source: str
    owner: ParameterOwner | None
    tensor: torch.Tensor
    """What the optimizer holds."""
    shard: Shard
    offset: int | None = None
    """Where the values start, if `tensor` is a flat buffer."""
    original: torch.Tensor | None = None
    """The model's parameter, if the optimizer holds a master copy."""
    groups: Sequence[list[int]] = ()
    """For a slice of a flat buffer: the ranks of each group that reduces the gradient."""
    master: MasterSlice | None = None
    """For a script's own master weights: the part of `original` that they stand for."""
    slot: tuple[int, str] | None = None
    """Under FSDP1, which may leave the model no such tensor: the id of the parameter's module, and its name there."""
    piece: Piece | None = None
    """In a one-rank job, what one of the ranks held. `shard` then describes that rank's tensor."""

    @property
    def in_model(self) -> torch.Tensor:
        return self.tensor if self.original is None else self.original

    def values(self) -> torch.Tensor:
        return self._part(self.tensor)

    def gradient(self) -> torch.Tensor:
        gradient = gradient_of(self.tensor)
        assert gradient is not None
        return self._part(gradient)

    def _part(self, tensor: torch.Tensor) -> torch.Tensor:
        shape = self.in_model.shape if self.piece else (self.shard.size,)
        if self.offset is not None:
            tensor = dense_values(tensor).detach().reshape(-1)[self.offset : self.offset + math.prod(shape)]
        return self.piece.cut(dense_values(tensor).view(shape)) if self.piece else tensor


class Placements:
    def __init__(self) -> None:
        self.owners: dict[int, ParameterOwner] = {}
        """By id: a reference would keep a dropped model in memory, and `swap_tensors` refuses weak references."""
        self.roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.fsdp_groups: weakref.WeakSet[Any] = weakref.WeakSet()
        self.zero_slices: dict[int, list[tuple[str, torch.Tensor, FlatSlice]]] = defaultdict(list)
        """By the id of a flat buffer: the source's name, the model's parameter, and its slice."""
        self.masters: dict[int, list[MasterSlice]] = {}
        """By the id of a script's own master weights."""
        self.pieces: dict[int, list[Piece]] = {}
        """In a one-rank job, by a parameter's id: how the ranks split it by hand."""
        self._providers = [self._from_zero, self._from_masters, self._from_fsdp1, self._from_tensor]

    def find_owners(self) -> None:
        roots, owners = find_owners()
        self.roots = weakref.WeakValueDictionary({id(root): root for root in roots})
        self.owners.update(owners)

    def add_zero_optimizer(self, optimizer: Any) -> None:
        source = f"zero{flat_parameters.zero_stage(optimizer)}"
        for parameter, found in flat_parameters.zero_slices(optimizer):
            self.zero_slices[id(found.buffer)].append((source, parameter, found))

    def model_tensors(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """The tensors of a model that this one stands for."""
        originals = [parameter for _, parameter, _ in self.zero_slices.get(id(tensor), ())]
        return originals or [part.parameter for part in self.masters.get(id(tensor), ())] or [tensor]

    def find_masters(self, held: Sequence[torch.Tensor], models: Sequence[nn.Module]) -> dict[int, list[MasterSlice]]:
        """Of the tensors that optimizers hold, those that belong to no model and stand for a model's parameters."""
        known = self.owners.keys() | self.zero_slices.keys() | self.masters.keys()
        taken = {id(own) for tensor in held for own in self.model_tensors(tensor)}
        free = {id(p): p for model in models for p in nn.Module.parameters(model) if p.requires_grad}
        outside = {id(tensor): tensor for tensor in held if id(tensor) not in known}
        return find_masters(outside.values(), (p for key, p in free.items() if key not in taken)) if outside else {}

    def without_master(self, parameter: torch.Tensor) -> LocalParameter:
        """A parameter of the model whose master weights are all on other ranks."""
        shard = flat_shard(tuple(parameter.shape), range(0), 1)
        return LocalParameter("master", self.owners.get(id(parameter)), parameter, shard, 0, parameter)

    def split(self, tensor: torch.Tensor) -> list[LocalParameter]:
        """From the first provider that knows the tensor. Raises `Unreadable`."""
        parts = next(parts for provider in self._providers if (parts := provider(tensor)))
        return [piece for part in parts for piece in self._in_pieces(part)]

    def _in_pieces(self, part: LocalParameter) -> list[LocalParameter]:
        """The ranks had fingerprinted their pieces before anyone knew where those lie, so one rank reads the same."""
        if part.shard.is_flat or not (pieces := self.pieces.get(id(part.in_model))):
            return [part]
        shapes = [piece.shape_in(part.shard.shape) for piece in pieces]
        shards = [flat_shard(shape, range(math.prod(shape)), 1) for shape in shapes]
        return [replace(part, shard=s, original=part.in_model, piece=p) for s, p in zip(shards, pieces, strict=True)]

    def wrapper_groups(self) -> dict[int, list[list[int]]]:
        """By a parameter's id: the ranks of each group over which DDP or FSDP2 reduces its gradient."""
        modules = (module for root in list(self.roots.values()) for module in nn.Module.modules(root))
        wrappers = [module for module in modules if isinstance(module, nn.parallel.DistributedDataParallel)]
        reductions = [*map(c10d.ddp_reduction, wrappers), *map(c10d.fsdp_reduction, self.fsdp_groups)]
        return {id(parameter): _ranks(groups) for found in reductions for parameter, groups in found}

    def _from_zero(self, tensor: torch.Tensor) -> list[LocalParameter]:
        slices = self.zero_slices.get(id(tensor), [])
        if not slices and (frozen := flat_parameters.zero3_frozen_slice(tensor)):
            slices = [("zero3", tensor, frozen)]
        return [_sliced(source, self.owners.get(id(own)), found, own) for source, own, found in slices]

    def _from_masters(self, tensor: torch.Tensor) -> list[LocalParameter]:
        parts = []
        for part in self.masters.get(id(tensor), ()):
            own = part.parameter
            shard = shard_of(own) if is_dtensor(own) else flat_shard(tuple(own.shape), part.elements, 1)
            parts.append(LocalParameter("master", self.owners.get(id(own)), tensor, shard, part.offset, own, (), part))
        return parts

    def _from_fsdp1(self, tensor: torch.Tensor) -> list[LocalParameter]:
        owner = self.owners.get(id(tensor))
        if not flat_parameters.is_fsdp1_flattened(tensor) or owner is None or (model := owner.model()) is None:
            return []
        modules = list(named_modules(model))
        prefixes = {id(module): prefix for prefix, module in reversed(modules)}
        parts = []
        for wrapper in nn.Module.modules(model):  # Each once: Lightning's Fabric holds a model under two names.
            for module, name, found in flat_parameters.fsdp1_slices(wrapper, tensor):
                if found is None:
                    raise Unreadable("fsdp1_with_tensor_parallel")
                part = _sliced("fsdp1", ParameterOwner(prefixes[id(module)] + name, owner.model), found)
                parts.append(replace(part, slot=(id(module), name)))
        return parts

    def _from_tensor(self, tensor: torch.Tensor) -> list[LocalParameter]:
        source = "dtensor" if is_dtensor(tensor) else "plain"
        return [LocalParameter(source, self.owners.get(id(tensor)), tensor, shard_of(tensor))]


def _sliced(
    source: str, owner: ParameterOwner | None, found: FlatSlice, original: torch.Tensor | None = None
) -> LocalParameter:
    shard = flat_shard(found.shape, found.elements, found.pieces)
    return LocalParameter(source, owner, found.buffer, shard, found.offset, original, _ranks(found.groups))


def _ranks(groups: Sequence[Any]) -> list[list[int]]:
    """No reference to a group is kept, so that the program can free it."""
    return [ranks for group in groups if (ranks := c10d.members(group))]
