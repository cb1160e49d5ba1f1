"""Finds the copies of a model's weights that may be moving averages: modules, and lists or dicts of tensors.

An average exists by the first step, is in no optimizer, and moves to values that the weights never had. A list or dict
is found through the script's variables, and is not followed if the script builds it anew at each step.
"""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from torchtitan_lite.compat.tensors import holds_no_values, local_tensor
from torchtitan_lite.compat.training_loop import saved_buffer_names
from torchtitan_lite.probe.context import Unreadable
from torchtitan_lite.probe.model import ParameterRegistry
from torchtitan_lite.probe.names import named_modules, unique_parameters
from torchtitan_lite.probe.record.variables import script_objects
from torchtitan_lite.probe.tensors import fingerprints, shard_of

# An average stays near the weights. Gradients and optimizer state have the same shapes, and unrelated values.
_FARTHEST_COPY = 0.5
# Other subclasses could run the script's own code on a lookup.
_CONTAINERS = (list, dict, OrderedDict)

Lookups = dict[str, Callable[[], object]]
"""By name, a function that gives what the script keeps there now. It may put a new tensor there at every step."""


def module_lookups(model: nn.Module, with_parameters: bool) -> Lookups:
    """Of the buffers, only those that belong in a checkpoint, such as a batch norm's running mean."""
    parameters = unique_parameters(model) if with_parameters else {}
    lookups: Lookups = {}
    for prefix, module in named_modules(model):
        own = [name for name, _ in nn.Module.named_parameters(module, recurse=False) if prefix + name in parameters]
        for name in (*own, *saved_buffer_names(module)):
            lookups[prefix + name] = partial(lambda at, name: getattr(at(), name, None), weakref.ref(module), name)
    return lookups


def copy_in_module(module: nn.Module, registry: ParameterRegistry) -> nn.Module | None:
    """The module, or what it wraps, if it has a trained model's names, shapes and dtypes but tensors of its own."""

    def is_copy(name: str, copy: torch.Tensor) -> bool:
        tracked = registry.by_name.get(name)
        if tracked is None or copy is tracked.tensor or nn.parameter.is_lazy(copy) or copy.is_meta:
            return False
        return copy.shape == tracked.shard.shape and copy.dtype in (tracked.tensor.dtype, torch.float32)

    parameters = unique_parameters(module)
    if not parameters or not registry.optimized_ids().isdisjoint(map(id, parameters.values())):
        return None
    if all(is_copy(*entry) for entry in parameters.items()):
        return module
    holders = [child for child in module.children() if any(True for _ in child.parameters())]
    return copy_in_module(holders[0], registry) if len(holders) == 1 else None


def copies_in_containers(model: nn.Module, known: Iterable[object]) -> Iterator[tuple[str, Lookups]]:
    """As diffusers' `EMAModel` keeps them. A container that shares memory with a `known` tensor is left out."""
    everything = unique_parameters(model)
    trained = {name: parameter for name, parameter in everything.items() if parameter.requires_grad}
    taken = _addresses([*everything.values(), *known])
    for variable, container in script_objects() if trained else ():
        if type(container) not in _CONTAINERS or len(container) < len(trained):
            continue
        if found := _entries(container, everything) or _entries(container, trained):
            copies, weights = [copy for _, copy in found.values()], [everything[name] for name in found]
            if taken.isdisjoint(_addresses(copies)) and are_near(copies, weights):
                taken |= _addresses(copies)
                holder = [container]
                yield variable, {name: partial(_item, holder, key) for name, (key, _) in found.items()}


def _item(holder: list[Any], key: Any) -> object:
    # A list or dict has no weak references, so it is let go once the script no longer holds it.
    if sys.getrefcount(holder[0]) <= 2:
        holder[0] = {}
    with suppress(LookupError):
        return holder[0][key]
    return None


def _entries(container: Any, parameters: dict[str, torch.Tensor]) -> dict[str, tuple[Any, Any]]:
    """By parameter, a key and a tensor of the same shape, found by name or in order. Empty if one has none."""
    if isinstance(container, dict) and all(name in container for name in parameters):
        items: list[tuple[Any, Any]] = [(name, container.get(name)) for name in parameters]
    elif len(container) == len(parameters):
        items = list(container.items() if isinstance(container, dict) else enumerate(container))
    else:
        return {}
    found = dict(zip(parameters, items, strict=False))  # Another thread may have changed the container.
    fits = all(name in found and _is_like(found[name][1], parameter) for name, parameter in parameters.items())
    return found if fits else {}


def _is_like(value: Any, parameter: torch.Tensor) -> bool:
    if not issubclass(type(value), torch.Tensor) or any(map(nn.parameter.is_lazy, (value, parameter))):
        return False
    if holds_no_values(value) or value.is_nested or parameter.is_nested:
        return False
    return value.is_floating_point() and value.shape == parameter.shape


def _addresses(values: Iterable[object]) -> set[int]:
    addresses = set()
    for tensor in (value for value in values if isinstance(value, torch.Tensor)):
        with suppress(RuntimeError, ValueError):  # Sparse and lazy tensors have none.
            addresses.add(local_tensor(tensor).data_ptr())
    return addresses - {0}


def are_near(copies: list[torch.Tensor], weights: list[torch.Tensor]) -> bool:
    try:
        shards = [shard_of(weight) for weight in weights]
        if shards != [shard_of(copy) for copy in copies]:
            return False
        ours, theirs = (fingerprints(tensors, shards)[:, 1:] for tensors in (copies, weights))
    except Unreadable:
        return False
    return bool(np.linalg.norm(ours - theirs) < _FARTHEST_COPY * np.linalg.norm(theirs))
