"""Copies a model and its inputs, so that the twin can run without changing anything of the script's.

`copy.deepcopy` does not do: it refuses FSDP modules and tensors with a graph, copies hooks and whole trainers, and
leaves closures pointing at the original model.
"""

import copy
import enum
import functools
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from torchtitan_lite.compat import twins
from torchtitan_lite.compat.flat_parameters import is_sharded_leaf
from torchtitan_lite.compat.tensors import finished_values, is_compiled_function, is_dtensor
from torchtitan_lite.probe.replay.values import LIBRARIES, NotReplayable, Slots

# How many objects deep a model's attributes are copied. Beyond that the twin shares them with the script.
_OBJECT_DEPTH = 3
_MOST_OBJECTS = 500_000
_ATOMS = (type(None), bool, int, float, str, bytes, type, enum.Enum, types.ModuleType, torch.dtype, torch.device)
_SHARED_PACKAGES = frozenset(
    {"torch", "deepspeed", "logging", "threading", "queue", "multiprocessing", "concurrent", "weakref"}
)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Copier:
    """Modules lose their wrappers and hooks. The two functions give the copies of parameters and of other tensors."""

    def __init__(
        self,
        parameter: Callable[[Tensor], Tensor],
        tensor: Callable[[Tensor], Tensor],
        slots: Slots | None = None,
        unparallelize: bool = False,
    ) -> None:
        """With `unparallelize`, modules also lose their process groups, and any `forward` but their class's."""
        self._slots, self._unparallelize = slots or {}, unparallelize
        self.script_hooks: list[str] = []
        """The names of the script's hooks that were left out."""
        self.module_ids: set[int] = set()
        """Of the copies."""
        self._parameter, self._tensor = parameter, tensor
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any, depth: int = _OBJECT_DEPTH) -> Any:
        if isinstance(value, _ATOMS):
            return value
        if id(value) not in self._copies:
            if len(self._copies) > _MOST_OBJECTS:
                raise NotReplayable("too_many_objects")
            self._remember(value, self._new_copy(value, depth))
        return self._copies[id(value)][1]

    def _remember(self, value: Any, copied: Any) -> Any:
        self._copies[id(value)] = value, copied  # Holding the value keeps its id from being reused.
        return copied

    def _new_copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor) and is_sharded_leaf(value):
            return value  # Only the wrapper's own bookkeeping leads here. The twin's modules get stand-ins.
        if isinstance(value, Tensor):
            return self._parameter(value) if isinstance(value, nn.Parameter) else self._tensor(value)
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict | list | tuple | deque | set):
            return self._container(value, depth)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.copy(value.__func__, depth), self.copy(value.__self__, depth))
        if isinstance(value, types.FunctionType):
            return self._function(value, depth)
        if isinstance(value, functools.partial):
            parts = (value.func, value.args, value.keywords)
            function, args, keywords = (self.copy(part, depth) for part in parts)
            return functools.partial(function, *args, **keywords)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, (*_GENERATORS, np.ndarray)):
            return copy.deepcopy(value)
        return self._object(value, depth)

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            items = [self.copy(item, depth) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        copied = self._remember(value, copy.copy(value))
        if not isinstance(value, set):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (new := self.copy(item, depth)) is not item:
                    copied[key] = new
        return copied

    def _module(self, module: nn.Module) -> nn.Module:
        if (inner := twins.wrapped_module(module)) is not None:
            self.script_hooks += script_hooks(hook for name in twins.CALL_HOOKS for hook in vars(module)[name].values())
            _add_casts(twin := self.copy(inner), module)
            return twin
        if isinstance(module, torch.jit.ScriptModule):
            raise NotReplayable("torchscript")
        twin = self._remember(module, object.__new__(twins.plain_class(module)))
        self.module_ids.add(id(twin))
        nn.Module.__init__(twin)
        slots = self._slots.get(id(module), {})
        for name, value in list(vars(module).items()):
            if name in slots or (self._unparallelize and name == "forward"):
                continue
            if self._unparallelize and isinstance(value, ProcessGroup | DeviceMesh):
                vars(twin)[name] = None
            elif name == "_parameters":
                held = dict(dict.items(value)) | slots
                vars(twin)[name] = {key: self.copy(item) for key, item in held.items() if slots.get(key, 0) is not None}
            elif name in twins.MODULE_CONTENTS or name not in twins.MODULE_INTERNALS:
                vars(twin)[name] = self.copy(value)
            elif name in twins.CALL_HOOKS:
                vars(twin)[name].update({key: hook for key, hook in value.items() if _is_part_of_the_model(hook)})
                self.script_hooks += script_hooks(value.values())
        _add_casts(twin, module)
        return twin

    def _function(self, function: types.FunctionType, depth: int) -> Any:
        """A closure may hold the model, as a `forward` that was wrapped for checkpointing does."""
        if not function.__closure__ or not depth:
            return function
        if is_compiled_function(function) and hasattr(function, "__wrapped__"):
            return self.copy(function.__wrapped__, depth)
        cells = tuple(types.CellType() for _ in function.__closure__)
        copied = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        copied.__kwdefaults__ = function.__kwdefaults__
        vars(copied).update(vars(function))
        self._remember(function, copied)
        for cell, original in zip(cells, function.__closure__, strict=True):
            if original != types.CellType():  # An empty cell has no contents to read.
                cell.cell_contents = self.copy(original.cell_contents, depth)
        return copied

    def _object(self, value: Any, depth: int) -> Any:
        kind = type(value)
        is_shared = kind.__module__.partition(".")[0] in _SHARED_PACKAGES or hasattr(kind, "__del__")
        # An object without attributes may be a sentinel, which is compared by identity.
        if is_shared or not depth or not getattr(value, "__dict__", None) or bool(getattr(kind, "__slots__", None)):
            return value
        try:
            copied = self._remember(value, object.__new__(kind))
        except TypeError:  # Part of its state is in C.
            return value
        vars(copied).update({name: self.copy(item, depth - 1) for name, item in list(vars(value).items())})
        return copied


def snapshot_tensor(tensor: Tensor) -> Tensor:
    values = tensor.detach() if is_dtensor(tensor) or type(tensor) is Tensor else _unwrapped(tensor)
    return values.clone().requires_grad_(tensor.requires_grad)


def _unwrapped(tensor: Tensor) -> Tensor:
    return finished_values(tensor) if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor.detach()


def script_hooks(hooks: Any) -> Iterator[str]:
    """The names of the hooks that neither torch nor the probe registered."""
    for hook in hooks:
        function = getattr(hook, "func", hook)
        if not (getattr(function, "__module__", None) or "").startswith(LIBRARIES):
            yield getattr(function, "__name__", type(function).__name__)


def _is_part_of_the_model(hook: Any) -> bool:
    """Weight norm, spectral norm and pruning compute a weight in a hook, and fake quantization rounds an output."""
    return isinstance(hook, _Cast) or (getattr(hook, "__module__", "") or "").startswith(
        ("torch.nn.utils.", "torch.ao.")
    )


class _Cast:
    """A hook that casts as FSDP's mixed precision does."""

    def __init__(self, dtype: torch.dtype, outputs: bool) -> None:
        self.dtype, self.outputs = dtype, outputs

    def __call__(self, module: nn.Module, args: Any, kwargs_or_output: Any) -> Any:
        values = kwargs_or_output if self.outputs else (args, kwargs_or_output)
        return tree_map_only(Tensor, lambda t: t.to(self.dtype) if t.is_floating_point() else t, values)


def _add_casts(twin: nn.Module, module: nn.Module) -> None:
    inputs, outputs = twins.fsdp_casts(module)
    if inputs is not None:
        twin.register_forward_pre_hook(_Cast(inputs, outputs=False), with_kwargs=True, prepend=True)
    if outputs is not None:
        twin.register_forward_hook(_Cast(outputs, outputs=True))
    vars(twin)[twins.HOOKS_WITH_KWARGS].update(
        {key: True for key, hook in vars(twin)[twins.CALL_HOOKS[0]].items() if isinstance(hook, _Cast)}
    )
