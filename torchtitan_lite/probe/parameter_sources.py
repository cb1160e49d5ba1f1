"""Turns a tensor that an optimizer updates into the model's own parameters, whichever way they are sharded.

A plain tensor or a DTensor is one parameter. A flat buffer of FSDP1 or DeepSpeed ZeRO holds slices of many.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchtitan_lite.compat import flat_parameters
from torchtitan_lite.compat.flat_parameters import FlatSlice
from torchtitan_lite.compat.tensors import is_dtensor
from torchtitan_lite.compat.training_loop import WRAPPER_CHILDREN
from torchtitan_lite.probe.context import Unreadable
from torchtitan_lite.probe.fingerprints import Fingerprinter, Shard, dense_values, gradient_of


@dataclass(frozen=True)
class ParameterOwner:
    """The root model that holds a parameter, and the parameter's path in it."""

    path: str
    model: "weakref.ref[nn.Module]"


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

    def values(self) -> torch.Tensor:
        return self._part(self.tensor)

    def gradient(self) -> torch.Tensor:
        gradient = gradient_of(self.tensor)
        assert gradient is not None
        return self._part(gradient)

    def _part(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.offset is None:
            return tensor
        return dense_values(tensor).detach().reshape(-1)[self.offset : self.offset + self.shard.size]


def root_modules() -> list[nn.Module]:
    # The garbage collector finds copies and unpickled models too, which no registration hook sees.
    modules = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in nn.Module.children(module)}
    return [module for module in modules if id(module) not in children]


def named_modules(module: nn.Module, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Each module with the prefix of its parameters' names, which leaves out wrappers."""
    yield prefix, module
    children, above = list(module.named_children()), (*above, id(module))
    for name, child in children:
        if id(child) not in above:  # A module may refer to its parent.
            is_wrapped = name in WRAPPER_CHILDREN or (name == "module" and _only_wraps(module, child))
            yield from named_modules(child, prefix if is_wrapped else f"{prefix}{name}.", above)


def named_parameters(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Like the module's own method, but without wrappers' names. A tied parameter comes once for each name."""
    for prefix, module in named_modules(model):
        for name, parameter in nn.Module.named_parameters(module, recurse=False):
            yield prefix + name, parameter


def _only_wraps(module: nn.Module, child: nn.Module) -> bool:
    """As DDP, DeepSpeed's engine and most hand-written wrappers do."""
    others = (nn.Module.parameters(other) for other in module.children() if other is not child)
    return not any(True for held in (nn.Module.parameters(module, recurse=False), *others) for _ in held)


class ParameterSources:
    def __init__(self, fingerprinter: Fingerprinter) -> None:
        self.owners: dict[int, ParameterOwner] = {}
        """By id: a reference would keep a dropped model in memory, and `swap_tensors` refuses weak references."""
        self.roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.zero_slices: dict[int, list[tuple[str, torch.Tensor, FlatSlice]]] = defaultdict(list)
        """By the id of a flat buffer: the source's name, the model's parameter, and its slice."""
        self._fingerprinter = fingerprinter

    def find_owners(self) -> None:
        """A parameter belongs to the largest live model that holds it."""
        models = [(model, list(named_parameters(model))) for model in root_modules()]
        self.roots = weakref.WeakValueDictionary({id(model): model for model, parameters in models if parameters})
        owners: dict[int, ParameterOwner] = {}
        for model, parameters in sorted(models, key=lambda entry: -len(entry[1])):
            for path, parameter in parameters:
                owners.setdefault(id(parameter), ParameterOwner(path, weakref.ref(model)))
        self.owners.update(owners)

    def add_zero_optimizer(self, optimizer: Any) -> None:
        source = f"zero{flat_parameters.zero_stage(optimizer)}"
        for parameter, found in flat_parameters.zero_slices(optimizer):
            self.zero_slices[id(found.buffer)].append((source, parameter, found))

    def model_tensors(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """The tensors of a model that this one stands for."""
        return [parameter for _, parameter, _ in self.zero_slices.get(id(tensor), ())] or [tensor]

    def split(self, tensor: torch.Tensor) -> list[LocalParameter]:
        """Raises `Unreadable`."""
        return self._from_zero(tensor) or self._from_fsdp1(tensor) or [self._whole(tensor)]

    def _whole(self, tensor: torch.Tensor) -> LocalParameter:
        source = "dtensor" if is_dtensor(tensor) else "plain"
        return LocalParameter(source, self.owners.get(id(tensor)), tensor, self._fingerprinter.shard_of(tensor))

    def _from_zero(self, tensor: torch.Tensor) -> list[LocalParameter]:
        slices = self.zero_slices.get(id(tensor), [])
        if not slices and (frozen := flat_parameters.zero3_frozen_slice(tensor)):
            slices = [("zero3", tensor, frozen)]
        return [self._sliced(source, self.owners.get(id(own)), found, own) for source, own, found in slices]

    def _from_fsdp1(self, tensor: torch.Tensor) -> list[LocalParameter]:
        owner = self.owners.get(id(tensor))
        if not flat_parameters.is_fsdp1_flattened(tensor) or owner is None or (model := owner.model()) is None:
            return []
        modules = list(named_modules(model))
        prefixes = {id(module): prefix for prefix, module in reversed(modules)}
        parts = []
        for _, wrapper in modules:
            for module, name, found in flat_parameters.fsdp1_slices(wrapper, tensor):
                if found is None:
                    raise Unreadable("it is sharded by both FSDP1 and tensor parallelism")
                parts.append(self._sliced("fsdp1", ParameterOwner(prefixes[id(module)] + name, owner.model), found))
        return parts

    def _sliced(
        self, source: str, owner: ParameterOwner | None, found: FlatSlice, original: torch.Tensor | None = None
    ) -> LocalParameter:
        shard = self._fingerprinter.flat_shard(found.shape, found.elements, found.pieces)
        return LocalParameter(source, owner, found.buffer, shard, found.offset, original)
