"""Starting weights and random state. Weights depend on the seed and the parameter's name, never on the layout."""

import hashlib

import torch
from torch import Tensor, nn

from torchtitan_lite.trainer.flavors import ModelShape


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "big")


def starting_weight(name: str, size: torch.Size, shape: ModelShape, seed: int) -> Tensor:
    """Drawn whole and on the CPU, so that every rank and device gets the same numbers."""
    if len(size) == 1:
        return torch.ones(size)
    std = 1.0 if name.startswith("tok_embeddings") else size[1] ** -0.5
    if name.endswith("experts.w2"):
        std = size[2] ** -0.5
    if name.endswith(("wo.weight", "w2.weight", "experts.w2")):
        std /= (2 * shape.n_layers) ** 0.5  # These add up along the residual stream.
    return torch.empty(size).normal_(std=std, generator=torch.Generator().manual_seed(derive_seed(seed, name)))


def materialize(module: nn.Module, prefix: str, shape: ModelShape, seed: int, device: torch.device) -> None:
    """Give real values to the parameters that are still on the meta device."""
    for owner_name, owner in module.named_modules(prefix=prefix):
        for name, parameter in list(owner.named_parameters(recurse=False)):
            if parameter.is_meta:
                weight = starting_weight(f"{owner_name}.{name}", parameter.shape, shape, seed)
                owner.register_parameter(name, nn.Parameter(weight.to(device)))


def seed_rank(seed: int, rank: int, step: int = 0) -> None:
    """Ranks drop different activations, so each has its own stream."""
    torch.manual_seed(derive_seed(seed, "rank", rank, step))


def get_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def set_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
