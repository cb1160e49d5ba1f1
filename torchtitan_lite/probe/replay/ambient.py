"""What a forward pass reads besides the model and its inputs: random state, autocast, and the script's globals."""

import copy
import functools
import random
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from torchtitan_lite.compat.function_modes import function_modes
from torchtitan_lite.probe.hardware import generators, random_states

Restore = Callable[[], object]
_LARGEST_GLOBAL = 1 << 20
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"
_NUMBERS = (bool, int, float)


class AmbientState:
    """As they are now. `classes` are the model's, whose methods name the globals that matter."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = set(classes)
        self._devices = ["cpu", "cuda"] if torch.cuda.is_initialized() else ["cpu"]
        self.autocast = {d: torch.get_autocast_dtype(d) for d in self._devices if torch.is_autocast_enabled(d)}
        self._modes = function_modes()
        self._torch_random = random_states()
        self._restores: list[Restore] = [
            *(functools.partial(one.set_state, one.get_state()) for one in generators()),
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        self._holders: list[Any] = [base for kind in self._classes for base in kind.__mro__]
        for kind in self._classes:
            for namespace, name in _globals_named_by(kind):
                if name in namespace:
                    self._restores.append(functools.partial(namespace.__setitem__, name, namespace[name]))
                    self._restores += _contents(namespace[name])
                    self._holders.append(namespace[name])
        self._numbers = self._numeric_attributes()

    def moved_attribute(self) -> str | None:
        """A number on a class or a global object, which is not restored, and which has changed since."""
        return next((name for _, name, _ in self._numeric_attributes() - self._numbers), None)

    def _numeric_attributes(self) -> set[tuple[int, str, str]]:
        tables = {id(holder): getattr(holder, "__dict__", {}) for holder in self._holders}
        return {(key, n, repr(v)) for key, table in tables.items() for n, v in table.items() if type(v) in _NUMBERS}

    def torch_drew_since(self) -> bool:
        return not all(map(torch.equal, self._torch_random, random_states()))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Afterwards everything is as it was before the block."""
        now = AmbientState(self._classes)
        try:
            self._restore()
            with ExitStack() as stack:
                for mode in self._modes:
                    if mode not in now._modes:  # A mode is off while it handles `Tensor.backward`.
                        stack.enter_context(mode)
                yield
        finally:
            now._restore()

    @contextmanager
    def autocasting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for device in self._devices:
                dtype = self.autocast.get(device)
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield

    def _restore(self) -> None:
        for restore in self._restores:
            restore()


def _contents(value: Any) -> list[Restore]:
    if isinstance(value, torch.Generator):
        return [functools.partial(value.set_state, value.get_state())]
    if type(value) is random.Random:
        return [functools.partial(value.setstate, value.getstate())]
    if isinstance(value, np.random.RandomState):
        return [functools.partial(value.set_state, value.get_state())]
    if isinstance(value, np.random.Generator):
        return [functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)]
    if isinstance(value, list | dict | set) and len(value) < _LARGEST_GLOBAL:
        return [functools.partial(_refill, value, copy.copy(value))]
    if type(value) is torch.Tensor and value.numel() < _LARGEST_GLOBAL and value.layout == torch.strided:
        return [functools.partial(_rewrite, value, value.detach().clone())]
    return []


def _refill(container: Any, contents: Any) -> None:
    def identities(held: Any) -> list[int]:
        return [id(item) for item in (held.values() if isinstance(held, dict) else held)]

    if identities(container) != identities(contents):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


def _rewrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.shape == values.shape and not torch.equal(tensor, values):
        tensor.data.copy_(values)


@functools.cache
def _globals_named_by(kind: type) -> list[tuple[dict[str, Any], str]]:
    """Those that the class's methods name, and the functions that they call in turn. Libraries are left out."""
    methods = [method for base in kind.__mro__ for name, method in vars(base).items() if name != "__init__"]
    pending = [method for method in methods if _is_the_scripts(method)]
    seen, found = set(pending), {}
    while pending:
        function = pending.pop()
        for name in _names_in(function.__code__):
            value = function.__globals__.get(name)
            if _is_the_scripts(value) and value not in seen:
                seen.add(value)
                pending.append(value)
            elif name in function.__globals__ and not isinstance(value, types.ModuleType):
                found[id(function.__globals__), name] = function.__globals__, name
    return list(found.values())


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_the_scripts(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and not is_library(function.__code__.co_filename)


def is_library(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(("<", _STANDARD_LIBRARY))
