"""The model ran compiled, recomputed and in the precision that was asked for."""

from torchtitan_lite.checks.features.seen import Judgement, SeenRun, holds, lacks
from torchtitan_lite.trainer.flavors import model_shape

_NORM_MODULES = {"fused_rmsnorm": "torch.nn.modules.normalization.RMSNorm", "layernorm": "LayerNorm"}


def compiled(seen: SeenRun) -> Judgement | None:
    if not seen.config.training.compile:
        return None
    frames = {rank.rank: len(rank.frames) for rank in seen.compiles}
    for rank, graph in seen.graphs.items():
        ran = sum(count for name, count in graph.nodes.items() if name.startswith("CompiledFunction"))
        if not frames.get(rank):
            return lacks(f"training.compile is on, but rank {rank} compiled no graph")
        if ran < (due := len(seen.layers(rank)) * seen.passes_due):
            return lacks(f"rank {rank} ran compiled code {ran} times in its first step, for {due} passes of a block")
    return holds(f"every block ran compiled; graphs on a rank: {max(frames.values(), default=0)}")


def activation_checkpointing(seen: SeenRun) -> Judgement | None:
    settings = seen.config.activation_checkpoint
    if settings.mode == "none":
        return None
    per_operator = settings.mode == "selective" and settings.selective_ac_option == "op"
    if per_operator and seen.config.training.compile:
        regions = {rank.rank: rank.checkpointed_regions for rank in seen.compiles}
        if without := [rank for rank in seen.graphs if not regions.get(rank)]:
            return lacks(f"activation checkpointing is on, but rank {without[0]} compiled no checkpointed region")
        return holds("every rank's graph has a checkpointed region")
    every = int(settings.selective_ac_option) if settings.mode == "selective" and not per_operator else 1
    if every > (layers := model_shape(seen.config.model).n_layers):
        return lacks(f"activation checkpointing of one block in {every} reaches none of the {layers} blocks")
    for rank in seen.graphs:
        due = sum((layer + 1) % every == 0 for layer in seen.layers(rank)) * seen.passes_due
        count = min(seen.counts(rank, "per_operator_recomputations" if per_operator else "recomputations"))
        if count < due:
            return lacks(f"activation checkpointing is on, but rank {rank} recomputed {count} blocks a step, not {due}")
    blocks = "each block" if every == 1 else f"one block in {every}"
    return holds(f"{blocks} was recomputed{', but for its costly operators' if per_operator else ''}")


def dtype(seen: SeenRun) -> Judgement:
    wanted = seen.config.training.mixed_precision_param
    for rank, graph in seen.graphs.items():
        # Losses and norms are taken in float32 under any precision.
        coarse = [name for name in graph.dtypes if name in ("bfloat16", "float16")]
        if (coarse or ["float32"]) != [wanted]:
            return lacks(f"rank {rank} computed in {' and '.join(coarse) or 'float32'}, not in {wanted}")
    return holds(f"computed in {wanted}")


def float8(seen: SeenRun) -> Judgement | None:
    if not seen.config.float8.enable_float8_linear:
        return None
    for rank, graph in seen.graphs.items():
        multiplied = seen.config.training.compile or any("float8" in name.lower() for name in graph.nodes)
        if not multiplied or not any(name.endswith(".Float8Linear") for name in seen.modules(rank)):
            return lacks(f"float8 is on, but rank {rank} ran no float8 linear layer")
    return holds("the blocks' linear layers multiplied in float8")


def norm(seen: SeenRun) -> Judgement | None:
    kind = seen.config.model.norm_type
    if kind not in _NORM_MODULES:
        return None
    for rank in seen.graphs:
        if not any(name.endswith(_NORM_MODULES[kind]) for name in seen.modules(rank)):
            return lacks(f"model.norm_type is {kind}, but rank {rank} holds no such layer")
    return holds(f"the norms are torch's {_NORM_MODULES[kind].rpartition('.')[2]}")
