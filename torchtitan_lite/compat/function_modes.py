"""Private torch APIs for the stack of function modes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.compat.interception import Target, intercept

RUN_BACKWARD: Target = ("torch.autograd", "_engine_run_backward")
NEW_THREAD: Target = ("threading", "Thread._bootstrap_inner")


def function_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


def keep_on(mode: TorchFunctionMode) -> None:
    """Turn the mode on for good: in this thread, in later threads, and in code that a backward pass calls."""

    def with_mode(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if mode in torch.overrides._get_current_function_mode_stack():
            return original(*args, **kwargs)
        with mode:
            return original(*args, **kwargs)

    # After a graph break, dynamo would compile the handler as a frame of its own, and reuse it for other functions.
    never_trace(type(mode).__torch_function__)
    mode.__enter__()
    intercept(NEW_THREAD, with_mode)
    # torch turns a mode off while the mode handles a call, and backward() is one such call.
    intercept(RUN_BACKWARD, with_mode)


def unwrapped(function: Any) -> Any:
    """torch gives a mode the function that it finds by name, with the wrappers that the call has already passed."""
    is_ours = hasattr(function, "__wrapped__") and function.__module__ == "torch.distributed.distributed_c10d"
    return inspect.unwrap(function) if is_ours else function
