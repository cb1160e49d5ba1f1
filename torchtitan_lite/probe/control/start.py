"""Starts the one-rank job from the weights and buffers that the ranks started from."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtitan_lite.compat.tensors import holds_no_values, local_tensor, plain_arithmetic
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.control.tape import Entry, TapeWriter, on_cpu, read_tape
from torchtitan_lite.probe.model import parameters_of
from torchtitan_lite.probe.names import named_modules, named_parameters
from torchtitan_lite.probe.step import ModelCall
from torchtitan_lite.probe.tensors import Shard, shard_of

_FILE = "start"


@dataclass(frozen=True)
class Piece:
    """One rank's part of a tensor."""

    values: Tensor
    shape: tuple[int, ...]
    """Of the whole tensor."""
    indices: list[list[int] | range]
    is_flat: bool

    @staticmethod
    def of(values: Tensor, shard: Shard) -> "Piece":
        indices = [held if isinstance(held, range) else held.tolist() for held in shard.indices]
        return Piece(on_cpu(values), shard.shape, indices, shard.is_flat)

    def copy_into(self, whole: Tensor) -> None:
        target = whole.view(-1) if self.is_flat else whole
        values = self.values.reshape([len(held) for held in self.indices]).to(whole.dtype)
        if values.shape == target.shape:
            target.copy_(values)
        else:
            axes = [torch.as_tensor(held, dtype=torch.int64) for held in self.indices]
            target[tuple(axis.view(-1, *[1] * (len(axes) - 1 - dim)) for dim, axis in enumerate(axes))] = values


class SameStart(Instrument):
    """It acts at the first call of any model once there is an optimizer, when wrappers have made their copies."""

    subject, setting = "the starting weights", "controls.tape"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._is_done = False
        self._optimizers: list[weakref.ref[Optimizer]] = []

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self._optimizers.append(weakref.ref(optimizer))

    def before_call(self, call: ModelCall) -> None:
        registry = self.context.parameters
        if self._is_done or not registry.optimizers:
            return
        self._is_done = True
        optimizers = filter(None, (reference() for reference in self._optimizers))
        held = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        tracked = registry.track(held) + registry.frozen
        tensors = {one.name: (one.values(), one.shard) for one in tracked}
        for model in registry.models():
            tensors = {name: (buffer, shard_of(buffer)) for name, buffer in _saved_buffers(model)} | tensors
        tensors = {name: found for name, found in tensors.items() if not holds_no_values(found[0])}
        if self.context.settings.controls.is_fed:
            self._load(tensors)
        else:
            writer = TapeWriter(self.context, _FILE)
            for name, (values, shard) in tensors.items():
                writer.add(name, Piece.of(values, shard))

    def _load(self, tensors: dict[str, tuple[Tensor, Shard]]) -> None:
        tape = read_tape(self.context, _FILE)
        roots = list(self.context.parameters.placements.roots.values())
        others = [local_tensor(parameter) for root in roots for _, parameter in named_parameters(root)]
        with plain_arithmetic():
            for name, (values, shard) in tensors.items():
                own = local_tensor(values).detach()
                start = _assembled([entry for entries in tape for entry in entries[name]], own, shard)
                if start is not None and not torch.equal(start, own):
                    _replace(own, start, others)


def _assembled(entries: Sequence[Entry], own: Tensor, shard: Shard) -> Tensor | None:
    """Where ranks disagree, the lowest wins. None if the ranks' tensor has another shape."""
    pieces = [entry.load() for entry in {entry.digest: entry for entry in entries}.values()]
    if not pieces or own.numel() != torch.Size(shard.shape).numel() or any(p.shape != shard.shape for p in pieces):
        return None
    whole = own.to("cpu", memory_format=torch.contiguous_format, copy=True).view(shard.shape)
    for piece in reversed(pieces):
        piece.copy_into(whole)
    return whole.view(own.shape).to(own.device)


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
            is_plain = buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
            if is_plain and name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer
