"""Private torch APIs that replay needs: modules' hooks and wrappers, and FSDP's parameters."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.utils.checkpoint
from torch import nn

from torchtitan_lite.compat.interception import replaced
from torchtitan_lite.compat.tensors import is_dtensor
from torchtitan_lite.compat.training_loop import WRAPPER_CHILDREN, data_parallel_wrapper

CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOKS_WITH_KWARGS = "_forward_pre_hooks_with_kwargs"
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
"""The attributes that torch gives every module."""
MODULE_CONTENTS = frozenset({"training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"})


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper of torch.compile, activation checkpointing, FSDP1 or DDP."""
    children = module._modules
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return children["module"]
    return next((children[name] for name in WRAPPER_CHILDREN if name in children), None)


def plain_class(module: nn.Module) -> type[nn.Module]:
    """`fully_shard` and `replicate` give a module a subclass of its own class."""
    kind = type(module)
    while getattr(vars(kind).get("__deepcopy__"), "__name__", "") == "unimplemented_deepcopy":
        kind = kind.__bases__[-1]
    return kind


def global_call_hooks() -> list[Callable[..., Any]]:
    return [hook for name in CALL_HOOKS for hook in getattr(nn.modules.module, f"_global{name}").values()]


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The live table of `register_hook`, once the tensor has a hook."""
    return tensor._backward_hooks or {}


@dataclass(frozen=True)
class ShardedParameter:
    parameter: torch.Tensor
    """The tensor that the optimizer updates."""
    compute_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    split_over: Any
    """The mesh that still splits the parameter after FSDP has gathered it, or None."""
    placements: tuple[Any, ...] = ()
    """On that mesh."""


def mesh_after_gathering(held: Any) -> Any:
    """`held` is FSDP2's record of one parameter."""
    return _gathered_spec(held).mesh if held.is_dtensor else None


def _gathered_spec(held: Any) -> Any:
    return held._tp_spec if hasattr(held, "_tp_spec") else held._unsharded_dtensor_spec  # The first is 2.11's.


def fsdp_parameters(groups: Iterable[Any]) -> dict[int, ShardedParameter]:
    """FSDP2 swaps other tensors into a module while it runs. This leads from the id of each to the parameter."""
    found = {}
    for held in (held for group in groups for held in group.fsdp_params):
        policy, mesh = held.mp_policy, mesh_after_gathering(held)
        compute = policy.param_dtype if held.sharded_param.is_floating_point() else None
        placements = _gathered_spec(held).placements if held.is_dtensor else ()
        entry = ShardedParameter(held.sharded_param, compute, policy.reduce_dtype or compute, mesh, placements)
        for name in ("sharded_param", "_unsharded_param", "_sharded_post_forward_param"):
            if (tensor := vars(held).get(name)) is not None:
                found[id(tensor)] = entry
    return found


def describe_parameter(tensor: torch.Tensor, fsdp: dict[int, ShardedParameter]) -> ShardedParameter:
    mesh = cast(Any, tensor).device_mesh if is_dtensor(tensor) else None
    return fsdp.get(id(tensor)) or ShardedParameter(tensor, None, None, mesh, getattr(tensor, "placements", ()))


def fsdp_casts(module: nn.Module) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The dtypes to which FSDP casts this module's inputs and outputs."""
    if data_parallel_wrapper(type(module)) == "fsdp1":
        precision: Any = module.mixed_precision
        is_root = vars(module).get("_is_root") is not False
        casts = precision.cast_forward_inputs or (is_root and precision.cast_root_forward_inputs)
        return precision.param_dtype if casts else None, None
    for hook in module._forward_pre_hooks.values():
        cells = [cell.cell_contents for cell in getattr(hook, "__closure__", None) or ()]
        # A list of modules that is sharded as one has the state's method in a closure.
        for method in (hook, *cells):
            if policy := getattr(getattr(method, "__self__", None), "_mp_policy", None):
                return policy.param_dtype if policy.cast_forward_inputs else None, policy.output_dtype
    return None, None


@contextmanager
def plain_execution() -> Iterator[None]:
    """Compiled functions run eagerly, and checkpointed ones keep their activations."""

    def no_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    checkpoint = torch.utils.checkpoint
    generator = "_checkpoint_without_reentrant_generator"
    if hasattr(checkpoint, f"{generator}_impl"):  # As in torch 2.16, where the old name only calls it.
        generator += "_impl"
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(replaced(checkpoint, generator, no_checkpoint))
        stack.enter_context(replaced(checkpoint.CheckpointFunction, "apply", lambda run, _, *args: run(*args)))
        yield


@contextmanager
def watched_functions(wanted: Callable[[type], bool], notify: Callable[[Any, tuple[Any, ...]], None]) -> Iterator[None]:
    """Calls `notify(function, args)` before the `forward` of each wanted `autograd.Function` that may get a gradient.

    From torch 2.16 `apply` is native, and a name bound to it cannot be replaced. Every `apply` makes a context first.
    """

    def on_new_context(context: Any) -> None:
        function: Any = function_of(context)
        if not torch.is_grad_enabled() or not wanted(function):
            return

        def forward(*args: Any) -> Any:
            until_forward.close()
            with torch.enable_grad():
                notify(function, args[1:] if args and args[0] is context else args)
            return function.forward(*args)

        until_forward.enter_context(replaced(function, "forward", staticmethod(forward)))

    with ExitStack() as until_forward, replaced(torch.autograd.function.BackwardCFunction, "__init__", on_new_context):
        yield


def differentiable_forward(function: Any) -> Callable[..., Any]:
    """The `forward` of an `autograd.Function`, as plain operators that autograd follows."""

    def forward(*args: Any) -> Any:
        if function.setup_context is not torch.autograd.function._SingleLevelFunction.setup_context:
            return function.forward(*args)
        context: Any = torch.autograd.function.FunctionCtx()
        context.needs_input_grad = tuple(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        return function.forward(context, *args)

    return forward


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that made a node of the graph."""
    return getattr(node, "_forward_cls", None)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base
