"""Private torch APIs for watching the calls of all modules inside a model, and reading their tensors unnoticed."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from torchtitan_lite.compat.interception import Target
from torchtitan_lite.compat.module_calls import replace_module_call
from torchtitan_lite.compat.tensors import hidden_from_dynamo

DEVICE_MODE_EXIT: Target = ("torch.utils._device", "DeviceContext.__exit__")


class CallWatcher(Protocol):
    is_watching: bool

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns a token for `after_call`, or None if this call is of no interest."""

    def after_call(self, token: Any, output: Any, returned: bool) -> None:
        """`returned` is false if the module raised."""


def watch_module_calls(watcher: CallWatcher) -> None:
    """The watcher sees a call outside the module's hooks. It does not see calls inside a compiled graph."""
    original = nn.Module.__call__
    before, after = hidden_from_dynamo(watcher.before_call), hidden_from_dynamo(watcher.after_call)

    @functools.wraps(original)
    def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not watcher.is_watching or (token := before(module, args, kwargs)) is None:
            return original(module, *args, **kwargs)
        try:
            output = original(module, *args, **kwargs)
        except BaseException:
            after(token, None, False)
            raise
        after(token, output, True)
        return output

    replace_module_call(watched)


def is_being_traced() -> bool:
    """Whether a tracer, a function transform or a CUDA graph would capture the operators that run now."""
    return (
        torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides operators from autograd and from dispatch modes. Selective checkpointing counts those that it sees."""
    with torch.no_grad():
        if torch._C._len_torch_dispatch_stack():
            with _disable_current_modes():
                yield
        else:
            yield


def finished_values(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's plain values. It waits for a collective that is still writing them."""
    while hasattr(tensor, "__tensor_flatten__"):
        is_pending = type(tensor).__name__ == "AsyncCollectiveTensor"
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        if is_pending:
            torch.ops._c10d_functional.wait_tensor(tensor)
    # Reading storage that a sharding library has freed would crash the process.
    if tensor.layout == torch.strided and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError("a tensor's storage was freed")
    return tensor.detach()


def function_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


def is_compiled_function(function: Callable[..., Any]) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")
