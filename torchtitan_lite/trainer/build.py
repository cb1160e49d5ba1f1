"""Builds this rank's parts of the model and applies the job's features to them."""

import torch
from torch import nn

from torchtitan_lite.compat.training import allow_repeated_compiled_backward
from torchtitan_lite.trainer import transforms, weights
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.model import Llama, rope_table
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel import context, data_parallel, tensor
from torchtitan_lite.trainer.parallel.world import World
from torchtitan_lite.trainer.validate import splits_backward


def build_parts(config: JobConfig, world: World) -> dict[int, nn.Module]:
    """The pipeline stages of this rank, by their index. Without a pipeline, stage 0 is the whole model."""
    degrees = world.degrees
    if config.training.compile and splits_backward(config):
        allow_repeated_compiled_backward()
    positions = context.rope_positions(config.training.seq_len, world.cp_rank, degrees.cp)
    rope = rope_table(positions, model_shape(config.model)).to(world.device)
    attend = context.choose_attention(config, world)
    parts: dict[int, nn.Module] = {}
    for stage, layers in enumerate(degrees.stage_layers):
        if degrees.stage_ranks[stage] == world.pp_rank:
            with torch.device("meta"):
                model = Llama(config.model, layers, rope, attend)
            _prepare(model, config, world)
            parts[stage] = model
    return parts


def _prepare(model: Llama, config: JobConfig, world: World) -> None:
    """Block by block, so that a rank never holds more than one of them unsharded."""
    shape, training = model_shape(config.model), config.training
    for layer, block in model.layers.items():
        weights.materialize(block, f"layers.{layer}", shape, training.seed, world.device)
        if config.float8.enable_float8_linear:
            transforms.apply_float8(block, config, world)
        if world.tp_mesh is not None:
            tensor.split_block(block, world.tp_mesh)
        transforms.checkpoint_and_compile(block, int(layer), config)
        if world.fsdp_mesh is not None:
            # A pipeline would gather the block again for every microbatch, and the last block is needed again at once.
            reshard = world.degrees.pp == 1 and int(layer) < shape.n_layers - 1
            data_parallel.shard(block, training, world, reshard_after_forward=reshard)

    weights.materialize(model, "", shape, training.seed, world.device)
    if world.tp_mesh is not None:
        tensor.split_ends(model, world.tp_mesh, training.enable_loss_parallel)
    if world.fsdp_mesh is not None:
        data_parallel.shard(model, training, world, reshard_after_forward=False)
