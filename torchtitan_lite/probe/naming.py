"""Finds the model behind an optimizer, and gives its parameters names that no wrapper changes."""

import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from torchtitan_lite.compat.training_loop import WRAPPER_CHILDREN, is_persistent

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass(frozen=True)
class Home:
    path: str
    model: "weakref.ref[nn.Module]"


def find_homes() -> dict[int, Home]:
    """By a parameter's id, the largest live model that holds it.

    Ids, because a reference would keep a dropped model in memory, and `swap_tensors` refuses a weak one.
    """
    # Asking the collector finds copies and unpickled models too, which no registration hook sees.
    modules = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    models = [(module, list(named_parameters(module))) for module in modules if id(module) not in children]
    homes: dict[int, Home] = {}
    for model, parameters in sorted(models, key=lambda entry: -len(entry[1])):
        for path, parameter in parameters:
            homes.setdefault(id(parameter), Home(path, weakref.ref(model)))
    return homes


def named_parameters(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Like the module's own method, but without wrappers' names. A tied parameter comes once for each name."""
    for prefix, module in _modules(model):
        for name, parameter in nn.Module.named_parameters(module, recurse=False):
            yield prefix + name, parameter


def saved_buffers(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that belong in a checkpoint, such as a batch norm's running mean."""
    for prefix, module in _modules(model):
        for name, buffer in nn.Module.named_buffers(module, recurse=False):
            if is_persistent(module, name):
                yield prefix + name, buffer


def _modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in module.named_children():
        is_wrapped = name in WRAPPER_CHILDREN or (name == "module" and isinstance(module, _DATA_PARALLEL))
        yield from _modules(child, prefix if is_wrapped else f"{prefix}{name}.")
