"""`SyncBatchNorm` for CPU tensors, which torch rejects."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torchtitan_lite.compat import cuda
from torchtitan_lite.compat.interception import intercept


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        total = tensor.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return _SumOverRanks.apply(gradients[0].contiguous(), ctx.group), None


def _forward(original: Callable[..., Any], layer: Any, input: torch.Tensor) -> Any:
    if not (layer.training and dist.is_initialized()):
        return original(layer, input)
    # In float64, so that the variance survives the subtraction of two large means.
    channels = input.movedim(1, -1).double()
    rows = channels.flatten(0, -2)
    local = torch.stack([rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))])
    total, squares, count = _SumOverRanks.apply(local, layer.process_group)
    mean = total / count
    variance = squares / count - mean.square()
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), momentum)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var.dtype), momentum)
    output = (channels - mean) * torch.rsqrt(variance + layer.eps)
    if layer.weight is not None:
        output = output * layer.weight
    if layer.bias is not None:
        output = output + layer.bias
    return torch.empty_like(input).copy_(output.movedim(-1, 1))


def install() -> None:
    intercept(("torch.nn", "SyncBatchNorm.forward"), _forward)
    intercept(cuda.DDP_REJECTS_SYNC_BATCH_NORM, lambda *_: None)
