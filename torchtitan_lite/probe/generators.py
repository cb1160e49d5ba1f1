"""The random number generators that a script may draw from, by name, and their states."""

import pickle
import random
import sys
import zlib
from collections.abc import Iterator, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from torchtitan_lite.probe.calls import PLUMBING
from torchtitan_lite.probe.hardware import generators

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_ATTRIBUTE_DEPTH = 2


def global_generators() -> dict[str, Any]:
    on_cpu, *on_gpus = generators()
    named = {f"torch on GPU {number}": generator for number, generator in enumerate(on_gpus)}
    return {"torch": on_cpu, **named, "numpy.random": np.random, "random": random}


def own_generators() -> dict[str, Any]:
    """Those in the variables of the script's running functions, and in those variables' attributes."""
    found: dict[int, tuple[str, Any]] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        is_library = "-packages" in frame.f_code.co_filename or frame.f_globals.get("__name__", "").startswith(PLUMBING)
        for variables in () if is_library else (frame.f_locals, frame.f_globals):
            for name, generator in _generators_in(variables, _ATTRIBUTE_DEPTH):
                found.setdefault(id(generator), (f"`{name}`", generator))
        frame = frame.f_back
    return dict(found.values())


def _generators_in(variables: Mapping[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in list(variables.items()):
        kind = type(value)  # `isinstance` could run a proxy's code.
        if kind in _KINDS:
            yield name, value
        elif depth and kind.__dictoffset__ and not issubclass(kind, (type, ModuleType, FunctionType)):
            try:
                attributes = object.__getattribute__(value, "__dict__")
            except AttributeError:
                continue
            yield from ((f"{name}.{path}", found) for path, found in _generators_in(attributes, depth - 1))


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "setstate", None) or generator.set_state)(state)


def state_hashes(named: Mapping[str, Any]) -> dict[str, int]:
    return {name: zlib.crc32(pickle.dumps(get_state(generator))) for name, generator in named.items()}
