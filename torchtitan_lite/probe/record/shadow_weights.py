"""Finds copies of a model's weights that a script keeps in a list or a dict, as diffusers' `EMAModel` does."""

import gc
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from torchtitan_lite.compat.tensors import holds_no_values, local_tensor
from torchtitan_lite.probe.context import Unreadable
from torchtitan_lite.probe.names import named_parameters
from torchtitan_lite.probe.tensors import fingerprints, shard_of

# An average stays near the weights. Gradients and optimizer state have the same shapes, and unrelated values.
_FARTHEST_COPY = 0.5
# Other subclasses could run the script's own code on a lookup.
_CONTAINERS = (list, dict, OrderedDict)


@dataclass(eq=False)
class ShadowWeights:
    container: Any
    keys: dict[str, Any]
    """By parameter name: the position or key of its copy."""

    def tensor(self, name: str) -> object:
        # A list or dict has no weak references, so it is let go once the script no longer holds it.
        if sys.getrefcount(self.container) <= 2:
            self.container = {}
        try:
            return self.container[self.keys[name]]
        except LookupError:
            return None


def find_shadow_weights(model: nn.Module, known: Iterable[torch.Tensor]) -> Iterator[ShadowWeights]:
    """`known` are the tensors that are recorded anyway. A container that shares their memory is left out."""
    unique: dict[int, tuple[str, torch.Tensor]] = {}
    for name, parameter in named_parameters(model):
        unique.setdefault(id(parameter), (name, parameter))
    everything = dict(unique.values())
    trained = {name: parameter for name, parameter in everything.items() if parameter.requires_grad}
    if not trained:
        return
    taken = _addresses([*everything.values(), *known])
    for container in gc.get_objects():
        if type(container) not in _CONTAINERS or len(container) < len(trained):
            continue
        if found := _entries(container, everything) or _entries(container, trained):
            copies, weights = [copy for _, copy in found.values()], [everything[name] for name in found]
            if taken.isdisjoint(_addresses(copies)) and _are_near(copies, weights):
                taken |= _addresses(copies)
                yield ShadowWeights(container, {name: key for name, (key, _) in found.items()})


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


def _addresses(tensors: Iterable[torch.Tensor]) -> set[int]:
    addresses = set()
    for tensor in tensors:
        with suppress(RuntimeError, ValueError):  # Sparse and lazy tensors have none.
            addresses.add(local_tensor(tensor).data_ptr())
    return addresses - {0}


def _are_near(copies: list[torch.Tensor], weights: list[torch.Tensor]) -> bool:
    try:
        shards = [shard_of(weight) for weight in weights]
        if shards != [shard_of(copy) for copy in copies]:
            return False
        ours, theirs = (fingerprints(tensors, shards)[:, 1:] for tensors in (copies, weights))
    except Unreadable:
        return False
    return bool(np.linalg.norm(ours - theirs) < _FARTHEST_COPY * np.linalg.norm(theirs))
