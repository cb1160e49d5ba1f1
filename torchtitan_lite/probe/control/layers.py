"""Makes layers independent of how the batch is split: no dropout, one batch norm, and the same draws for each row."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_lite.compat import function_modes
from torchtitan_lite.compat.function_modes import Handler, Handlers
from torchtitan_lite.compat.tensors import Dropout
from torchtitan_lite.probe.calls import CalledModel
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.record.inputs import DROPOUT_RATES
from torchtitan_lite.probe.step import ModelCall

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout)
_GOLDEN_RATIO = 0.6180339887


class SplitIndependentLayers(Instrument):
    subject, setting = "dropout and batch norm", "controls.tape"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._seen: set[CalledModel] = set()
        handlers: dict[Any, Handler] = dict.fromkeys(_DROPOUTS, _no_dropout)
        handlers[F.scaled_dot_product_attention] = _attention_without_dropout
        handlers[F.batch_norm] = (
            _synced_batch_norm if context.settings.controls.syncs_batch_norm else _frozen_batch_norm
        )
        function_modes.keep_on(Handlers({}, handlers))

    def before_call(self, call: ModelCall) -> None:
        """Fused kernels, such as those of attention and recurrent layers, get their rate from the module."""
        if call.model not in self._seen and (model := call.model.module()) is not None:
            self._seen.add(call.model)
            for module in nn.Module.modules(model):
                for name in ("p",) if isinstance(module, Dropout) else DROPOUT_RATES:
                    if type(vars(module).get(name)) is float:
                        vars(module)[name] = 0.0

    def on_communication_hook(self, original: Original, model: Any, state: Any, hook: Any) -> None:
        """These hooks of torch lose information on purpose, so the gradients are reduced in full instead."""
        if not getattr(hook, "__module__", "").endswith((".powerSGD_hook", ".quantization_hooks")):
            original(model, state, hook)


def _no_dropout(original: Original, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input


def _attention_without_dropout(original: Original, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 4:
        return original(*args[:4], 0.0, *args[5:], **kwargs)
    return original(*args, **{**kwargs, "dropout_p": 0.0})


def _frozen_batch_norm(original: Original, input: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Any:
    return original(input, running_mean, running_var, **{**options, "training": running_mean is None})


def _synced_batch_norm(
    original: Original,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """`SyncBatchNorm` has no kernel for the CPU."""
    if not training or not dist.is_initialized() or dist.get_world_size() == 1:
        return original(input, running_mean, running_var, weight, bias, training, momentum, eps)
    x = input.float().transpose(0, 1).flatten(1)  # [channels, values]
    sums = _SumOverRanks.apply(torch.cat([x.sum(1), x.new_full([1], x.size(1))]))
    count, mean = sums[-1].detach(), sums[:-1] / sums[-1].detach()
    variance = _SumOverRanks.apply((x - mean[:, None]).square().sum(1)) / count
    if running_mean is not None and running_var is not None:
        running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.data.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
    shape = [-1, *[1] * (input.dim() - 2)]
    output = (input - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
    output = output if weight is None else output * weight.view(shape)
    return (output if bias is None else output + bias.view(shape)).to(input.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone())
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _SumOverRanks.apply(gradient.contiguous())


# Inside a model, rows may be in any order, such as crop by crop. So a draw there varies only along its last dimension.


def _quantiles(like: Tensor) -> Tensor:
    """Evenly spread in (0, 1). The first is high enough to keep a path that is dropped at a usual rate."""
    count = like.size(-1) if like.dim() > 1 else 1
    values = (torch.arange(1, count + 1, dtype=torch.float32, device=like.device) * _GOLDEN_RATIO).frac()
    return values.clamp(1e-3, 1 - 1e-3) if like.dim() else values[0]


def _uniform(result: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return result.detach().copy_(low + (high - low) * _quantiles(result))


def _normal(result: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return result.detach().copy_(mean + std * 2**0.5 * (2 * _quantiles(result) - 1).erfinv())


def _integers(result: Tensor, bounds: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    numbers = [0, *(bound for bound in (*bounds, options.get("low"), options.get("high")) if isinstance(bound, int))]
    return result.copy_((numbers[-2] + (numbers[-1] - numbers[-2]) * _quantiles(result)).floor())


def _coins(result: Tensor, probability: Any) -> Tensor:
    return result.detach().copy_(_quantiles(result) < probability)


_ROW_VALUES: dict[Any, Handler] = {
    **dict.fromkeys((torch.rand, torch.rand_like), lambda result, *_, **__: _uniform(result)),
    **dict.fromkeys((torch.randn, torch.randn_like), lambda result, *_, **__: _normal(result)),
    **dict.fromkeys((torch.randint, torch.randint_like), lambda result, *args, **keys: _integers(result, args, keys)),
    **dict.fromkeys(
        (torch.bernoulli, Tensor.bernoulli),
        lambda result, input, p=None, **_: _coins(result, input if p is None else p),
    ),
    Tensor.bernoulli_: lambda result, _, p=0.5, **__: _coins(result, p),
    Tensor.uniform_: lambda result, _, *bounds, **__: _uniform(result, *bounds),
    Tensor.normal_: lambda result, _, *moments, generator=None, **keys: _normal(result, *moments, **keys),
}


def _same_for_each_row(fill: Handler) -> Handler:
    def draw(original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        fill(result, *args, **kwargs)
        return result

    return draw


SAME_FOR_EACH_ROW = {function: _same_for_each_row(fill) for function, fill in _ROW_VALUES.items()}
"""By torch's random function, a handler that gives every row the same values."""
