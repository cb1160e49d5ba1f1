"""The parameters that this rank's records refer to, under names that no wrapper changes."""

import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchtitan_lite.compat.megatron import declared_layout
from torchtitan_lite.compat.tensors import holds_no_values, local_tensor
from torchtitan_lite.compat.training_loop import data_parallel_wrapper
from torchtitan_lite.core.records import (
    ModelRecord,
    ParameterShard,
    ParametersRecord,
    ReductionRecord,
    StaleParametersRecord,
    StepRecord,
)
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext, Unreadable
from torchtitan_lite.probe.masters import MasterSlice
from torchtitan_lite.probe.names import free_name, named_parameters, unique_parameters
from torchtitan_lite.probe.placements import LocalParameter, Placements
from torchtitan_lite.probe.splits import Piece
from torchtitan_lite.probe.step import Step
from torchtitan_lite.probe.tensors import Shard


@dataclass(frozen=True, eq=False, kw_only=True)
class TrackedParameter(LocalParameter):
    number: int
    """The parameter's position among this rank's `parameters` records."""
    name: str


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ParameterRegistry(Instrument):
    subject = "parameters"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        context.parameters = self
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.by_name: dict[str, TrackedParameter] = {}
        self.placements = Placements()
        self.adopted_models: list[weakref.ref[nn.Module]] = []
        """The root modules that have taken a step, in that order."""
        self._frozen: list[torch.Tensor] = []
        self._by_id: dict[int, list[TrackedParameter]] = {}
        self._owners = self.placements.owners
        self._owners_are_stale = True
        self._numbers = count()
        self._model_names: dict[int, str] = {}
        """By id, the names of the parameters of models that have master weights."""
        self.without_master: list[TrackedParameter] = []
        """Those of them that no optimizer of this rank has a part of."""

    def on_new_fsdp_group(self, original: Original, group: Any, *args: Any, **kwargs: Any) -> None:
        original(group, *args, **kwargs)
        self.placements.fsdp_groups.add(group)

    def on_new_zero_optimizer(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self.guard():
            self.placements.add_zero_optimizer(optimizer)

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        # An optimizer that steps inside backward does so while FSDP has swapped its parameters out of the model.
        if any(id(parameter) not in self._owners for parameter in parameters_of(optimizer)):
            self.placements.find_owners()
        self._owners_are_stale = True

    def held_ids(self) -> set[int]:
        """The tensors that optimizers update. DeepSpeed hands its optimizer one buffer at a time."""
        return set(map(id, self.held())) | self.placements.zero_slices.keys()

    def optimized_ids(self) -> set[int]:
        """`held_ids`, and the model's parameters that they stand for."""
        originals = {id(parameter) for slices in self.placements.zero_slices.values() for _, parameter, _ in slices}
        return self.held_ids() | originals | self._model_names.keys()

    def held(self) -> list[torch.Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    def called_models(self) -> list[nn.Module]:
        """The root modules that the first step has called so far, in that order, and then the others."""
        first_call = self.context.layout.first_call
        return sorted(
            self.placements.roots.values(), key=lambda root: (first_call(root), list(unique_parameters(root)))
        )

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The name that records use for a parameter. None if no optimizer or known model holds it."""
        if len(tracked := self._by_id.get(id(tensor), [])) == 1:
            return tracked[0].name
        owner = self._owners.get(id(tensor))
        return self._model_names.get(id(tensor)) or (owner.path if owner else None)

    def prefix_of(self, module: nn.Module) -> str | None:
        """What records put before a path in this module. None if they name none of its parameters."""
        names = [(path, name) for path, parameter in named_parameters(module) if (name := self.name_of(parameter))]
        # A tied parameter may have its other name.
        prefixes = (name.removesuffix(path) for path, name in names if f".{name}".endswith(f".{path}"))
        return next(prefixes, "") if names else None

    def models(self) -> list[nn.Module]:
        """The root modules whose parameters are in an optimizer.

        A wrapper that is added after the last optimizer was created becomes the root at the first update.
        """
        optimized = self.optimized_ids()
        owners = (owner for key, owner in self._owners.items() if key in optimized)
        return list({id(model): model for owner in owners if (model := owner.model()) is not None}.values())

    @property
    def frozen(self) -> list[TrackedParameter]:
        """The trained models' parameters that required no gradient at the first step."""
        return self.track(self._frozen)

    def track(self, tensors: Sequence[torch.Tensor]) -> list[TrackedParameter]:
        """The parameters that these tensors hold. One that has no shape yet, or cannot be read, is left out."""
        if new := list({id(tensor): tensor for tensor in tensors if self._is_new(tensor)}.values()):
            unseen = [tensor for tensor in new if id(tensor) not in self._by_id]
            if self._owners_are_stale or not self._owners.keys() >= set(map(id, self._in_models(unseen))):
                self.placements.find_owners()
                self._owners_are_stale = False
            if not self._owners.keys() >= set(map(id, self._in_models(unseen))):
                self._link_masters()
            in_models = self._in_models(unseen)
            self._register(new)
            self._adopt_models(in_models)
            self._record_stale(new)
        return [tracked for tensor in tensors for tracked in self._by_id.get(id(tensor), ())]

    def read_in_pieces(self, pieces: dict[int, list[Piece]]) -> None:
        """By a parameter's id. Those that are known already get new numbers."""
        self.placements.pieces = pieces
        self._register([own[0].tensor for own in self._by_id.values() if any(id(t.in_model) in pieces for t in own)])

    def _in_models(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [own for tensor in tensors for own in self.placements.model_tensors(tensor)]

    def find_masters(self) -> dict[int, list[MasterSlice]]:
        """Among the optimizers' tensors that have no name yet. Their gradients, once there, settle any doubt."""
        held = [tensor for tensor in self.held() if id(tensor) in self._owners or id(tensor) not in self._by_id]
        return self.placements.find_masters(held, self.called_models())

    def models_with_masters(self, masters: Mapping[int, Sequence[MasterSlice]]) -> list[nn.Module]:
        """A rank may hold no slice of a model that it calls."""
        linked = {id(part.parameter) for slices in masters.values() for part in slices}
        return [
            model
            for model in (self.called_models() if linked else ())
            if self.context.layout.first_call(model) < math.inf or linked & set(map(id, nn.Module.parameters(model)))
        ]

    def name_parameters(self, models: Iterable[nn.Module]) -> None:
        """Every rank names all of these models' parameters, whichever slices it holds, so that the names agree."""
        names = {*self._model_names.values(), *self.by_name}
        for parameter in (p for model in models for p in nn.Module.parameters(model) if p.requires_grad):
            if id(parameter) not in self._by_id and id(parameter) not in self._model_names:
                self._model_names[id(parameter)] = free_name(self._owners[id(parameter)].path, names.__contains__)
                names.add(self._model_names[id(parameter)])

    def _link_masters(self) -> None:
        self.placements.masters |= (masters := self.find_masters())
        self.name_parameters(models := self.models_with_masters(masters))
        taken = {*map(id, self._in_models(self.held())), *(id(entry.tensor) for entry in self.without_master)}
        rest = {id(p): p for model in models for p in nn.Module.parameters(model) if id(p) in self._model_names}
        self.without_master += self._add(
            self.placements.without_master(p) for key, p in rest.items() if key not in taken
        )

    def _is_new(self, tensor: torch.Tensor) -> bool:
        """A parameter that was resized in place gets a new number."""
        if (known := self._by_id.get(id(tensor))) is None:
            return not nn.parameter.is_lazy(tensor)
        return bool(known) and known[0].offset is None and not known[0].piece and tensor.shape != known[0].shard.shape

    def _adopt_models(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            owner = self._owners.get(id(tensor))
            if owner is None or (model := owner.model()) is None or any(m() is model for m in self.adopted_models):
                continue
            self.adopted_models.append(owner.model)
            classes = {type(module) for module in model.modules()}
            taken = self.optimized_ids() | self._by_id.keys()
            rest = {name: parameter for name, parameter in named_parameters(model) if id(parameter) not in taken}
            record = ModelRecord(
                modules=sorted(f"{kind.__module__}.{kind.__name__}" for kind in classes),
                not_in_an_optimizer=[name for name, parameter in rest.items() if parameter.requires_grad],
                wrappers=sorted(set(filter(None, map(data_parallel_wrapper, classes)))),
            )
            self.context.write(record)
            frozen = {id(p): p for p in rest.values() if not p.requires_grad and not holds_no_values(p)}
            self._frozen += frozen.values()
            self._register([tensor for tensor in frozen.values() if self._is_new(tensor)])

    def _record_stale(self, tensors: Sequence[torch.Tensor]) -> None:
        """The model replaced these tensors after the optimizer was made, and the gradients go to the new ones."""
        idle = [tensor for tensor in tensors if tensor.requires_grad and tensor.grad is None]
        owners = [owner for tensor in idle if (owner := self._owners.get(id(tensor)))]
        models = [model for reference in self.adopted_models if owners and (model := reference()) is not None]
        optimized, paths = self.optimized_ids(), {owner.path for owner in owners}
        current = (entry for model in models for entry in named_parameters(model))
        if names := [name for name, p in current if name in paths and id(p) not in optimized and p.grad is not None]:
            self.context.write(StaleParametersRecord(names))

    def _register(self, tensors: Sequence[torch.Tensor]) -> None:
        parts: list[tuple[torch.Tensor, LocalParameter]] = []
        for tensor in tensors:
            for resized in self._by_id.pop(id(tensor), ()):
                self.by_name.pop(resized.name, None)
            self._by_id[id(tensor)] = []
            try:
                parts += [(tensor, part) for part in self.placements.split(tensor)]
            except Unreadable as error:
                self.context.not_recorded(self.name_of(tensor) or "a parameter", [StepRecord], error.reason)
        for (tensor, _), tracked in zip(parts, self._add(part for _, part in parts), strict=True):
            self._by_id[id(tensor)].append(tracked)

    def _add(self, parts: Iterable[LocalParameter]) -> list[TrackedParameter]:
        added: list[TrackedParameter] = []
        for part in parts:
            number = next(self._numbers)
            is_next_piece = part.piece and added and added[-1].in_model is part.in_model
            name = added[-1].name if is_next_piece else self._model_names.get(id(part.in_model))
            name = name or self._free_name(part.owner.path if part.owner else f"parameter{number}")
            self.by_name[name] = TrackedParameter(**vars(part), number=number, name=name)
            added.append(self.by_name[name])
        if added:
            self.context.write(ParametersRecord(list(map(_describe_tracked, added))))
        return added

    def step_ended(self, step: Step) -> None:
        if step.number > 1:
            return
        with self.context.guard("reductions", [ReductionRecord]):
            by_wrapper, names = self.placements.wrapper_groups(), defaultdict(list)
            for name, tracked in self.by_name.items():
                for ranks in tracked.groups or by_wrapper.get(id(tracked.in_model), ()):
                    names[tuple(ranks)].append(name)
            for members, parameters in names.items():
                self.context.write(ReductionRecord(list(members), parameters))

    def _free_name(self, name: str) -> str:
        if name in self.by_name:
            self._forget_dropped_models()
        return free_name(name, self.by_name.__contains__)

    def _forget_dropped_models(self) -> None:
        gc.collect()
        held = self.held_ids()
        for key, parts in list(self._by_id.items()):
            if parts and parts[0].owner and parts[0].owner.model() is None and key not in held:
                for tracked in self._by_id.pop(key):
                    self.by_name.pop(tracked.name, None)
                self._frozen = [tensor for tensor in self._frozen if id(tensor) != key]


def _describe_tracked(tracked: TrackedParameter) -> ParameterShard:
    described = describe(tracked.name, tracked.in_model, tracked.shard, tracked.source)
    return (
        replace(described, shape=tuple(tracked.in_model.shape), piece=tracked.piece.number)
        if tracked.piece
        else described
    )


def describe(name: str, tensor: torch.Tensor, shard: Shard, source: str) -> ParameterShard:
    return ParameterShard(
        name=name,
        shape=shard.shape,
        ranges=shard.ranges,
        pieces=shard.pieces,
        dtype=str(tensor.dtype).removeprefix("torch."),
        device=local_tensor(tensor).device.type,
        source=source,
        declared=declared_layout(tensor),
    )
