"""Finds the models behind the optimizers, and gives their parameters names that no wrapper changes."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import nn
from torch.optim import Optimizer

from torchtitan_lite.compat.tensors import holds_no_values, is_dtensor, local_tensor
from torchtitan_lite.compat.training_loop import WRAPPER_CHILDREN, is_persistent
from torchtitan_lite.core.records import ModelRecord, ParameterShard, ParametersRecord
from torchtitan_lite.probe.context import ProbeContext
from torchtitan_lite.probe.fingerprints import Fingerprinter, Shard

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass(frozen=True)
class ParameterOwner:
    """The root model that holds a parameter, and the parameter's path in it."""

    path: str
    model: "weakref.ref[nn.Module]"


def find_owners() -> dict[int, ParameterOwner]:
    """By a parameter's id, the largest live model that holds it.

    Keys are ids: a reference would keep a dropped model in memory, and `swap_tensors` refuses weak references.
    """
    # The garbage collector finds copies and unpickled models too, which no registration hook sees.
    modules = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    models = [(module, list(named_parameters(module))) for module in modules if id(module) not in children]
    owners: dict[int, ParameterOwner] = {}
    for model, parameters in sorted(models, key=lambda entry: -len(entry[1])):
        for path, parameter in parameters:
            owners.setdefault(id(parameter), ParameterOwner(path, weakref.ref(model)))
    return owners


def named_parameters(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Like the module's own method, but without wrappers' names. A tied parameter comes once for each name."""
    for prefix, module in named_modules(model):
        for name, parameter in nn.Module.named_parameters(module, recurse=False):
            yield prefix + name, parameter


def saved_buffers(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The buffers that belong in a checkpoint, such as a batch norm's running mean."""
    for prefix, module in named_modules(model):
        for name, buffer in nn.Module.named_buffers(module, recurse=False):
            if is_persistent(module, name):
                yield prefix + name, buffer


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in module.named_children():
        is_wrapped = name in WRAPPER_CHILDREN or (name == "module" and isinstance(module, _DATA_PARALLEL))
        yield from named_modules(child, prefix if is_wrapped else f"{prefix}{name}.")


@dataclass(frozen=True, eq=False)
class TrackedParameter:
    number: int
    """The parameter's position among this rank's `parameters` records."""
    name: str
    tensor: torch.Tensor
    shard: Shard


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ParameterRegistry:
    def __init__(self, context: ProbeContext, fingerprinter: Fingerprinter) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.frozen: list[TrackedParameter] = []
        self.by_name: dict[str, TrackedParameter] = {}
        self._context = context
        self._fingerprinter = fingerprinter
        self._by_id: dict[int, TrackedParameter] = {}
        self._owners: dict[int, ParameterOwner] = {}
        self._owners_are_stale = True
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._numbers = count()

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        # An optimizer that steps inside backward does so while FSDP has swapped its parameters out of the model.
        if any(id(parameter) not in self._owners for parameter in parameters_of(optimizer)):
            self._owners.update(find_owners())
        self._owners_are_stale = True

    def optimized_ids(self) -> set[int]:
        return {id(parameter) for optimizer in self.optimizers for parameter in parameters_of(optimizer)}

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The name that records use for a parameter. None if no optimizer or known model holds it."""
        if tracked := self._by_id.get(id(tensor)):
            return tracked.name
        owner = self._owners.get(id(tensor))
        return owner.path if owner else None

    def models(self) -> list[nn.Module]:
        """The root modules whose parameters are in an optimizer.

        A wrapper that is added after the last optimizer was created becomes the root at the first update.
        """
        owners = (self._owners.get(id(p)) for optimizer in self.optimizers for p in parameters_of(optimizer))
        models = {id(model): model for owner in owners if owner and (model := owner.model()) is not None}
        return list(models.values())

    def buffers(self) -> dict[str, torch.Tensor]:
        """The saved buffers of the largest trained model."""
        largest = max(self._models, key=lambda model: sum(p.numel() for p in model.parameters()), default=None)
        buffers = saved_buffers(largest) if largest is not None else ()
        return {name: b for name, b in buffers if b.is_floating_point() and not b.is_sparse and not is_dtensor(b)}

    def track(self, tensors: Sequence[torch.Tensor]) -> list[TrackedParameter]:
        if unknown := [tensor for tensor in tensors if id(tensor) not in self._by_id]:
            if self._owners_are_stale or any(id(tensor) not in self._owners for tensor in unknown):
                self._owners.update(find_owners())
                self._owners_are_stale = False
            self._register(unknown)
            self._adopt_models(unknown)
        return [self._by_id[id(tensor)] for tensor in tensors]

    def _adopt_models(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            owner = self._owners.get(id(tensor))
            if owner is None or (model := owner.model()) is None or model in self._models:
                continue
            self._models.add(model)
            classes = {type(module) for module in model.modules()}
            taken = self.optimized_ids() | self._by_id.keys()
            rest = {name: parameter for name, parameter in named_parameters(model) if id(parameter) not in taken}
            record = ModelRecord(
                modules=sorted(f"{kind.__module__}.{kind.__name__}" for kind in classes),
                not_in_an_optimizer=[name for name, parameter in rest.items() if parameter.requires_grad],
            )
            self._context.write(record)
            frozen = {id(parameter): parameter for parameter in rest.values() if not parameter.requires_grad}
            self.frozen += self._register([tensor for tensor in frozen.values() if not holds_no_values(tensor)])

    def _register(self, tensors: Sequence[torch.Tensor]) -> list[TrackedParameter]:
        added = []
        for tensor in tensors:
            number = next(self._numbers)
            tracked = TrackedParameter(
                number, self._free_name(tensor, number), tensor, self._fingerprinter.shard_of(tensor)
            )
            self._by_id[id(tensor)] = self.by_name[tracked.name] = tracked
            added.append(tracked)
        if added:
            self._context.write(ParametersRecord([_describe(tracked) for tracked in added]))
        return added

    def _free_name(self, tensor: torch.Tensor, number: int) -> str:
        owner = self._owners.get(id(tensor))
        name = owner.path if owner else f"parameter{number}"
        if name in self.by_name:
            self._forget_dropped_models()
        # Two live models, such as a generator and a discriminator, can both have a "0.weight".
        candidates = (name if copy == 1 else f"model{copy}.{name}" for copy in count(1))
        return next(candidate for candidate in candidates if candidate not in self.by_name)

    def _forget_dropped_models(self) -> None:
        gc.collect()
        for key, tracked in list(self._by_id.items()):
            owner = self._owners.get(key)
            if owner is not None and owner.model() is None and key not in self.optimized_ids():
                del self._by_id[key], self.by_name[tracked.name]
        self.frozen = [tracked for tracked in self.frozen if id(tracked.tensor) in self._by_id]


def _describe(tracked: TrackedParameter) -> ParameterShard:
    return ParameterShard(
        name=tracked.name,
        shape=tracked.shard.shape,
        ranges=tracked.shard.ranges,
        pieces=tracked.shard.pieces,
        dtype=str(tracked.tensor.dtype).removeprefix("torch."),
        device=local_tensor(tracked.tensor).device.type,
    )
