"""Starts the one-rank job from the weights and buffers that the ranks started from."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchtitan_lite.compat.megatron import declared_layout
from torchtitan_lite.compat.tensors import holds_no_values, local_tensor, plain_arithmetic
from torchtitan_lite.core.records import DeclaredLayout, ModelParallelRecord
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.control.tape import Entry, TapeWriter, on_cpu, read_tape
from torchtitan_lite.probe.masters import MasterSlice
from torchtitan_lite.probe.model import parameters_of
from torchtitan_lite.probe.names import ParameterOwner, free_name, named_modules, named_parameters
from torchtitan_lite.probe.splits import Piece, RankTensor, find_splits
from torchtitan_lite.probe.step import ModelCall, Step
from torchtitan_lite.probe.tensors import Shard, shard_of

_FILE, _LAYOUT = "start", "layout"


@dataclass(frozen=True)
class TapedShard:
    """One rank's part of a tensor."""

    values: Tensor
    shape: tuple[int, ...]
    """Of the whole tensor."""
    indices: list[list[int] | range]
    is_flat: bool

    @staticmethod
    def of(values: Tensor, shard: Shard) -> "TapedShard":
        indices = [held if isinstance(held, range) else held.tolist() for held in shard.indices]
        return TapedShard(on_cpu(values), shard.shape, indices, shard.is_flat)

    def copy_into(self, whole: Tensor) -> None:
        target = whole.view(-1) if self.is_flat else whole
        values = self.values.reshape([len(held) for held in self.indices]).to(whole.dtype)
        if values.shape == target.shape:
            target.copy_(values)
        else:
            axes = [torch.as_tensor(held, dtype=torch.int64) for held in self.indices]
            target[tuple(axis.view(-1, *[1] * (len(axes) - 1 - dim)) for dim, axis in enumerate(axes))] = values


class _Start(NamedTuple):
    """One of this rank's parameters or buffers."""

    name: str | None
    """None beside master weights, where names wait for the first update."""
    owner: ParameterOwner | None
    in_model: Tensor
    values: Tensor
    shard: Shard


class _Described(NamedTuple):
    name: str
    path: str
    first_call: float
    shape: tuple[int, ...]
    declared: DeclaredLayout | None
    is_whole: bool


class SameStart(Instrument):
    """It acts at the first call of any model once there is an optimizer, when wrappers have made their copies.

    The ranks write their values then, and what each tensor is once the first step has shown the layout.
    """

    subject, setting = "the starting weights", "controls.tape"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._is_done = False
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._writer = TapeWriter(context, _FILE)
        self._written: list[_Start] = []

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self._optimizers.append(weakref.ref(optimizer))

    def before_call(self, call: ModelCall) -> None:
        registry = self.context.parameters
        if self._is_done or not registry.optimizers:
            return
        self._is_done = True
        optimizers = filter(None, (reference() for reference in self._optimizers))
        held = list({id(p): p for optimizer in optimizers for p in parameters_of(optimizer)}.values())
        registry.placements.find_owners()
        masters = registry.find_masters()
        starts = [one for one in self._starts(held, masters) if not holds_no_values(one.values)]
        if self.context.settings.controls.is_fed:
            with plain_arithmetic():
                changed = self._load(starts)
                for master in held:
                    for part in (part for part in masters.get(id(master), ()) if id(part.parameter) in changed):
                        part.of_master(master).copy_(part.of_parameter(part.parameter))
        else:
            self._written = starts
            for position, one in enumerate(starts):
                self._writer.add(position, TapedShard.of(one.values, one.shard))

    def _starts(self, held: list[Tensor], masters: dict[int, list[MasterSlice]]) -> Iterator[_Start]:
        registry, is_fed = self.context.parameters, self.context.settings.controls.is_fed
        owners = registry.placements.owners
        if masters:  # Without gradients, a master of zeros could be named after the wrong parameter.
            models = registry.models_with_masters(masters) if is_fed else registry.called_models()
            registry.name_parameters(models if is_fed else ())
            for parameter in (p for model in models for p in nn.Module.parameters(model) if not is_lazy(p)):
                name = registry.name_of(parameter) if is_fed else None
                yield _Start(name, owners[id(parameter)], parameter, parameter, shard_of(parameter))
        else:
            for one in registry.track(held) + registry.frozen:
                yield _Start(one.name, one.owner, one.in_model, one.values(), one.shard)
            models = registry.models()
        names: set[str] = set()
        for model in models:
            for path, buffer in _saved_buffers(model):
                names.add(name := free_name(path, names.__contains__))
                yield _Start(name, ParameterOwner(path, weakref.ref(model)), buffer, buffer, shard_of(buffer))

    def step_ended(self, step: Step) -> None:
        written, self._written = self._written, []
        registry, layout, described = self.context.parameters, self.context.layout, {}
        times = {id(model): layout.first_call(model) for model in registry.models()} if written else {}
        for position, one in enumerate(written):
            model = one.owner.model() if one.owner else None
            if model is None or id(model) in times:
                name = one.name or registry.name_of(one.in_model) or ""
                path, shape = one.owner.path if one.owner else name, one.shard.shape
                is_whole = one.shard.size == math.prod(shape)
                declared = declared_layout(one.in_model)
                described[position] = _Described(name, path, times.get(id(model), 0.0), shape, declared, is_whole)
        if written:
            self._writer.add(_LAYOUT, (self.context.rank, layout.record, described))

    def _load(self, starts: Sequence[_Start]) -> set[int]:
        """Returns the ids of the model's tensors that got other values."""
        registry = self.context.parameters
        entries, layouts = _read_starts(self.context)
        if not entries:
            return set()
        own = {one.name: one for one in starts if one.name and one.shard.size == math.prod(one.shard.shape)}
        wholes = {name: local_tensor(one.values).detach().view(one.shard.shape) for name, one in own.items()}
        by_id = {id(one.in_model): wholes[name] for name, one in own.items() if one.in_model is one.values}
        aliases = {path: by_id[id(p)] for m in registry.models() for path, p in named_parameters(m) if id(p) in by_id}
        splits = find_splits(list(entries), layouts, wholes | aliases | wholes, self.context.settings.shards)
        holders, pieces = defaultdict(list), defaultdict[int, dict[int, Piece]](dict)
        for tensor, name in splits.names.items():
            holders[name].append(tensor)
            if piece := splits.pieces.get(tensor):
                pieces[id(own[name].in_model)][piece.number] = piece
        registry.read_in_pieces({key: list(by_number.values()) for key, by_number in pieces.items()})
        self.context.write(splits.record(entries, own))
        roots, taken = registry.placements.roots.values(), {id(one.values) for one in starts}
        others = [local_tensor(p) for root in list(roots) for _, p in named_parameters(root) if id(p) not in taken]
        changed = set()
        for name, tensors in holders.items():
            start = _assembled([(entries[tensor], splits.pieces.get(tensor)) for tensor in tensors], wholes[name])
            if not torch.equal(start, wholes[name]):
                _replace(wholes[name], start, others)
                changed.add(id(own[name].in_model))
        return changed


def _read_starts(context: ProbeContext) -> tuple[dict[RankTensor, Entry], dict[int, ModelParallelRecord]]:
    entries, layouts = {}, {}
    tapes = read_tape(context, _FILE)
    for tape in tapes if all(tape[_LAYOUT] for tape in tapes) else ():  # A full tape lacks its last entry.
        rank, layout, described = tape[_LAYOUT][0].load()
        layouts[rank] = layout
        for position, (name, path, first_call, shape, declared, is_whole) in described.items():
            [entry] = tape[position]
            content, load = entry.digest if is_whole else None, partial(_whole_values, entry)
            entries[RankTensor(rank, name, path, first_call, shape, declared, content, load)] = entry
    return entries, layouts


def _whole_values(entry: Entry) -> Tensor:
    shard = entry.load()
    return shard.values.reshape(shard.shape)


def _assembled(parts: Sequence[tuple[Entry, Piece | None]], own: Tensor) -> Tensor:
    """Where ranks disagree, the lowest wins."""
    whole = own.to("cpu", memory_format=torch.contiguous_format, copy=True)
    distinct = {(entry.digest, piece and piece.number): (entry, piece) for entry, piece in parts}
    for entry, piece in reversed(distinct.values()):
        local = piece.cut(whole) if piece else whole
        entry.load().copy_into(local)
        if piece:
            whole.index_copy_(piece.dim, piece.indices, local.narrow(piece.dim, 0, len(piece.indices)))
    return whole.to(own.device)


def _replace(own: Tensor, start: Tensor, others: Sequence[Tensor]) -> None:
    """A tensor that had the same values is a copy, such as a moving average or the model's side of master weights."""
    old = own.clone()
    is_constant = bool((old == old.reshape(-1)[0]).all())
    for other in [] if is_constant else others:
        is_readable = other.device == old.device and other.untyped_storage().nbytes()
        if other.numel() == old.numel() and is_readable and torch.equal(other, old.view(other.shape).to(other.dtype)):
            other.data.copy_(start.view(other.shape))
    own.data.copy_(start)


def _saved_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """One that no checkpoint holds must be computed right on any layout, so a copy would hide a fault."""
    for prefix, module in named_modules(model):
        for name, buffer in nn.Module.named_buffers(module, recurse=False):
            is_plain = buffer.layout == torch.strided and not is_lazy(buffer)
            if is_plain and name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer
