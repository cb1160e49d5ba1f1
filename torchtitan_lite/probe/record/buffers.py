"""Fingerprints the state beside the parameters: saved buffers, and copies of a model that may be moving averages."""

import weakref
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.core.records import BuffersRecord
from torchtitan_lite.probe.context import ProbeContext, Unreadable
from torchtitan_lite.probe.model import describe
from torchtitan_lite.probe.names import free_name
from torchtitan_lite.probe.record.averages import Lookups, copies_in_containers, copy_in_module, module_lookups
from torchtitan_lite.probe.tensors import MASK_VALUE, Shard, fingerprints, mask_fingerprint, read_each, shard_of


class BufferReader:
    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._models_seen = 0
        self._module_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._lookups: dict[str, Lookups] = {"buffer": {}}
        """By source: "buffer", then "copy1", "copy2" and so on."""
        self._numbers: dict[tuple[str, str, Shard], int] = {}

    def rows(self) -> dict[int, Floats]:
        """By buffer number: the fingerprint, then the counts of NaNs and of infinities."""
        self._find_new_tensors()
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
        for source, lookups in self._lookups.items():
            yield from ((source, name, look_up()) for name, look_up in lookups.items())

    def _read(self, entries: list[tuple[str, int, torch.Tensor, Shard]]) -> Floats:
        rows = fingerprints([entry[2] for entry in entries], [entry[3] for entry in entries])
        rows = np.pad(rows, ((0, 0), (0, 2)))
        for position in np.flatnonzero(~(rows[:, 0] < MASK_VALUE)):
            rows[position] = np.hstack(mask_fingerprint(*entries[position][2:]))
        return rows

    def _find_new_tensors(self) -> None:
        registry, buffers = self._context.parameters, self._lookups["buffer"]
        references, self._models_seen = registry.adopted_models[self._models_seen :], len(registry.adopted_models)
        for model in (model for reference in references if (model := reference()) is not None):
            for path, look_up in module_lookups(model, with_parameters=False).items():
                # The name of a dropped model's buffer is free again.
                buffers[free_name(path, lambda name: name in buffers and buffers[name]() is not None)] = look_up
            for root in list(registry.placements.roots.values()):
                if (copy := copy_in_module(root, registry)) is not None and copy not in self._module_copies:
                    self._module_copies.add(copy)
                    self._lookups[f"copy{len(self._lookups)}"] = module_lookups(copy, with_parameters=True)
            known = [*(tensor for _, _, tensor in self._current()), *(one.tensor for one in registry.by_name.values())]
            for _, lookups in copies_in_containers(model, known):
                self._lookups[f"copy{len(self._lookups)}"] = lookups
