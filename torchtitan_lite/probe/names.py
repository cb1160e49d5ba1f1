"""The one way in which records name modules and parameters: by their path in the model, without wrappers."""

import gc
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

import torch
from torch import nn

from torchtitan_lite.compat.training_loop import WRAPPER_CHILDREN


@dataclass(frozen=True)
class ParameterOwner:
    """The root model that holds a parameter, and the parameter's path in it."""

    path: str
    model: "weakref.ref[nn.Module]"


def named_modules(module: nn.Module, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Each module with the prefix of its parameters' names. A wrapper and the module inside it have one prefix."""
    yield prefix, module
    children, above = list(module.named_children()), (*above, id(module))
    for name, child in children:
        if id(child) not in above:  # A module may refer to its parent.
            is_wrapped = name in WRAPPER_CHILDREN or (name == "module" and _only_wraps(module, child))
            yield from named_modules(child, prefix if is_wrapped else f"{prefix}{name}.", above)


def module_names(root: nn.Module) -> dict[nn.Module, str]:
    """A module that is used in two places has its first name."""
    names: dict[nn.Module, str] = {}
    for prefix, module in named_modules(root):
        names.setdefault(module, prefix.removesuffix("."))
    return names


def named_parameters(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A tied parameter comes once for each name."""
    for prefix, module in named_modules(model):
        for name, parameter in nn.Module.named_parameters(module, recurse=False):
            yield prefix + name, parameter


def unique_parameters(model: nn.Module) -> dict[str, torch.Tensor]:
    """A tied parameter has its first name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, parameter in named_parameters(model):
        found.setdefault(id(parameter), (name, parameter))
    return dict(found.values())


def named_buffers(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in named_modules(model):
        for name, buffer in nn.Module.named_buffers(module, recurse=False):
            yield prefix + name, buffer


def free_name(path: str, is_taken: Callable[[str], bool]) -> str:
    """Two live models, such as a generator and a discriminator, can both have a "0.weight"."""
    return next(name for copy in count(1) if not is_taken(name := path if copy == 1 else f"model{copy}.{path}"))


def without_wrappers(key: str) -> str:
    """For a key of a state dict, whose modules are not at hand."""
    return ".".join(part for part in key.split(".") if part != "module" and part not in WRAPPER_CHILDREN)


def find_owners() -> tuple[list[nn.Module], dict[int, ParameterOwner]]:
    """The live root models, and by id each parameter's owner: the largest of them that holds it."""
    models = [(model, parameters) for model in _root_modules() if (parameters := list(named_parameters(model)))]
    owners: dict[int, ParameterOwner] = {}
    for model, parameters in sorted(models, key=lambda entry: -len(entry[1])):
        for path, parameter in parameters:
            owners.setdefault(id(parameter), ParameterOwner(path, weakref.ref(model)))
    return [model for model, _ in models], owners


def _root_modules() -> list[nn.Module]:
    # The garbage collector finds copies and unpickled models too, which no registration hook sees.
    modules = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in nn.Module.children(module)}
    return [module for module in modules if id(module) not in children]


def _only_wraps(module: nn.Module, child: nn.Module) -> bool:
    """As DDP, DeepSpeed's engine and most hand-written wrappers do."""
    others = (nn.Module.parameters(other) for other in module.children() if other is not child)
    return not any(True for held in (nn.Module.parameters(module, recurse=False), *others) for _ in held)
