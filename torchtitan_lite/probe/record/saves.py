"""Records ties between weights that were lost, and the weights that a script saves."""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from torchtitan_lite.compat.tensors import local_tensor
from torchtitan_lite.compat.training_loop import own_parameter
from torchtitan_lite.core.fingerprints import pack
from torchtitan_lite.core.records import LostTieRecord, SavedTensor, SavedWeightsRecord
from torchtitan_lite.probe.calls import CalledModel
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext, Unreadable
from torchtitan_lite.probe.names import without_wrappers
from torchtitan_lite.probe.record.files import path_keyword
from torchtitan_lite.probe.samples import items_of
from torchtitan_lite.probe.step import ModelCall, Step
from torchtitan_lite.probe.tensors import dense_values, fingerprints, shard_of

_MAX_DEPTH = 3

Place = tuple["weakref.ref[nn.Module]", str]
"""A module, and a parameter's name in it."""


class TieRecorder(Instrument):
    """A tie is one parameter registered in two places. `to_empty`, loading by assignment and sharding can undo it."""

    subject, writes = "tied weights", (LostTieRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._first_places: dict[int, Place] = {}
        self._ties: list[tuple[Place, Place]] = []
        self._hook = register_module_parameter_registration_hook(self._registered)

    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if torch.compiler.is_compiling() or self.context.is_muted:
            return
        first, place = self._first_places.get(id(parameter)), (weakref.ref(module), name)
        if first is None or _parameter_at(first) is not parameter:
            self._first_places[id(parameter)] = place
        elif first[0]() is not module or first[1] != name:
            self._ties.append((first, place))

    def step_ended(self, step: Step) -> None:
        if step.number > 1:
            return
        self._hook.remove()
        models = [set(map(id, model.modules())) for model in self.context.parameters.models()] if self._ties else []
        lost = {}
        for tie in self._ties:
            first, second = map(_parameter_at, tie)
            if first is None or second is None or first is second:
                continue
            names = [self.context.parameters.name_of(parameter) for parameter in (first, second)]
            in_one_model = any(all(id(module()) in model for module, _ in tie) for model in models)
            if in_one_model and names[0] and names[1] and (first.requires_grad or second.requires_grad):
                lost[frozenset(names)] = (names[0], names[1])
        for pair in lost.values():
            self.context.write(LostTieRecord(step.number, pair))
        self._first_places.clear()
        self._ties.clear()


def _parameter_at(place: Place) -> torch.Tensor | None:
    module = place[0]()
    return None if module is None else own_parameter(module, place[1])


class SaveRecorder(Instrument):
    subject, writes = "saved weights", (SavedWeightsRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._called: weakref.WeakSet[CalledModel] = weakref.WeakSet()

    def before_call(self, call: ModelCall) -> None:
        self._called.add(call.model)

    def on_save(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self.context.steps_done and not self.context.is_muted:
            content = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
            with self.guard(), torch.no_grad():
                self._write(content, args[1] if args[1:] else path_keyword(kwargs))
        return result

    on_safetensors_save = on_save

    def _write(self, content: Any, target: Any) -> None:
        dictionaries = list(_dictionaries(content, ""))
        if not dictionaries:
            return
        path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        file = os.path.abspath(path) if isinstance(path, str | os.PathLike) else None
        by_key = defaultdict(list)
        for name, tracked in self.context.parameters.by_name.items():
            by_key[without_wrappers(tracked.owner.path if tracked.owner else name)].append(name)
        live = self._live_memory()
        for key, dictionary in dictionaries:
            tensors = [
                self._describe(by_key[without_wrappers(name)], tensor, live)
                for name, tensor in dictionary.items()
                if isinstance(name, str) and without_wrappers(name) in by_key and _is_readable(tensor)
            ]
            if tensors:
                self.context.write(SavedWeightsRecord(self.context.steps_done, file, key, tensors))

    def _live_memory(self) -> set[tuple[int, torch.Size]]:
        """Where the full parameters and gradients of the models in use are."""
        called = [module for model in self._called if (module := model.module()) is not None]
        models = [*self.context.parameters.models(), *called]
        tensors = [tensor for model in models for p in nn.Module.parameters(model) for tensor in (p, p.grad)]
        plain = [t for t in tensors if t is not None and _is_readable(t) and local_tensor(t) is t and t.numel()]
        return {(tensor.data_ptr(), tensor.shape) for tensor in plain}

    def _describe(self, parameters: list[str], tensor: torch.Tensor, live: set[tuple[int, torch.Size]]) -> SavedTensor:
        local, fingerprint = local_tensor(tensor), None
        if (local.data_ptr(), local.shape) not in live:
            fingerprint = pack(fingerprints([local], [shard_of(local)])[0])
        return SavedTensor(parameters, tuple(local.shape), str(local.dtype).removeprefix("torch."), fingerprint)


def _dictionaries(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Those that hold tensors."""
    if isinstance(value, dict) and any(isinstance(item, torch.Tensor) for item in value.values()):
        yield path, value
    for key, item in items_of(value) if depth < _MAX_DEPTH else ():
        yield from _dictionaries(item, f"{path}.{key}".removeprefix("."), depth + 1)


def _is_readable(value: Any) -> bool:
    with suppress(Unreadable):
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
            return dense_values(value).is_floating_point()
    return False
