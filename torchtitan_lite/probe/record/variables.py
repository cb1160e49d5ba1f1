"""The objects that the running script holds: its variables, and what they refer to."""

import inspect
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from torchtitan_lite.probe.calls import PLUMBING

# Enough for a trainer, its list of callbacks, a callback, its average and that one's tensors.
_DEPTH = 6
_MOST_OBJECTS = 50_000
# A longer container holds data.
_MOST_ITEMS = 512
_CONTAINERS = (dict, OrderedDict, list, tuple, set, deque)
_LEAVES = (type(None), bool, int, float, str, bytes, type, types.ModuleType, torch.Tensor)


def script_objects() -> Iterator[tuple[str, Any]]:
    """Each once, the nearest first, with a name such as "trainer.ema". None of the script's code is run."""
    pending = deque((name, value, _DEPTH) for name, value in _variables() if _holds_objects(value))
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        name, value, depth = pending.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
            for key, item in _contents(value) if depth else ():
                if _holds_objects(item):
                    is_name = type(key) is str and key.isidentifier()
                    pending.append((f"{name}.{key}" if is_name else name, item, depth - 1))


def _holds_objects(value: Any) -> bool:
    """Most of what a module holds is empty dicts of hooks."""
    return bool(value) if type(value) in _CONTAINERS else not issubclass(type(value), _LEAVES)


def _variables() -> Iterator[tuple[str, Any]]:
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith((*PLUMBING, "torchtitan_lite.launch.")):
            variables = frame.f_locals
            yield from [*variables.items(), *frame.f_globals.items()]
            # Before Python 3.13 the frame keeps this copy of its variables, which would keep their values alive.
            if (
                frame.f_code.co_flags & inspect.CO_OPTIMIZED
                and type(variables) is dict
                and sys.getrefcount(variables) <= 3
            ):
                variables.clear()
        frame = frame.f_back


def _contents(value: Any) -> list[tuple[object, Any]]:
    kind = type(value)
    if kind in (list, tuple, deque):
        return [("", item) for item in list(value)] if len(value) <= _MOST_ITEMS else []
    if kind in (dict, OrderedDict):
        return list(value.items()) if len(value) <= _MOST_ITEMS else []
    if kind is types.MethodType:
        return [("", value.__self__)]
    with suppress(AttributeError, TypeError, ValueError):
        if kind is types.FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return [(name, cell.cell_contents) for name, cell in cells]
        return list(object.__getattribute__(value, "__dict__").items())
    return []
