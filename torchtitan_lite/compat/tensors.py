"""Private torch APIs for reading tensors without side effects."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import GradientEdge

F = TypeVar("F", bound=Callable[..., Any])


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's plain values. `to_local()` would go through autograd, which is several times slower."""
    if is_dtensor(tensor):
        tensor = cast(Any, tensor)._local_tensor
    while hasattr(tensor, "__tensor_flatten__"):
        # A wrapper, such as float8's around a weight, keeps the values in its first inner tensor.
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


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


def node_outputs(node: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each tensor that an autograd node's forward returned."""
    try:
        return [(tuple(meta.shape), meta.dtype) for meta in node._input_metadata]
    except RuntimeError:
        return []  # A nested tensor has no single shape, and an output that needs no gradient has no dtype.


def autograd_nodes(roots: Iterable[Any]) -> Iterator[Any]:
    """Each node of the graph that leads to the roots, once, in an order that depends only on the graph."""
    pending = [root.grad_fn for root in roots if isinstance(root, torch.Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending.extend(following for following, _ in node.next_functions)


def hidden_from_dynamo(function: F) -> F:
    """Like `torch.compiler.disable`, but dynamo is not imported until the first call."""

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:  # torch stores an attribute on it, which a bound method refuses.
        return function(*args, **kwargs)

    return cast(F, torch._disable_dynamo(plain))


def autograd_list(value: Any) -> list[Any]:
    """The roots, gradients or inputs of a backward pass, in whichever form autograd was given them."""
    if isinstance(value, GradientEdge) or not isinstance(value, tuple | list | dict):  # An edge is a named tuple.
        return [value]
    return list(value.values() if isinstance(value, dict) else value)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
