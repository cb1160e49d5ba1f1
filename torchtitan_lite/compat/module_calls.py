"""Private torch APIs for watching a model's calls and a data loader's fetches, unseen by torch.compile."""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import torch
import wrapt
from torch import nn

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.compat.interception import Target

FETCH: Target = ("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch")
NEXT_BATCH: Target = ("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")
FSDP_MESH_CHOSEN: Target = ("torch.distributed.fsdp._fully_shard._fsdp_common", "DataParallelMeshInfo.__post_init__")

# Dynamo goes straight to `forward` only if `Module.__call__` is the function that these modules remember.
_REMEMBER_MODULE_CALL = ("torch._dynamo.utils", "torch._dynamo.variables.nn_module")


def watch_outermost_calls(before: Callable[..., Any], after: Callable[[Any], None]) -> None:
    """Run `before(module, args, kwargs)` ahead of each module call that is in no other, and `after` on its result.

    Calls inside compiled code or on other threads are not seen. Global module hooks would not do, since dynamo traces
    them and warns of them.
    """
    original = nn.Module.__call__
    is_inside, thread = False, threading.main_thread().ident

    @functools.wraps(original)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if torch.compiler.is_compiling() or is_inside or threading.get_ident() != thread:
            return original(self, *args, **kwargs)
        is_inside = True
        try:
            started = before(self, args, kwargs)
            output = original(self, *args, **kwargs)
            if started is not None:
                after(started)
            return output
        finally:
            is_inside = False

    replace_module_call(call)


def replace_module_call(call: Callable[..., Any]) -> None:
    """`call` must go straight to the function that it replaces while dynamo traces it."""

    def tell_dynamo(module: ModuleType) -> None:
        cast(Any, module).unpatched_nn_module_call = call

    never_trace(call, trace_callees=True)
    cast(Any, nn.Module).__call__ = call
    for name in _REMEMBER_MODULE_CALL:
        wrapt.register_post_import_hook(tell_dynamo, name)


def is_tracing() -> bool:
    """Whether something records or transforms operators, so that one more of the probe's would change its result."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread creates, in order."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return node._sequence_nr()


def own_parameter(module: nn.Module, name: str) -> torch.Tensor | None:
    return vars(module).get("_parameters", {}).get(name)
