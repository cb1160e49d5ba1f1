"""What a block can be given besides parallelism: float8, activation checkpointing and compilation.

The last two replace the block's `forward`. So parameters keep their names, and FSDP's hooks stay outside both.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.options import ActivationCheckpoint, JobConfig
from torchtitan_lite.trainer.parallel.world import World


def apply_float8(block: nn.Module, config: JobConfig, world: World) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    shape, degrees = model_shape(config.model), world.degrees
    tokens = degrees.batch_size // degrees.microbatches * config.training.seq_len // degrees.cp
    widths = (width // degrees.tp for width in (shape.dim, shape.hidden_dim, shape.n_kv_heads * shape.head_dim))
    fits_the_kernel = all(size % 16 == 0 for size in (tokens, *widths))
    native = fits_the_kernel and world.device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    # A rank scales by the largest value in its own samples. Powers of two make the rounding the same for any scale.
    convert_to_float8_training(block, config=Float8LinearConfig(emulate=not native, round_scales_to_power_of_2=True))


def checkpoint_and_compile(block: nn.Module, layer: int, config: JobConfig) -> None:
    ac = config.activation_checkpoint
    # The compiler has to see a per-operator policy. Whole blocks are checkpointed from outside, so that those with
    # and without it share one graph.
    if _per_operator(ac):
        apply_activation_checkpointing(block, config)
    if config.training.compile:
        apply_compile(block)
    if (
        ac.mode != "none"
        and not _per_operator(ac)
        and (ac.mode == "full" or (layer + 1) % int(ac.selective_ac_option) == 0)
    ):
        apply_activation_checkpointing(block, config)


def apply_compile(block: nn.Module) -> None:
    block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)


def apply_activation_checkpointing(block: nn.Module, config: JobConfig) -> None:
    forward, has_dropout = block.forward, config.model.dropout > 0
    contexts = _keep_costly_operators() if _per_operator(config.activation_checkpoint) else noop_context_fn

    def checkpointed(x: Tensor, rope: Tensor) -> Tensor:
        return checkpoint(forward, x, rope, use_reentrant=False, context_fn=contexts, preserve_rng_state=has_dropout)

    block.forward = checkpointed


def _per_operator(ac: ActivationCheckpoint) -> bool:
    return ac.mode == "selective" and ac.selective_ac_option == "op"


def _keep_costly_operators() -> Any:
    aten = torch.ops.aten
    costly = [
        aten.mm.default,
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
    ]
    return partial(create_selective_checkpoint_contexts, costly)
