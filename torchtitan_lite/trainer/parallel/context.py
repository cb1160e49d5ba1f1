"""Context parallel: a rank holds a range of each sample's positions, and attends to all ranks' keys and values.

torch's own `context_parallel` has no rule for the CPU's attention kernel, so both methods are built from its parts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from torchtitan_lite.compat.trainer import ring_attention_backward, ring_attention_forward
from torchtitan_lite.trainer.model.llama import Attend, causal_attention
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.world import World

# A custom operator cannot take a process group, only its name.
_RINGS: dict[str, ProcessGroup] = {}


def rope_positions(seq_len: int, cp_rank: int, cp: int) -> Tensor:
    return torch.arange(seq_len).chunk(cp)[cp_rank]


def choose_attention(config: JobConfig, world: World) -> Attend:
    if world.cp_mesh is None:
        return causal_attention
    if config.experimental.context_parallel_rotate_method == "alltoall":
        return _ring_attention(world.cp_mesh.get_group())
    positions = torch.arange(config.training.seq_len, device=world.device)
    visible = positions <= positions.chunk(world.degrees.cp)[world.cp_rank].unsqueeze(1)
    return _gathering_attention(world.cp_mesh, visible)


def _gathering_attention(mesh: DeviceMesh, visible: Tensor) -> Attend:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        local = torch.stack([key, value]).movedim(3, 0).contiguous()
        gathered = DTensor.from_local(local, mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])
        keys, values = gathered.movedim(0, 3).contiguous().unbind()
        return F.scaled_dot_product_attention(query, keys, values, attn_mask=visible, enable_gqa=True)

    return attend


def _ring_attention(group: ProcessGroup) -> Attend:
    name = group.group_name
    _RINGS[name] = group
    return lambda query, key, value: _ring_forward(query, key, value, name)[0]


# The ring is an operator of its own, so that torch.compile builds one graph for all ranks.
@torch.library.custom_op("torchtitan_lite::ring_attention", mutates_args=())
def _ring_forward(query: Tensor, key: Tensor, value: Tensor, ring: str) -> tuple[Tensor, Tensor]:
    out, logsumexp = ring_attention_forward(_RINGS[ring], _block_forward, query.float(), key, value)
    return out.to(query.dtype).contiguous(), logsumexp.contiguous()


@torch.library.custom_op("torchtitan_lite::ring_attention_backward", mutates_args=())
def _ring_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, ring: str
) -> tuple[Tensor, Tensor, Tensor]:
    grads = ring_attention_backward(_RINGS[ring], _block_backward, grad, query, key, value, out, logsumexp)
    grad_query, grad_key, grad_value = (g.clone(memory_format=torch.contiguous_format) for g in grads)
    return grad_query, grad_key, grad_value


@_ring_forward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, ring: str) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:-1], dtype=torch.float32)


@_ring_backward.register_fake
def _(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.ring = inputs
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, grad: Tensor, grad_logsumexp: Tensor) -> tuple[Tensor | None, ...]:
    return *_ring_backward(grad, *ctx.saved_tensors, ctx.ring), None


_ring_forward.register_autograd(_differentiate, setup_context=_save_for_backward)


def _grouped(heads: Tensor, key: Tensor) -> Tensor:
    """(batch, key heads, heads for each key head, ...), in float32."""
    return heads.float().unflatten(1, (key.size(1), -1))


def _scores(query: Tensor, key: Tensor, is_causal: bool) -> Tensor:
    scores = _grouped(query, key) @ _grouped(key, key).mT * query.size(-1) ** -0.5
    return scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1) if is_causal else scores


def _block_forward(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
    """Attention to one rank's keys. Written out, because the fused kernels that give the logsumexp differ by device."""
    scores = _scores(query, key, is_causal)
    return (scores.softmax(-1) @ _grouped(value, key)).flatten(1, 2), scores.logsumexp(-1).flatten(1, 2)


def _block_backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, grad_out: Tensor, is_causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    weights = (_scores(query, key, is_causal) - _grouped(logsumexp, key).unsqueeze(-1)).exp()
    grad = _grouped(grad_out, key)
    grad_weights = grad @ _grouped(value, key).mT - (grad * _grouped(out, key)).sum(-1, keepdim=True)
    grad_scores = weights * grad_weights * query.size(-1) ** -0.5
    grad_query = (grad_scores @ _grouped(key, key)).flatten(1, 2)
    return grad_query, (grad_scores.mT @ _grouped(query, key)).sum(2), (weights.mT @ grad).sum(2)
