"""Records which ranks split the weights, ties that were lost, and the weights that a script saves."""

import os
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.compat.module_calls import FSDP_MESH_CHOSEN, own_parameter
from torchtitan_lite.compat.tensors import holds_no_values, is_dtensor, is_sharding, local_tensor
from torchtitan_lite.compat.training_loop import WRAPPER_CHILDREN
from torchtitan_lite.core.fingerprints import pack
from torchtitan_lite.core.records import LostTieRecord, SavedTensor, SavedWeightsRecord, TensorParallelRecord
from torchtitan_lite.probe.context import ProbeContext
from torchtitan_lite.probe.fingerprints import Fingerprinter
from torchtitan_lite.probe.lints import SUBJECT
from torchtitan_lite.probe.lints.forward import ForwardWatcher
from torchtitan_lite.probe.parameters import parameters_of

_MAX_DEPTH = 3
_MAX_ITEMS = 64
_SECOND_MODEL = re.compile(r"^model\d+\.")

Original = Callable[..., Any]
Place = tuple["weakref.ref[nn.Module]", str]
"""A module, and a parameter's name in it."""


def watch_tensor_parallel(context: ProbeContext) -> None:
    fsdp_groups: list[set[int]] = []

    def mesh_chosen(original: Original, info: Any) -> None:
        original(info)
        with context.guard(SUBJECT):
            fsdp_groups.extend(group for group in _groups(info.mesh) if group not in fsdp_groups)

    def write(step: int) -> None:
        if step > 1:
            return
        held: list[Any] = [p for optimizer in context.parameters.optimizers for p in parameters_of(optimizer)]
        layouts = {(id(p.device_mesh), p.placements): p for p in held if is_dtensor(p)}
        ranks = {
            rank
            for parameter in layouts.values()
            for group, placement in zip(_groups(parameter.device_mesh), parameter.placements, strict=True)
            if is_sharding(placement) and group not in fsdp_groups
            for rank in group
        }
        if len(ranks) > 1:
            context.write(TensorParallelRecord(sorted(ranks)))

    intercept(FSDP_MESH_CHOSEN, mesh_chosen)
    context.step_listeners.append(write)


def _groups(mesh: Any) -> list[set[int]]:
    """This rank's group along each dimension."""
    return [set(dist.get_process_group_ranks(group)) for group in mesh.get_all_groups()]


class TieWatcher:
    """A tie is one parameter registered in two places. `to_empty`, loading by assignment and sharding can undo it."""

    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._first_places: dict[int, Place] = {}
        self._ties: list[tuple[Place, Place]] = []
        self._hook = register_module_parameter_registration_hook(self._registered)
        context.step_listeners.append(self._write)

    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if torch.compiler.is_compiling() or self._context.is_muted:
            return
        first, place = self._first_places.get(id(parameter)), (weakref.ref(module), name)
        if first is None or _parameter_at(first) is not parameter:
            self._first_places[id(parameter)] = place
        elif first[0]() is not module or first[1] != name:
            self._ties.append((first, place))

    def _write(self, step: int) -> None:
        if step > 1:
            return
        self._hook.remove()
        models = [set(map(id, model.modules())) for model in self._context.parameters.models()] if self._ties else []
        lost = {}
        for tie in self._ties:
            first, second = map(_parameter_at, tie)
            if first is None or second is None or first is second:
                continue
            names = [self._context.parameters.name_of(parameter) for parameter in (first, second)]
            in_one_model = any(all(id(module()) in model for module, _ in tie) for model in models)
            if in_one_model and names[0] and names[1] and (first.requires_grad or second.requires_grad):
                lost[frozenset(names)] = (names[0], names[1])
        for pair in lost.values():
            self._context.write(LostTieRecord(step, pair))
        self._first_places.clear()
        self._ties.clear()


def _parameter_at(place: Place) -> torch.Tensor | None:
    module = place[0]()
    return None if module is None else own_parameter(module, place[1])


class SaveWatcher:
    def __init__(self, context: ProbeContext, calls: ForwardWatcher) -> None:
        self._context = context
        self._calls = calls
        self._fingerprinter = Fingerprinter()
        intercept(("torch", "save"), partial(self._save, ("obj", "f")))
        intercept(("safetensors.torch", "save_file"), partial(self._save, ("tensors", "filename")))

    def _save(self, names: tuple[str, str], original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._context.steps_done and not self._context.is_muted:
            given = dict(zip(names, args, strict=False)) | kwargs
            with self._context.guard(SUBJECT), torch.no_grad():
                self._write(given[names[0]], given[names[1]])
        return result

    def _write(self, content: Any, target: Any) -> None:
        dictionaries = list(_dictionaries(content, ""))
        if not dictionaries:
            return
        path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        file = os.path.abspath(path) if isinstance(path, str | os.PathLike) else None
        by_key = defaultdict(list)
        for name in self._context.parameters.by_name:
            by_key[_unwrapped(_SECOND_MODEL.sub("", name))].append(name)
        live = self._live_memory()
        for key, dictionary in dictionaries:
            tensors = [
                self._describe(by_key[_unwrapped(name)], tensor, live)
                for name, tensor in dictionary.items()
                if isinstance(name, str) and _unwrapped(name) in by_key and _is_readable(tensor)
            ]
            if tensors:
                self._context.write(SavedWeightsRecord(self._context.steps_done, file, key, tensors))

    def _live_memory(self) -> set[tuple[int, torch.Size]]:
        """Where the whole parameters and gradients of the models in use are."""
        models = [*self._context.parameters.models(), *self._calls.called_models()]
        tensors = [tensor for model in models for p in nn.Module.parameters(model) for tensor in (p, p.grad)]
        plain = [t for t in tensors if t is not None and _is_readable(t) and local_tensor(t) is t and t.numel()]
        return {(tensor.data_ptr(), tensor.shape) for tensor in plain}

    def _describe(self, parameters: list[str], tensor: torch.Tensor, live: set[tuple[int, torch.Size]]) -> SavedTensor:
        local, fingerprint = local_tensor(tensor), None
        if (local.data_ptr(), local.shape) not in live:
            fingerprint = pack(self._fingerprinter.fingerprints([local], [self._fingerprinter.shard_of(local)])[0])
        return SavedTensor(parameters, tuple(local.shape), str(local.dtype).removeprefix("torch."), fingerprint)


def _dictionaries(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Those that hold tensors."""
    if isinstance(value, dict) and any(isinstance(item, torch.Tensor) for item in value.values()):
        yield path, value
    items: Any = value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ()
    for _, (key, item) in zip(range(_MAX_ITEMS if depth < _MAX_DEPTH else 0), items, strict=False):
        yield from _dictionaries(item, f"{path}.{key}".removeprefix("."), depth + 1)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "module" and part not in WRAPPER_CHILDREN)


def _is_readable(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return False
    local = local_tensor(value)
    if type(local) not in (torch.Tensor, nn.Parameter) or local.layout != torch.strided or local.is_nested:
        return False
    is_freed = local.numel() > 0 and not local.untyped_storage().nbytes()
    return local.is_floating_point() and not holds_no_values(local) and not is_freed
