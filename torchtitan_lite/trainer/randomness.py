"""The random state that dropout draws from. Weights and data have generators of their own."""

import os

import torch
from torch import Tensor

from torchtitan_lite.trainer.weights import derive_seed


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


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.benchmark = False
