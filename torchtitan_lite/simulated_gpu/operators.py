"""Gives each operator its kernel for the device: the CPU's, or one written here where only CUDA has one."""

import enum
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.simulated_gpu.driver import native

aten = torch.ops.aten
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_has_computed_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
_library = torch.library.Library("aten", "IMPL")


class Kernel(enum.IntEnum):
    """The kernels of `native/`."""

    ON_HOST = 0
    AS_IT_IS = 1
    SET_STORAGE = 2
    COLLECTIVE = 3
    NEEDS_GPU = 4


# These serve every device with one function, which would hand device tensors to a kernel of the driver.
_ALSO_ON_HOST = ("copy_", "convolution", "_convolution", "convolution_backward")
# Dropout has no argument for a generator, so the draw inside it must be made on the device.
_AS_THEY_ARE = ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "native_dropout")

_WRITTEN_HERE: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {}


def install() -> None:
    _serve(torch._C._dispatch_get_all_op_names())
    for name, (function, keys) in _WRITTEN_HERE.items():
        for key in keys:
            _library.impl(name, _untraced(function), key, allow_override=True)
    intercept(("torch", "ops.load_library"), _load_library)
    for name in ("_fused_adam_", "_fused_adamw_"):
        intercept(("torch", name), _fused_adam)


def _fused_adam(
    original: Callable[..., None], weights: list[Tensor], gradients: Any, *args: Any, **kwargs: Any
) -> None:
    """CUDA's kernel takes bfloat16 moments beside float32 weights. The CPU's takes one dtype."""
    moments, others = args[:3], args[3:]
    dtypes = (weights[0].dtype, moments[0][0].dtype) if weights and moments and weights[0].is_cuda else None
    if dtypes != (torch.float32, torch.bfloat16):
        return original(weights, gradients, *args, **kwargs)
    wide = [[tensor.float() for tensor in tensors] for tensors in moments]
    original(weights, gradients, *wide, *others, **kwargs)
    for tensors, updated in zip(moments, wide, strict=True):
        for tensor, value in zip(tensors, updated, strict=True):
            tensor.copy_(value)


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would compile a kernel's frame when code that it skips, such as FSDP's, calls the operator."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    never_trace(kernel)
    return kernel


def _load_library(original: Callable[[str], None], path: str) -> None:
    """torchvision and other extensions bring operators of their own."""
    before = set(torch._C._dispatch_get_all_op_names())
    original(path)
    _serve(set(torch._C._dispatch_get_all_op_names()) - before)


def _serve(operators: Iterable[str]) -> None:
    for operator in operators:
        space, _, name = operator.partition("::")
        for key, kernel in _kernels(operator, space, name).items():
            native.simulated_serve(space.encode(), name.encode(), key.encode(), kernel)


def _kernels(operator: str, space: str, name: str) -> dict[str, Kernel]:
    stem, kernels = name.partition(".")[0], {}
    if space == "c10d" and stem != "check_for_nan":
        return {"BackendSelect": Kernel.COLLECTIVE}  # Before the device's key picks the group's backend.
    if _has_kernel(operator, "SparseCPU"):
        kernels["SparseCUDA"] = Kernel.ON_HOST
    on_cpu, on_cuda = _has_kernel(operator, "CPU"), _has_kernel(operator, "CUDA")
    if space == "aten" and name in _AS_THEY_ARE:
        kernels["CUDA"] = Kernel.AS_IT_IS
    elif space == "aten" and stem == "set_" and on_cpu:
        kernels["CUDA"] = Kernel.SET_STORAGE
    elif on_cpu or (space == "aten" and name in _ALSO_ON_HOST):
        kernels["CUDA"] = Kernel.ON_HOST
    elif (on_cuda or space == "aten") and not _has_computed_kernel(operator, "CPU"):
        kernels["CUDA"] = Kernel.NEEDS_GPU
    elif on_cuda:  # Such as the foreach operators, whose lists may span devices.
        kernels["CUDA"] = Kernel.AS_IT_IS
    return kernels


def _kernel(name: str, differentiable: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Autograd follows the inside of a differentiable kernel, so that kernel needs none for its backward pass."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _WRITTEN_HERE[name] = function, ("CUDA", "AutogradCUDA") if differentiable else ("CUDA",)
        return function

    return register


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


_kernel("record_stream")(lambda tensor, stream: None)
_kernel("_fused_rms_norm", differentiable=True)(
    partial(aten._fused_rms_norm.default._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
)


def _in_dtype(product: Callable[..., Tensor], *args: Any, **factors: Any) -> Tensor:
    *matrices, dtype = args
    return product(*(matrix.to(dtype) for matrix in matrices), **factors)


for _name in ("mm", "bmm", "addmm", "baddbmm"):
    _kernel(f"{_name}.dtype")(partial(_in_dtype, getattr(torch, _name)))


# Under autocast, CUDA's softmax reads float16 and writes float32. The CPU's keeps one dtype.
def _softmax(operator: Any, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = x.float() if half_to_float else x
    return operator.out(x, dim, False, out=x.new_empty(x.shape))


def _softmax_backward(operator: Any, gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return operator.out(gradient, output, dim, gradient.dtype, **{_out_name(operator): gradient.new_empty(0)}).to(dtype)


def _out_name(operator: Any) -> str:
    return operator.out._schema.arguments[-1].name


for _name in ("_softmax", "_log_softmax"):
    _kernel(_name)(partial(_softmax, getattr(aten, _name)))
    _kernel(f"{_name}_backward_data")(partial(_softmax_backward, getattr(aten, f"{_name}_backward_data")))


@_kernel("_scaled_dot_product_flash_attention")
def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    output, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout, is_causal, scale=scale
    )
    seed, offset = query.new_zeros(2, dtype=torch.uint64), query.new_zeros((), dtype=torch.uint64)
    return output, log_sum.contiguous(), None, None, query.size(2), key.size(2), seed, offset, query.new_empty(0)


@_kernel("_scaled_dot_product_flash_attention_backward")
def _flash_attention_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    gradient, query, key, value, output, log_sum, _, _, _, _, dropout, is_causal, _, _ = args
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(gradient, query, key, value, output, log_sum, dropout, is_causal, scale=scale)


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias.to(gates.dtype)


@_kernel("_thnn_fused_lstm_cell", differentiable=True)
def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates.detach()


@_kernel("_thnn_fused_gru_cell", differentiable=True)
def _gru_cell(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    x, h = _with_bias(from_input, input_bias).chunk(3, 1), _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return candidate + update * (hidden - candidate), from_input.detach()


# The kernels of SyncBatchNorm. `x` has its channels in dimension 1, and each statistic has one value a channel.
def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


@_kernel("batch_norm_stats")
def _batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel("batch_norm_gather_stats_with_counts")
def _batch_norm_gather_stats(*args: Any) -> tuple[Tensor, Tensor]:
    _, means, inverse_stds, running_mean, running_variance, momentum, eps, counts = args
    counts = counts.to(means.dtype)  # (ranks,), and means is (ranks, channels).
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (inverse_stds.pow(-2) - eps + (means - mean).square()) / total
    for running, value in ((running_mean, mean), (running_variance, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel("batch_norm_elemt")
def _batch_norm_apply(x: Tensor, weight: Any, bias: Any, mean: Tensor, inverse_std: Tensor, eps: float) -> Tensor:
    output = (x - _by_channel(x, mean)) * _by_channel(x, inverse_std if weight is None else inverse_std * weight)
    return (output if bias is None else output + _by_channel(x, bias)).to(x.dtype)


@_kernel("batch_norm_backward_reduce")
def _batch_norm_backward_sums(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Any, *_wanted: bool
) -> tuple[Tensor, ...]:
    total = _wide(gradient).sum(_other_dims(x))
    centered = (gradient * (x - _by_channel(x, mean))).sum(_other_dims(x))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centered, (centered * inverse_std).to(dtype), total.to(dtype, copy=True)


@_kernel("batch_norm_backward_elemt")
def _batch_norm_backward(*args: Any) -> Tensor:
    gradient, x, mean, inverse_std, weight, total, centered, counts = args
    count, channel = counts.sum(), partial(_by_channel, x)
    slope = centered * inverse_std.square() / count
    projected = gradient - channel(total / count) - (x - channel(mean)) * channel(slope)
    return (projected * channel(inverse_std if weight is None else inverse_std * weight)).to(x.dtype)
