"""Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU. Holds no parallelism code."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_lite.trainer.flavors import NORM_EPS, ModelShape, model_shape
from torchtitan_lite.trainer.model.experts import MoE
from torchtitan_lite.trainer.options import Model

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes queries, keys and values of shape (batch, heads, positions, head size)."""


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def rope_table(positions: Tensor, shape: ModelShape) -> Tensor:
    """Cosines and signed sines, of shape (2, positions, 1, head size). Real, since inductor cannot fuse complex."""
    frequencies = shape.rope_theta ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
    angles = torch.outer(positions.float(), frequencies)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).unsqueeze(2)


def rotate(heads: Tensor, rope: Tensor) -> Tensor:
    cos, sin = rope.unbind()
    return (heads * cos + heads.roll(heads.size(-1) // 2, -1) * sin).type_as(heads)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        """Weights are drawn by name, in `randomness.py`."""


class RMSNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(dim))

    def forward(self, x: Tensor) -> Tensor:
        x32 = x.float()
        return (x32 * torch.rsqrt((x32 * x32).mean(-1, keepdim=True) + NORM_EPS)).type_as(x) * self.weight


def build_norm(norm_type: str, dim: int) -> nn.Module:
    if norm_type == "fused_rmsnorm":
        return nn.RMSNorm(dim, eps=NORM_EPS)
    if norm_type == "layernorm":
        return nn.LayerNorm(dim, eps=NORM_EPS, bias=False)
    return RMSNorm(dim)


class Attention(nn.Module):
    def __init__(self, shape: ModelShape, attend: Attend) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.attend = attend
        self.wq = Linear(shape.dim, shape.dim)
        self.wk = Linear(shape.dim, shape.n_kv_heads * shape.head_dim)
        self.wv = Linear(shape.dim, shape.n_kv_heads * shape.head_dim)
        self.wo = Linear(shape.dim, shape.dim)

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        # The number of heads is left open, because a rank may hold only some.
        query, key, value = (linear(x).unflatten(-1, (-1, self.head_dim)) for linear in (self.wq, self.wk, self.wv))
        query, key = rotate(query, rope), rotate(key, rope)
        heads = self.attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
        return self.wo(heads.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.w1 = Linear(shape.dim, shape.hidden_dim)
        self.w2 = Linear(shape.hidden_dim, shape.dim)
        self.w3 = Linear(shape.dim, shape.hidden_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, config: Model, attend: Attend, device: torch.device | None = None) -> None:
        super().__init__()
        shape = model_shape(config)
        self.dropout = config.dropout
        self.attention_norm = build_norm(config.norm_type, shape.dim)
        self.attention = Attention(shape, attend)
        self.ffn_norm = build_norm(config.norm_type, shape.dim)
        self.feed_forward = FeedForward(shape)
        self.moe = MoE(shape, device) if shape.n_experts else None

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        x = x + self._drop(self.attention(self.attention_norm(x), rope))
        normed = self.ffn_norm(x)
        update = self.feed_forward(normed)
        return x + self._drop(update if self.moe is None else update + self.moe(normed))

    def _drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout, self.training) if self.dropout else x


class Llama(nn.Module):
    """The whole model, or the stage that holds `layers`. A parameter has the same name in both."""

    def __init__(self, config: Model, layers: Sequence[int], rope: Tensor, attend: Attend = causal_attention) -> None:
        super().__init__()
        shape = model_shape(config)
        is_first, is_last = 0 in layers, shape.n_layers - 1 in layers
        self.rope = rope
        self.tok_embeddings = (
            nn.Embedding.from_pretrained(torch.empty(shape.vocab_size, shape.dim), freeze=False) if is_first else None
        )
        self.layers = nn.ModuleDict({str(layer): Block(config, attend, rope.device) for layer in layers})
        self.norm = build_norm(config.norm_type, shape.dim) if is_last else None
        self.output = Linear(shape.dim, shape.vocab_size) if is_last else None

    def forward(self, x: Tensor) -> Tensor:
        if self.tok_embeddings is not None:
            x = self.tok_embeddings(x)
        for block in self.layers.values():
            x = block(x, self.rope)
        if self.norm is not None and self.output is not None:
            x = self.output(self.norm(x))
        return x
