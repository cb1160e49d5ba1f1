"""Reads a gradient just before each write of the script's, between a backward pass and the update.

Version counters would miss a write through `.data`, and cannot tell the line. So a function mode sees the writes.

The reduction has ended at the first reading that the most ranks share, bit for bit. After a reduction by hand,
dividing by the ranks or scaling by one factor in most steps is part of it. Unscaling and torch's first clipping by
norm are checked, and any other write is an edit that only a reference can judge. An edit is taken for part of the
reduction, and so fails, if it is made in a separate buffer, or by compiled or native code before any other write.
If all ranks read the same samples, a wrong reduction by hand may be taken for an edit.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchtitan_lite.compat.function_modes import function_modes, set_function_modes
from torchtitan_lite.compat.tensors import hidden_from_dynamo, local_tensor, unobserved
from torchtitan_lite.probe.calls import PLUMBING
from torchtitan_lite.probe.replay.ambient import is_library
from torchtitan_lite.probe.replay.findings import GradientSum
from torchtitan_lite.probe.replay.values import tensors_in

# These reduce, unscale and clear gradients, and those writes are no edits.
_TORCH_TRAINING = ("torch.distributed.", "torch.amp.", "torch.optim.", "torch.nn.modules.")


class GradientWrites(TorchFunctionMode):
    """It is off during a module's call, where compiled code would be compiled again for it."""

    def __init__(self, guard: Callable[[], AbstractContextManager[None]]) -> None:
        self.is_watching = False
        self._guard = guard
        self._addresses: dict[GradientSum, range] = {}
        self._before_write = hidden_from_dynamo(self._read_targets)

    def watch(self, sums: Iterable[GradientSum]) -> None:
        self._addresses = {total: _addresses(total.parameter.grad) for total in sums}
        self.resume(bool(self._addresses))

    def pause(self) -> bool:
        """False if the mode is not on this thread's stack, as when it is itself handling `Tensor.backward`."""
        if is_on := self in (modes := function_modes()):
            set_function_modes([mode for mode in modes if mode is not self])
            self.is_watching = False
        return is_on

    def resume(self, was_on: bool) -> None:
        if was_on and not self.is_watching:
            set_function_modes([self, *function_modes()])  # At the bottom, since a `with` block pops the top one.
            self.is_watching = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        written = self._before_write(func, args, kwargs or {})
        result = func(*args, **kwargs or {})
        for total in written:
            self._addresses[total] = _addresses(total.parameter.grad)
        return result

    def _read_targets(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[GradientSum]:
        name, written = getattr(func, "__name__", ""), []
        in_place = name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_") or name == "numpy"
        if not in_place and "out" not in kwargs:
            return []
        with self._guard(), unobserved():
            if name == "__set__" and func.__self__.__name__ == "grad":
                written = [t for t in self._addresses if t.parameter is args[0] and args[0].grad is not args[1]]
            else:
                spans = list(map(_addresses, tensors_in(kwargs.get("out", args[:1] or kwargs), 0)))
                held = self._addresses.items()
                written = [t for t, at in held if any(at.start < s.stop and s.start < at.stop for s in spans)]
            if written and (line := script_line(_TORCH_TRAINING)):
                for total in written:
                    total.before_write(line)
        return written


def script_line(unless_inside: tuple[str, ...] = ()) -> str | None:
    """As `file:line`, the innermost line of the script's own code, or else of the library that it trains with."""
    found: list[str] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if not found and module.startswith(unless_inside):
            return None
        if not module.startswith(PLUMBING) and frame.f_code.co_name != "__torch_function__":
            found.append(f"{file}:{line}")
            if not is_library(file):
                return found[-1]
    return found[0] if found else None


def _addresses(tensor: Tensor | None) -> range:
    """The memory that a tensor spans. Gradients may be views of one flat buffer."""
    if tensor is None or not (local := local_tensor(tensor)).numel():
        return range(0)
    if local.layout != torch.strided or local.is_nested:
        return range(id(local), id(local) + 1)
    last = sum((size - 1) * stride for size, stride in zip(local.shape, local.stride(), strict=True))
    return range(local.data_ptr(), local.data_ptr() + (last + 1) * local.element_size())
