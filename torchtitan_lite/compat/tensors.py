"""Private torch APIs for reading tensors without side effects."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

Dropout, BatchNorm = torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

F = TypeVar("F", bound=Callable[..., Any])


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = None if type(tensor) in PLAIN_TYPES else sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's plain values. `to_local()` would go through autograd, which is several times slower."""
    if is_dtensor(tensor):
        tensor = cast(Any, tensor)._local_tensor
    while type(tensor) not in PLAIN_TYPES and hasattr(tensor, "__tensor_flatten__"):
        # A wrapper, such as float8's around a weight, keeps the values in its first inner tensor.
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def finished_values(tensor: torch.Tensor) -> torch.Tensor:
    """Like `local_tensor`, but it waits for a collective that is still writing the values."""
    while hasattr(tensor, "__tensor_flatten__"):
        is_pending = type(tensor).__name__ == "AsyncCollectiveTensor"
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        if is_pending:
            torch.ops._c10d_functional.wait_tensor(tensor)
    # Reading storage that a sharding library has freed would crash the process.
    if tensor.layout == torch.strided and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError("a tensor's storage was freed")
    return tensor.detach()


def has_partial_sums(tensor: torch.Tensor) -> bool:
    return is_dtensor(tensor) and any(placement.is_partial() for placement in cast(Any, tensor).placements)


def holds_no_values(tensor: torch.Tensor) -> bool:
    local = local_tensor(tensor)
    return isinstance(local, FakeTensor) or local.is_meta


def is_sharding(placement: Any) -> bool:
    return hasattr(placement, "_split_tensor")


def shard_indices(placement: Any, indices: range | np.ndarray, pieces: int, piece: int) -> range | np.ndarray:
    """The part of `indices` that a sharding placement, strided or not, gives to one coordinate."""
    if not hasattr(placement, "split_factor"):
        size = -(-len(indices) // pieces)
        return indices[piece * size : (piece + 1) * size]
    listed = torch.arange(len(indices), dtype=torch.int32, device="cpu").view([1] * placement.dim + [-1])
    held = placement._split_tensor(listed, pieces, with_padding=False)[0][piece].reshape(-1).numpy()
    if len(held) and held[-1] - held[0] == len(held) - 1:
        return indices[held[0] : held[-1] + 1]
    return held.astype(np.int64) + indices.start if isinstance(indices, range) else indices[held]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. A copy to the host would end the capture with an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_being_traced() -> bool:
    """Whether a tracer, a function transform or a CUDA graph would capture the operators that run now."""
    return (
        torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or is_capturing()
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides operators from autograd and from dispatch modes. Selective checkpointing counts those that it sees."""
    with torch.no_grad(), _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
        yield


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Also turns off function modes, which may change dtypes and devices, as the float64 control does."""
    with torch._C.DisableTorchFunction(), unobserved():
        yield


def hidden_from_dynamo(function: F) -> F:
    """Like `torch.compiler.disable`, but dynamo is not imported until the first call."""

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:  # torch stores an attribute on it, which a bound method refuses.
        return function(*args, **kwargs)

    return cast(F, torch._disable_dynamo(plain))


def is_compiled_function(function: Callable[..., Any]) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")
