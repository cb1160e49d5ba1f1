"""Private torch APIs for sending collectives through copies of the job's process groups."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d

from torchtitan_lite.compat.interception import replaced

_METHOD_STEMS = ("allreduce", "allgather", "all_gather", "alltoall", "all_to_all", "reduce", "broadcast", "barrier")
_OTHER_METHODS = ("gather", "scatter", "send", "recv", "recv_anysource")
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
    def method(group: Any, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(redirect(group, name, args), *args, **kwargs)

    def functional(name: str, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        *rest, group = args
        group = _distributed_c10d._resolve_process_group(cast(Any, group)) if isinstance(group, str) else group
        return original(*rest, redirect(group, name, tuple(rest)).group_name, **options)

    names = [name for name in vars(dist.ProcessGroup) if name.lstrip("_").startswith(_METHOD_STEMS)]
    operators = torch.ops._c10d_functional
    with ExitStack() as stack:
        for name in (*names, *_OTHER_METHODS):
            wrapper = functools.partialmethod(method, name, getattr(dist.ProcessGroup, name))
            stack.enter_context(replaced(dist.ProcessGroup, name, wrapper))
        for name in (*_FUNCTIONAL, *(name for name in _LATER_FUNCTIONAL if hasattr(operators, name))):
            stack.enter_context(replaced(operators, name, _Operator(name, getattr(operators, name), functional)))
        yield


class _Operator:
    """Calls go through `around`. Attributes, such as `default`, are the operator's own."""

    def __init__(self, name: str, operator: Any, around: Callable[..., Any]) -> None:
        self._operator = operator
        self._call = functools.partial(around, name, operator)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._call(*args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._operator, name)
