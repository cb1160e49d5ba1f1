"""Records state that no optimizer updates: teachers, averages and losses' buffers, and weights that were not loaded."""

import weakref
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchtitan_lite.core.records import SideState, SideStateRecord, UnloadedRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext, Unreadable
from torchtitan_lite.probe.names import unique_parameters
from torchtitan_lite.probe.record.averages import (
    Lookups,
    are_near,
    copies_in_containers,
    copy_in_module,
    module_lookups,
)
from torchtitan_lite.probe.record.variables import script_objects
from torchtitan_lite.probe.step import ModelCall, Step
from torchtitan_lite.probe.tensors import hash_of, shard_of

_STEPS_READ = 12


@dataclass
class _State:
    name: str
    lookups: Lookups
    is_copy: bool
    is_near: bool = False
    module_ids: frozenset[int] = frozenset()


class SideStateRecorder(Instrument):
    subject, writes = "state beside the model", (SideStateRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._states: list[_State] = []
        self._called: set[int] = set()

    def before_call(self, call: ModelCall) -> None:
        if self.context.steps_done < _STEPS_READ:
            self._called.add(id(call.model.module()))

    def step_ended(self, step: Step) -> None:
        if step.number == 1:
            self._states = list(self._find())
        if step.number <= _STEPS_READ and (states := list(filter(None, map(self._read, self._states)))):
            self.context.write(SideStateRecord(step.number, states))
        self._called.clear()

    def _find(self) -> Iterator[_State]:
        registry = self.context.parameters
        models = registry.models()
        taken = {id(part) for model in models for part in model.modules()}
        for name, module in script_objects():
            if not issubclass(type(module), nn.Module) or "_modules" not in vars(module) or id(module) in taken:
                continue
            name, parts = name.replace("._modules", "").removeprefix("self."), frozenset(map(id, module.modules()))
            if (copy := copy_in_module(module, registry)) is not None:
                weights = unique_parameters(copy)
                lookups = {path: look_up for path, look_up in module_lookups(copy, True).items() if path in weights}
                is_near = are_near([*weights.values()], [registry.by_name[path].tensor for path in weights])
                yield _State(name, lookups, True, is_near, parts)
            elif taken.isdisjoint(parts):
                for path, look_up in module_lookups(module, with_parameters=False).items():
                    yield _State(f"{name}.{path}", {path: look_up}, False)
            else:
                continue
            taken |= parts
        for model in models:
            known = [one.tensor for one in registry.by_name.values()]
            yield from (_State(name, lookups, True, True) for name, lookups in copies_in_containers(model, known))

    def _read(self, state: _State) -> SideState | None:
        tensors = [value for look_up in state.lookups.values() if isinstance(value := look_up(), torch.Tensor)]
        if not tensors or any(nn.parameter.is_lazy(one) or not one.is_floating_point() for one in tensors):
            return None
        try:
            shards = _checksum([shard_of(tensor).ranges for tensor in tensors])
        except Unreadable:
            return None
        was_called = not state.module_ids.isdisjoint(self._called)
        return SideState(
            state.name, state.is_copy, shards, _checksum([*map(hash_of, tensors)]), was_called, state.is_near
        )


def _checksum(values: list[Any]) -> int:
    return zlib.crc32(repr(values).encode())


class LoadRecorder(Instrument):
    """A script may try several names for its keys, so a load counts only if the model is then called as it was left."""

    subject, writes = "loaded weights", (UnloadedRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._missed: weakref.WeakKeyDictionary[nn.Module, tuple[UnloadedRecord, int]] = weakref.WeakKeyDictionary()

    def on_load_state_dict(
        self, original: Original, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(module, state_dict, *args, **kwargs)
        with self.guard():
            if result.missing_keys and result.unexpected_keys and isinstance(state_dict, Mapping):
                self._note(module, state_dict, result.missing_keys, result.unexpected_keys)
        return result

    def _note(
        self, module: nn.Module, state_dict: Mapping[str, Any], missing: list[str], unexpected: list[str]
    ) -> None:
        """Looks for keys that differ from a parameter's name only by a prefix, such as "module."."""
        parameters = {name: p for name, p in module.named_parameters() if not nn.parameter.is_lazy(p)}
        missed = {name: parameters[name] for name in missing if name in parameters}
        pairs = {end: key for key in unexpected for end in _endings(key) if end in missed}
        pairs |= {name: end for name in missed for end in set(_endings(name)).intersection(unexpected)}
        names = [n for n, key in pairs.items() if getattr(state_dict.get(key), "shape", None) == missed[n].shape]
        if names:
            loaded = len(state_dict) - len(unexpected)
            self._missed[module] = UnloadedRecord(names, pairs[names[0]], loaded), hash_of(missed[names[0]])

    def before_call(self, call: ModelCall) -> None:
        model = call.model.module()
        for module in [part for part in model.modules() if part in self._missed] if self._missed and model else ():
            record, checksum = self._missed.pop(module)
            parameter = dict(module.named_parameters()).get(record.parameters[0])
            if parameter is not None and hash_of(parameter) == checksum:
                self.context.write(record)


def _endings(name: str) -> list[str]:
    """Those that still name a module."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts) - 1)]
