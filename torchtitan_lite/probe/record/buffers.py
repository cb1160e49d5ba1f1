"""Fingerprints the state beside the parameters: saved buffers, and copies of a model that may be moving averages."""

import weakref
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import nn

from torchtitan_lite.compat.training_loop import saved_buffer_names
from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.core.records import BuffersRecord
from torchtitan_lite.probe.context import ProbeContext, Unreadable
from torchtitan_lite.probe.model import describe
from torchtitan_lite.probe.names import named_modules, named_parameters
from torchtitan_lite.probe.record.shadow_weights import ShadowWeights, find_shadow_weights
from torchtitan_lite.probe.tensors import MASK_VALUE, Shard, fingerprints, mask_fingerprint, read_each, shard_of

# Copies that are modules are numbered from 1.
_FIRST_SHADOW = 1001


class BufferReader:
    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._models_seen = 0
        self._copies: list[weakref.ref[nn.Module]] = []
        # A module may assign a new tensor to a buffer, so each is looked up again at every step.
        self._places: dict[tuple[str, str], tuple[weakref.ref[nn.Module], str]] = {}
        """By source and name: a module and its attribute."""
        self._shadows: list[ShadowWeights] = []
        self._numbers: dict[tuple[str, str, Shard], int] = {}

    def rows(self) -> dict[int, Floats]:
        """By buffer number: the fingerprint, then the counts of NaNs and of infinities."""
        self._find_new_places()
        entries, new = [], []
        for source, name, tensor in self._current():
            if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor) or not tensor.is_floating_point():
                continue
            try:
                shard = shard_of(tensor)
            except Unreadable as error:
                self._report(name, error)
                continue
            if (source, name, shard) not in self._numbers:
                self._numbers[source, name, shard] = len(self._numbers)
                new.append(describe(name, tensor, shard, source))
            entries.append((name, self._numbers[source, name, shard], tensor, shard))
        if new:
            self._context.write(BuffersRecord(new))
        found = read_each(entries, self._read, lambda entry, error: self._report(entry[0], error))
        return {entry[1]: row for entry, row in found}

    def _report(self, name: str, error: Unreadable) -> None:
        self._context.not_recorded(name, [BuffersRecord], error.reason, error.detail)

    def _current(self) -> Iterator[tuple[str, str, object]]:
        """Each source and name, with what the script keeps there now."""
        for (source, name), (module, attribute) in self._places.items():
            yield source, name, getattr(module(), attribute, None)
        for number, shadow in enumerate(self._shadows, _FIRST_SHADOW):
            yield from ((f"copy{number}", name, shadow.tensor(name)) for name in shadow.keys)

    def _read(self, entries: list[tuple[str, int, torch.Tensor, Shard]]) -> Floats:
        rows = fingerprints([entry[2] for entry in entries], [entry[3] for entry in entries])
        rows = np.pad(rows, ((0, 0), (0, 2)))
        for position in np.flatnonzero(~(rows[:, 0] < MASK_VALUE)):
            rows[position] = np.hstack(mask_fingerprint(*entries[position][2:]))
        return rows

    def _find_new_places(self) -> None:
        registry = self._context.parameters
        references = registry.adopted_models[self._models_seen :]
        if not references:
            return
        self._models_seen = len(registry.adopted_models)
        self._places = {key: place for key, place in self._places.items() if place[0]() is not None}
        for model in (model for reference in references if (model := reference()) is not None):
            for path, module, attribute in _buffer_places(model):
                names = (path if copy == 1 else f"model{copy}.{path}" for copy in count(1))
                name = next(name for name in names if ("buffer", name) not in self._places)
                self._places["buffer", name] = (weakref.ref(module), attribute)
        for root in list(registry.placements.roots.values()):
            if (copy := self._copy_in(root)) is not None and not any(known() is copy for known in self._copies):
                self._copies.append(weakref.ref(copy))
                for path, module, attribute in (*_parameter_places(copy), *_buffer_places(copy)):
                    self._places[f"copy{len(self._copies)}", path] = (weakref.ref(module), attribute)
        for model in (model for reference in references if (model := reference()) is not None):
            known = [tensor for _, _, tensor in self._current() if isinstance(tensor, torch.Tensor)]
            known += [tracked.tensor for tracked in registry.by_name.values()]
            self._shadows += find_shadow_weights(model, known)

    def _copy_in(self, module: nn.Module) -> nn.Module | None:
        """The module, or what it wraps, if it has a trained model's names, shapes and dtypes but tensors of its own."""
        registry = self._context.parameters
        parameters = {id(parameter): (name, parameter) for name, parameter in reversed(list(named_parameters(module)))}
        if not parameters or not parameters.keys().isdisjoint(registry.optimized_ids()):
            return None
        if all(_is_like(parameter, registry.by_name.get(name)) for name, parameter in parameters.values()):
            return module
        holders = [child for child in module.children() if any(True for _ in child.parameters())]
        return self._copy_in(holders[0]) if len(holders) == 1 else None


def _is_like(parameter: torch.Tensor, tracked: Any) -> bool:
    if tracked is None or parameter is tracked.tensor or nn.parameter.is_lazy(parameter) or parameter.is_meta:
        return False
    return parameter.shape == tracked.shard.shape and parameter.dtype in (tracked.tensor.dtype, torch.float32)


def _buffer_places(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Only the buffers that belong in a checkpoint, such as a batch norm's running mean."""
    for prefix, module in named_modules(model):
        for name in saved_buffer_names(module):
            yield prefix + name, module, name


def _parameter_places(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    seen = set()
    for prefix, module in named_modules(model):
        for name, parameter in nn.Module.named_parameters(module, recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield prefix + name, module, name
