"""Private torch APIs for the stack of function modes."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import wrapt
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.overrides import TorchFunctionMode

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.compat.interception import Target, intercept

RUN_BACKWARD: Target = ("torch.autograd", "_engine_run_backward")
NEW_THREAD: Target = ("threading", "Thread._bootstrap_inner")

COMPILED_CHECKPOINT = tag_activation_checkpoint
"""What a mode is given for activation checkpointing in compiled code. Its body is traced with the mode off."""

Handler = Callable[..., Any]


def function_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


class Handlers(TorchFunctionMode):
    """Calls `handler(function, *args, **kwargs)` in place of some torch functions. Dynamo traces only `traceable`."""

    def __init__(self, eager: Mapping[Any, Handler], traceable: Mapping[Any, Handler] | None = None) -> None:
        super().__init__()
        self._eager = {**(traceable or {}), **eager}
        self._traceable = tuple((traceable or {}).items())
        self.otherwise: Handler | None = None
        """The handler of all other functions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            for known, traced in self._traceable:
                if func is known:
                    return traced(func, *args, **kwargs)
            return func(*args, **kwargs)
        func = unwrapped(func)
        handler = self._eager.get(func, self.otherwise)
        return handler(func, *args, **kwargs) if handler else func(*args, **kwargs)


_kept: list[TorchFunctionMode] = []


def keep_on(mode: TorchFunctionMode) -> None:
    """Turn the mode on for good: in this thread, in later threads, and in code that a backward pass calls."""
    # After a graph break, dynamo would compile the handler as a frame of its own, and reuse it for other functions.
    never_trace(type(mode).__torch_function__)
    mode.__enter__()
    if not _kept:
        intercept(NEW_THREAD, _with_kept_modes)
        # torch turns a mode off while the mode handles a call, and backward() is one such call.
        intercept(RUN_BACKWARD, _with_kept_modes)
    _kept.append(mode)


def _with_kept_modes(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for mode in [mode for mode in _kept if mode not in function_modes()]:
            stack.enter_context(mode)
        return original(*args, **kwargs)


def allow_modes_in_checkpoints() -> None:
    """Dynamo takes entering a mode for a side effect, which it refuses inside activation checkpointing."""
    setting = "skip_fwd_side_effects_in_bwd_under_checkpoint"
    wrapt.register_post_import_hook(lambda dynamo: setattr(dynamo.config, setting, True), "torch._dynamo")


def unwrapped(function: Any) -> Any:
    """torch gives a mode the function that it finds by name, with the wrappers that the call has already passed."""
    is_ours = hasattr(function, "__wrapped__") and function.__module__ == "torch.distributed.distributed_c10d"
    return inspect.unwrap(function) if is_ours else function
