"""Builds this rank's pipeline stages, and applies float8, parallelism, checkpointing and compilation to them."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from torchtitan_lite.compat.trainer import allow_repeated_compiled_backward
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.model.llama import Llama, rope_table
from torchtitan_lite.trainer.options import ActivationCheckpoint, JobConfig, Training
from torchtitan_lite.trainer.parallel import context, data_parallel, expert, tensor
from torchtitan_lite.trainer.parallel.world import World
from torchtitan_lite.trainer.randomness import materialize
from torchtitan_lite.trainer.validate import splits_backward


def build_parts(config: JobConfig, world: World) -> dict[int, Llama]:
    """The pipeline stages of this rank, by their index. Without a pipeline, stage 0 is the whole model."""
    degrees = world.degrees
    if config.training.compile and splits_backward(config):
        allow_repeated_compiled_backward()
    positions = context.rope_positions(config.training.seq_len, world.cp_rank, degrees.cp)
    rope = rope_table(positions, model_shape(config.model)).to(world.device)
    attend = context.choose_attention(config, world)
    parts: dict[int, Llama] = {}
    for stage, layers in enumerate(degrees.stage_layers):
        if degrees.stage_ranks[stage] == world.pp_rank:
            with torch.device("meta"):
                model = Llama(config.model, layers, rope, attend)
            _prepare(model, config, world)
            parts[stage] = model
    return parts


def _prepare(model: Llama, config: JobConfig, world: World) -> None:
    """Works block by block, so that a rank never holds more than one unsharded block."""
    shape, training = model_shape(config.model), config.training
    blocks: dict[str, Any] = dict(model.layers)
    for layer, block in blocks.items():
        materialize(block, f"layers.{layer}", shape, training.seed, world.device)
        if config.float8.enable_float8_linear:
            apply_float8(block, config, world)
        if world.tp_mesh is not None:
            tensor.split_block(block, world.tp_mesh, training)
        if block.moe is not None and world.expert_mesh is not None:
            block.moe.group = expert.split_experts(block.moe.experts, world.expert_mesh)
        checkpoint_and_compile(block, int(layer), config)
        if world.fsdp_mesh is not None:
            # A pipeline would gather the block again for every microbatch, and the last block is needed again at once.
            reshard = _reshards(training, by_default=world.degrees.pp == 1 and int(layer) < shape.n_layers - 1)
            if world.expert_fsdp_mesh is not None:
                _route_through_experts(block)
                data_parallel.shard(block.moe.experts, training, world.expert_fsdp_mesh, reshard)
            data_parallel.shard(block, training, world.fsdp_mesh, reshard)

    materialize(model, "", shape, training.seed, world.device)
    if world.tp_mesh is not None:
        tensor.split_ends(model, world.tp_mesh, training)
    if world.fsdp_mesh is not None:
        data_parallel.shard(model, training, world.fsdp_mesh, _reshards(training, by_default=False))


def _reshards(training: Training, by_default: bool) -> bool:
    return {"default": by_default, "always": True, "never": False}[training.fsdp_reshard_after_forward]


def _route_through_experts(block: Any) -> None:
    """Makes the whole block run as its experts' `forward`.

    The experts are sharded over another mesh, so they are an FSDP unit of their own. This way its hooks run outside
    the compiled and checkpointed code, as the block's do.
    """
    experts = block.moe.experts
    experts.forward, block.forward = block.forward, experts.__call__


def apply_float8(block: nn.Module, config: JobConfig, world: World) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    shape, degrees = model_shape(config.model), world.degrees
    tokens = degrees.microbatch_size * config.training.seq_len // degrees.cp
    widths = (width // degrees.tp for width in (shape.dim, shape.hidden_dim, shape.n_kv_heads * shape.head_dim))
    fits_the_kernel = all(size % 16 == 0 for size in (tokens, *widths))
    native = fits_the_kernel and world.device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    # A rank scales by the largest value in its own samples. Powers of two make the rounding the same for any scale.
    convert_to_float8_training(block, config=Float8LinearConfig(emulate=not native, round_scales_to_power_of_2=True))


def checkpoint_and_compile(block: nn.Module, layer: int, config: JobConfig) -> None:
    """Both replace the block's `forward`, so parameters keep their names and FSDP's hooks stay outside."""
    ac = config.activation_checkpoint
    # The compiler has to see a per-operator policy. Whole blocks are checkpointed outside the compiled code, so that
    # blocks with and without checkpointing share one graph.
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
    contexts = _save_costly_operators() if _per_operator(config.activation_checkpoint) else noop_context_fn

    def checkpointed(x: Tensor, rope: Tensor) -> Tensor:
        return checkpoint(forward, x, rope, use_reentrant=False, context_fn=contexts, preserve_rng_state=has_dropout)

    block.forward = checkpointed


def _per_operator(ac: ActivationCheckpoint) -> bool:
    return ac.mode == "selective" and ac.selective_ac_option == "op"


def _save_costly_operators() -> Any:
    """torch caches the traced graph only if this has a `cache_hash`, and holds no operator, which it cannot pickle."""
    contexts = partial(create_selective_checkpoint_contexts, _is_costly)
    vars(contexts)["cache_hash"] = inspect.getsource(_is_costly)
    return contexts


def _is_costly(context: object, operator: object, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    aten = torch.ops.aten
    costly = (
        aten.mm.default,
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
    )
    return CheckpointPolicy.MUST_SAVE if operator in costly else CheckpointPolicy.PREFER_RECOMPUTE
