"""Model shapes by flavor. Does not import torch."""

from dataclasses import dataclass, replace

from torchtitan_lite.trainer.options import Model

NORM_EPS = 1e-5


@dataclass(frozen=True)
class ModelShape:
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    hidden_dim: int
    vocab_size: int
    rope_theta: float
    n_experts: int = 0
    """Routed experts in each layer. With them, the feed-forward layer of `hidden_dim` is the shared expert."""
    top_k: int = 0
    expert_hidden_dim: int = 0

    @property
    def head_dim(self) -> int:
        return self.dim // self.n_heads

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every parameter by name, which is also what an export holds."""
        kv_dim = self.n_kv_heads * self.head_dim
        block: dict[str, tuple[int, ...]] = {
            "attention_norm": (self.dim,),
            "attention.wq": (self.dim, self.dim),
            "attention.wk": (kv_dim, self.dim),
            "attention.wv": (kv_dim, self.dim),
            "attention.wo": (self.dim, self.dim),
            "ffn_norm": (self.dim,),
            "feed_forward.w1": (self.hidden_dim, self.dim),
            "feed_forward.w2": (self.dim, self.hidden_dim),
            "feed_forward.w3": (self.hidden_dim, self.dim),
        }
        block = {f"{name}.weight": shape for name, shape in block.items()}
        if self.n_experts:
            block["moe.router"] = (self.n_experts, self.dim)
            block |= {f"moe.experts.w{i}": (self.n_experts, self.dim, self.expert_hidden_dim) for i in (1, 2, 3)}
        return {
            "tok_embeddings.weight": (self.vocab_size, self.dim),
            **{f"layers.{i}.{name}": shape for i in range(self.n_layers) for name, shape in block.items()},
            "norm.weight": (self.dim,),
            "output.weight": (self.vocab_size, self.dim),
        }


FLAVORS = {
    "debugmodel": ModelShape(
        dim=64, n_layers=8, n_heads=8, n_kv_heads=4, hidden_dim=128, vocab_size=256, rope_theta=1e4
    ),
    "8B": ModelShape(
        dim=4096, n_layers=32, n_heads=32, n_kv_heads=8, hidden_dim=14336, vocab_size=128256, rope_theta=5e5
    ),
}
FLAVORS["debugmodel_moe"] = replace(FLAVORS["debugmodel"], hidden_dim=64, n_experts=8, top_k=2, expert_hidden_dim=32)


def model_shape(model: Model) -> ModelShape:
    shape = FLAVORS[model.flavor]
    return replace(shape, vocab_size=model.vocab_size) if model.vocab_size else shape
