"""Forward passes that train nothing: the validation loss, and the expert loads that the balancing loss needs."""

from typing import cast

import torch
from torch import Tensor

from torchtitan_lite.trainer.corpus import validation_tokens
from torchtitan_lite.trainer.data import IGNORED, Batch, split_validation_batch, windows
from torchtitan_lite.trainer.engine import Engine
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.model.experts import MoE
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.world import World

BALANCE_LOSS_WEIGHT = 0.01


def validation_loss(engine: Engine, config: JobConfig, world: World) -> float:
    """The mean loss of a token over the first `validation.steps` global batches of the held-out text."""
    samples = windows(validation_tokens(config), config.training.seq_len)
    loss_and_tokens = torch.zeros(2, dtype=torch.float64, device=world.device)
    with engine.evaluating(dropout=False):
        for batch in samples.split(world.degrees.global_batch_size)[: config.validation.steps]:
            for tokens, targets in split_validation_batch(batch, world):
                if (logits := engine.forward(tokens)) is not None:
                    loss_and_tokens[0] += engine.loss.cross_entropy(logits, targets, "sum")
                    loss_and_tokens[1] += (targets != IGNORED).sum()
    loss, tokens = world.sum(loss_and_tokens)
    return float(loss / tokens)


def balance_experts(engine: Engine, passes: list[Batch], config: JobConfig, world: World) -> dict[str, float]:
    """Sets each router's gradient from the balancing loss, and returns that loss and the experts' loads.

    A layer's loss is `experts * sum(load * mean routing probability)`, both taken over the global batch. The first
    backward pass needs the loads of microbatches that come after it, so an extra forward pass counts them first.
    """
    shape, degrees = model_shape(config.model), world.degrees
    layers = {
        int(layer): cast(MoE, block.moe) for part in engine.parts.values() for layer, block in part.layers.items()
    }
    totals = torch.zeros(shape.n_layers, 2, shape.n_experts, dtype=torch.float64, device=world.device)
    for layer, moe in layers.items():
        moe.totals = totals[layer]
    with engine.evaluating(dropout=True):
        for tokens, _ in passes:
            for microbatch in tokens.chunk(degrees.microbatches):
                engine.forward(microbatch)
    totals = global_totals(totals, world)
    loads, probabilities = (totals / totals.sum(-1, keepdim=True).clamp(min=1)).unbind(1)  # (layers, experts)
    slopes = BALANCE_LOSS_WEIGHT * shape.n_experts * loads
    # FSDP averages gradients over the dp and cp ranks, and the tp ranks' gradients are summed.
    per_token = degrees.dp * degrees.cp / degrees.tp / (degrees.global_batch_size * config.training.seq_len)
    for layer, moe in layers.items():
        moe.totals = None
        moe.balance_gradient.copy_(slopes[layer] * per_token)
    return {
        "balance_loss": float((slopes * probabilities).sum()),
        "max_expert_load": float(loads.max()),
        **{f"expert_{expert}_load": load for expert, load in enumerate(loads.mean(0).tolist())},
    }


def global_totals(totals: Tensor, world: World) -> Tensor:
    """Tensor-parallel ranks route the same tokens, so their copies count once."""
    return world.sum(totals) / world.degrees.tp
