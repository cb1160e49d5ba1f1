"""The parameters that this rank's records speak of."""

import gc
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import nn
from torch.optim import Optimizer

from torchtitan_lite.compat.tensors import holds_no_values, is_dtensor, local_tensor
from torchtitan_lite.core.records import ModelRecord, ParameterShard, ParametersRecord
from torchtitan_lite.probe.context import ProbeContext
from torchtitan_lite.probe.fingerprints import Fingerprinter, Shard
from torchtitan_lite.probe.naming import Home, find_homes, named_parameters, saved_buffers


@dataclass(frozen=True, eq=False)
class Tracked:
    number: int
    """Its position among this rank's `parameters` records."""
    name: str
    tensor: torch.Tensor
    shard: Shard


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ParameterRegistry:
    def __init__(self, context: ProbeContext, fingerprinter: Fingerprinter) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.frozen: list[Tracked] = []
        self.by_name: dict[str, Tracked] = {}
        self._context = context
        self._fingerprinter = fingerprinter
        self._by_id: dict[int, Tracked] = {}
        self._homes: dict[int, Home] = {}
        self._homes_are_stale = True
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._numbers = count()

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        # An optimizer that steps inside backward does so while FSDP has swapped its parameters out of the model.
        if any(id(parameter) not in self._homes for parameter in parameters_of(optimizer)):
            self._homes.update(find_homes())
        self._homes_are_stale = True

    def optimized_ids(self) -> set[int]:
        return {id(parameter) for optimizer in self.optimizers for parameter in parameters_of(optimizer)}

    def buffers(self) -> dict[str, torch.Tensor]:
        """Those of the largest model that is trained."""
        largest = max(self._models, key=lambda model: sum(p.numel() for p in model.parameters()), default=None)
        buffers = saved_buffers(largest) if largest is not None else ()
        return {name: b for name, b in buffers if b.is_floating_point() and not b.is_sparse and not is_dtensor(b)}

    def track(self, tensors: Sequence[torch.Tensor]) -> list[Tracked]:
        if unknown := [tensor for tensor in tensors if id(tensor) not in self._by_id]:
            if self._homes_are_stale or any(id(tensor) not in self._homes for tensor in unknown):
                self._homes.update(find_homes())
                self._homes_are_stale = False
            self._register(unknown)
            self._adopt_models(unknown)
        return [self._by_id[id(tensor)] for tensor in tensors]

    def _adopt_models(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            home = self._homes.get(id(tensor))
            if home is None or (model := home.model()) is None or model in self._models:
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

    def _register(self, tensors: Sequence[torch.Tensor]) -> list[Tracked]:
        added = []
        for tensor in tensors:
            number = next(self._numbers)
            tracked = Tracked(number, self._free_name(tensor, number), tensor, self._fingerprinter.shard_of(tensor))
            self._by_id[id(tensor)] = self.by_name[tracked.name] = tracked
            added.append(tracked)
        if added:
            self._context.write(ParametersRecord([_describe(tracked) for tracked in added]))
        return added

    def _free_name(self, tensor: torch.Tensor, number: int) -> str:
        home = self._homes.get(id(tensor))
        name = home.path if home else f"parameter{number}"
        if name in self.by_name:
            self._forget_dropped_models()
        # Two live models, such as a generator and a discriminator, can both have a "0.weight".
        candidates = (name if copy == 1 else f"model{copy}.{name}" for copy in count(1))
        return next(candidate for candidate in candidates if candidate not in self.by_name)

    def _forget_dropped_models(self) -> None:
        gc.collect()
        for key, tracked in list(self._by_id.items()):
            home = self._homes.get(key)
            if home is not None and home.model() is None and key not in self.optimized_ids():
                del self._by_id[key], self.by_name[tracked.name]
        self.frozen = [tracked for tracked in self.frozen if id(tracked.tensor) in self._by_id]


def _describe(tracked: Tracked) -> ParameterShard:
    return ParameterShard(
        name=tracked.name,
        shape=tracked.shard.shape,
        ranges=tracked.shard.ranges,
        pieces=tracked.shard.pieces,
        dtype=str(tracked.tensor.dtype).removeprefix("torch."),
        device=local_tensor(tracked.tensor).device.type,
    )
