"""Private torch APIs for sending collectives through copies of the job's process groups."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from torchtitan_lite.compat.interception import replaced

_METHOD_STEMS = ("allreduce", "allgather", "all_gather", "alltoall", "all_to_all", "reduce", "broadcast", "barrier")
_OTHER_METHODS = ("gather", "scatter", "send", "recv", "recv_anysource")
# NCCL takes any shapes for these, as long as the elements add up. gloo compares the shapes.
_COUNT_ELEMENTS = ("allgather", "all_gather", "reduce_scatter")
_FUNCTIONAL = (
    "all_reduce",
    "all_reduce_coalesced",
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
    "all_to_all_single",
    "broadcast",
)
_LATER_FUNCTIONAL = ("reduce", "gather", "scatter")

Redirect = Callable[[dist.ProcessGroup, str, tuple[Any, ...]], dist.ProcessGroup]
"""Takes a collective's group, name and arguments, and returns the group to run it on."""


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def gloo_group(store: dist.Store, name: str, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    """A group that `new_group` does not count, so that the job's own later groups keep their names."""
    group = cast(Any, dist.ProcessGroup(store, rank, size))
    backend = cast(Any, _distributed_c10d).ProcessGroupGloo(store, rank, size, timeout)
    kind = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)
    group._set_group_name(name)
    _distributed_c10d._register_process_group(cast(Any, name), group)
    return group


@contextmanager
def redirected_collectives(redirect: Redirect) -> Iterator[None]:
    """GPU tensors pass through the CPU, since gloo has no CUDA path for some collectives, and crashes in them."""

    def method(group: Any, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        copy = redirect(group, name, args)
        if copy is group or not (on_gpu := _gpu_tensors(args)):
            return original(copy, *args, **kwargs)
        on_cpu = {id(tensor): tensor.detach().cpu() for tensor in on_gpu}
        staged = tree_map_only(torch.Tensor, lambda tensor: on_cpu.get(id(tensor), tensor), args)
        if name.lstrip("_").startswith(_COUNT_ELEMENTS) and isinstance(args[0], torch.Tensor):
            staged = tree_map_only(torch.Tensor, lambda tensor: tensor.view(-1), staged)
        work = original(copy, *staged, **kwargs)
        work.wait()
        for output in _gpu_tensors(args[0]):
            output.data.copy_(on_cpu[id(output)])
        return work

    def functional(name: str, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        *rest, group = args
        group = _distributed_c10d._resolve_process_group(cast(Any, group)) if isinstance(group, str) else group
        copy = redirect(group, name, tuple(rest))
        if copy is group or not (on_gpu := _gpu_tensors(rest)):
            return original(*rest, copy.group_name, **options)
        outputs = original(*tree_map_only(torch.Tensor, torch.Tensor.cpu, rest), copy.group_name, **options)
        return tree_map_only(torch.Tensor, lambda output: operators.wait_tensor(output).to(on_gpu[0].device), outputs)

    names = [name for name in vars(dist.ProcessGroup) if name.lstrip("_").startswith(_METHOD_STEMS)]
    operators = torch.ops._c10d_functional
    with ExitStack() as stack:
        for name in (*names, *_OTHER_METHODS):
            wrapper = functools.partialmethod(method, name, getattr(dist.ProcessGroup, name))
            stack.enter_context(replaced(dist.ProcessGroup, name, wrapper))
        for name in (*_FUNCTIONAL, *(name for name in _LATER_FUNCTIONAL if hasattr(operators, name))):
            stack.enter_context(replaced(operators, name, _Operator(name, getattr(operators, name), functional)))
        yield


def _gpu_tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]


class _Operator:
    """Calls go through `around`. Attributes, such as `default`, are the operator's own."""

    def __init__(self, name: str, operator: Any, around: Callable[..., Any]) -> None:
        self._operator = operator
        self._call = functools.partial(around, name, operator)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._call(*args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._operator, name)
