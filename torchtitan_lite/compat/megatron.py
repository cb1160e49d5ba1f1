"""What Megatron-LM, and the frameworks that follow it, write on a parameter that they split."""

import torch

from torchtitan_lite.core.records import DeclaredLayout


def declared_layout(parameter: torch.Tensor) -> DeclaredLayout | None:
    marks = vars(parameter)
    is_tied, is_expert = marks.get("shared_embedding") is True, marks.get("allreduce") is False
    if "tensor_model_parallel" not in marks and not is_tied and not is_expert:
        return None
    dim, stride = marks.get("partition_dim"), marks.get("partition_stride")
    if not marks.get("tensor_model_parallel") or not isinstance(dim, int) or not parameter.ndim:
        return DeclaredLayout(None, [1], is_tied, is_expert)
    return DeclaredLayout(dim % parameter.ndim, [1] * (stride if isinstance(stride, int) else 1), is_tied, is_expert)
