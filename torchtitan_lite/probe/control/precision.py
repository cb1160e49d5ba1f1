"""Runs an unchanged program in float64, so that a comparison has no rounding to excuse."""

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only

from torchtitan_lite.compat import function_modes
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext

_WIDER = {
    **dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64),
    torch.complex64: torch.complex128,
}
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_DRAWS = {
    *(torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.Tensor.uniform_, torch.Tensor.normal_),
    *(torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_),
}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Float64(Instrument):
    """Autocast needs no change, since it leaves float64 tensors alone."""

    subject = "float64"
    setting = "controls.float64"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        torch.set_default_dtype(torch.float64)
        self._mode = Float64Mode()
        function_modes.keep_on(self._mode)
        function_modes.allow_modes_in_checkpoints()

    def on_dtype_setting(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """These take dtypes, and a function mode does not see them."""
        args, kwargs = _wide_dtypes(args, kwargs)
        return original(*args, **kwargs)

    def on_scale(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A loss scaler's kernels need the scale in float32, which holds a power of two exactly."""
        before, self._mode.is_suspended = self._mode.is_suspended, True
        try:
            return original(*args, **kwargs)
        finally:
            self._mode.is_suspended = before

    on_unscale = on_scaler_update = on_overflow_check = on_scale

    def on_float8_conversion(self, original: Original, module: Any, **options: Any) -> Any:
        return module

    def on_float8_forward(self, original: Original, layer: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
        """For a layer that the script built without the conversion."""
        return torch.nn.functional.linear(input, layer.weight, layer.bias)


class Float64Mode(TorchFunctionMode):
    """Dynamo traces it, so compiled code is compiled in float64."""

    is_suspended = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is function_modes.COMPILED_CHECKPOINT and torch.compiler.is_dynamo_compiling():

            def body(*inputs: Any, **options: Any) -> Any:
                with self:
                    return args[0](*inputs, **options)

            return func(body, *args[1:], **kwargs)
        if func is torch.Tensor.type and not self.is_suspended and isinstance((*args, "")[1], str) and not kwargs:
            return _by_type_name(*args)
        if func in _CASTS and not self.is_suspended:
            func = torch.Tensor.double
        elif func is not torch.Tensor.view and not self.is_suspended:  # A view as another dtype reinterprets bits.
            args, kwargs = _wide_dtypes(args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in _DRAWS and not self.is_suspended and (drawn := _narrow_draw(func, args, kwargs)) is not None:
            return drawn
        try:
            return function_modes.unwrapped(func)(*args, **kwargs)
        except RuntimeError:
            # Data from numpy or from a file stays narrow, and some operators refuse to mix it with float64.
            writes = getattr(func, "__name__", "_").endswith("_") or "out" in kwargs
            if writes or not tree_any_only(torch.Tensor, lambda tensor: tensor.dtype in _WIDER, (args, kwargs)):
                raise
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(_wide(tensor.dtype)), (args, kwargs))
        return func(*args, **kwargs)


def _by_type_name(tensor: torch.Tensor, name: str | None = None) -> Any:
    """Megatron sorts its parameters by the name of their type, and refuses that of float64."""
    if name is None:
        return tensor.type().replace("DoubleTensor", "FloatTensor")
    return tensor.type(re.sub("(Float|Half|BFloat16)Tensor", "DoubleTensor", name))


def _narrow_draw(function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """In float64 a generator gives other numbers, so the repeat would have other weights and data than its test."""
    first: Any = args[0] if args else kwargs.get("tensor")
    is_wide = kwargs.get("dtype", getattr(first, "dtype", None)) in (None, torch.float64)
    if not is_wide or "out" in kwargs or (isinstance(first, torch.Tensor) and type(first) not in _PLAIN):
        return None
    if not function.__name__.endswith("_"):
        drawn = function(*args, **{**kwargs, "dtype": torch.float32, "requires_grad": False})
        return drawn.double().requires_grad_(kwargs.get("requires_grad", False))
    narrow = torch.empty_like(first, dtype=torch.float32)
    function(narrow, *args[1:], **{name: value for name, value in kwargs.items() if name != "tensor"})
    with torch.no_grad():
        return first.copy_(narrow)


def _wide(value: Any) -> Any:
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _wide_dtypes(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return tuple([_wide(value) for value in args]), {name: _wide(value) for name, value in kwargs.items()}
