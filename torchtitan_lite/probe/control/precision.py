"""Runs an unchanged program in float64, so that a comparison has no rounding to excuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only

from torchtitan_lite.compat import function_modes
from torchtitan_lite.compat.interception import Target, intercept

Original = Callable[..., Any]

_WIDER = {
    **dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64),
    torch.complex64: torch.complex128,
}
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)

# These take dtypes, and a function mode does not see them.
_TAKE_DTYPES: list[Target] = [
    ("torch", "set_default_dtype"),
    ("torch.distributed.fsdp", "MixedPrecisionPolicy.__init__"),
    ("torch.distributed.fsdp", "MixedPrecision.__init__"),
]
# A loss scaler's kernels need the scale in float32, which holds a power of two exactly.
_KEEP_DTYPES: list[Target] = [
    (module, f"{scaler}.{method}")
    for module, scaler in [
        ("torch.amp", "GradScaler"),
        ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler"),
    ]
    for method in ("scale", "unscale_", "update", "_check_inf_per_device")
]
_FLOAT8_CONVERSION: Target = ("torchao.float8", "convert_to_float8_training")


def compute_in_float64() -> None:
    """Autocast needs no change, since it leaves float64 tensors alone."""
    torch.set_default_dtype(torch.float64)
    mode = Float64Mode()
    function_modes.keep_on(mode)
    for target in _TAKE_DTYPES:
        intercept(target, _with_wide_dtypes)
    for target in _KEEP_DTYPES:
        intercept(target, mode.suspended)
    intercept(_FLOAT8_CONVERSION, lambda original, module, **options: module)


class Float64Mode(TorchFunctionMode):
    """Dynamo traces it, so compiled code is compiled in float64."""

    is_suspended = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CASTS and not self.is_suspended:
            func = torch.Tensor.double
        elif func is not torch.Tensor.view and not self.is_suspended:  # A view as another dtype reinterprets bits.
            args, kwargs = _wide_dtypes(args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        try:
            return function_modes.unwrapped(func)(*args, **kwargs)
        except RuntimeError:
            # Data from numpy or from a file stays narrow, and some operators refuse to mix it with float64.
            writes = getattr(func, "__name__", "_").endswith("_") or "out" in kwargs
            if writes or not tree_any_only(torch.Tensor, lambda tensor: tensor.dtype in _WIDER, (args, kwargs)):
                raise
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(_wide(tensor.dtype)), (args, kwargs))
        return func(*args, **kwargs)

    def suspended(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        before, self.is_suspended = self.is_suspended, True
        try:
            return original(*args, **kwargs)
        finally:
            self.is_suspended = before


def _wide(value: Any) -> Any:
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _wide_dtypes(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return tuple([_wide(value) for value in args]), {name: _wide(value) for name, value in kwargs.items()}


def _with_wide_dtypes(original: Original, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _wide_dtypes(args, kwargs)
    return original(*args, **kwargs)
