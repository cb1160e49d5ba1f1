"""Parameters, samples and positions are split as the degrees say."""

from collections import Counter

from torchtitan_lite.checks.features.seen import Judgement, SeenRun, holds, lacks
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.validate import CSV_SCHEDULE


def sharding(seen: SeenRun) -> Judgement | None:
    degrees = seen.degrees
    if degrees.world_size == degrees.pp:
        return None
    shards = degrees.dp_shard * degrees.cp
    for rank, parameter in seen.parameters:
        # Tensor parallel splits the matrices and copies the norms.
        due = shards * (degrees.tp if len(parameter.shape) > 1 else 1)
        if parameter.pieces != due:
            return lacks(f"rank {rank} holds 1/{parameter.pieces} of {parameter.name}, and should hold 1/{due}")
    holders = Counter(parameter.name for _, parameter in seen.parameters)
    for name in model_shape(seen.config.model).parameter_shapes():
        if holders[name] != (due := degrees.world_size // degrees.pp):
            return lacks(f"{name} is on {holders[name]} ranks, and should be on {due}")
    return holds(f"shards of each matrix: {shards * degrees.tp}; copies of each shard: {degrees.dp_replicate}")


def data_parallel(seen: SeenRun) -> Judgement | None:
    if seen.degrees.dp == 1:
        return None
    due = seen.degrees.batch_size // seen.degrees.microbatches
    return _activations(seen, 0, due, f"samples of {seen.degrees.global_batch_size}")


def context_parallel(seen: SeenRun) -> Judgement | None:
    if seen.degrees.cp == 1:
        return None
    length, method = seen.config.training.seq_len, seen.config.experimental.context_parallel_rotate_method
    for rank, graph in seen.graphs.items():
        # Compiled code hides its operators.
        if not seen.config.training.compile and _has_node(graph.nodes, "ring_attention") != (method == "alltoall"):
            return lacks(f"rank {rank} did not exchange keys and values by {method}")
    return _activations(seen, 1, length // seen.degrees.cp // seen.degrees.tp, f"positions of {length}")


def tensor_parallel(seen: SeenRun) -> Judgement | None:
    degrees, training = seen.degrees, seen.config.training
    if degrees.tp == 1:
        return None
    vocabulary, positions = model_shape(seen.config.model).vocab_size, training.seq_len // degrees.cp
    split_logits = [degrees.batch_size // degrees.microbatches, positions, vocabulary // degrees.tp]
    if training.enable_loss_parallel and not any(tuple(split_logits) in graph.shapes for graph in seen.graphs.values()):
        return lacks("loss parallel is on, but no rank held a part of the logits")
    return _activations(seen, 1, positions // degrees.tp, f"positions of {training.seq_len} between its linear layers")


def pipeline(seen: SeenRun) -> Judgement | None:
    degrees, name = seen.degrees, seen.config.experimental.pipeline_parallel_schedule
    if degrees.pp == 1:
        return None
    for rank, graph in seen.graphs.items():
        pp_rank = rank * degrees.pp // degrees.world_size
        stages = [stage for stage, owner in enumerate(degrees.stage_ranks) if owner == pp_rank]
        layers = {layer for stage in stages for layer in degrees.stage_layers[stage]}
        if graph.stages != stages or seen.layers(rank) != layers:
            ran = f"stages {graph.stages} with layers {sorted(seen.layers(rank))}"
            return lacks(f"rank {rank} ran {ran}, not stages {stages} with layers {sorted(layers)}")
        if name != CSV_SCHEDULE and f"Schedule{name}" not in graph.schedules:
            return lacks(f"rank {rank} ran {', '.join(graph.schedules)}, not {name}")
        if (passes := seen.counts(rank, "passes")) != {due := seen.passes_due * len(stages)}:
            return lacks(f"rank {rank} ran {min(passes - {due})} microbatches in a step, not {due}")
        traffic = seen.traffic(rank)
        if min(traffic["send"], traffic["recv"]) < seen.passes_due:
            exchanged = f"sent {traffic['send']} and received {traffic['recv']} messages"
            return lacks(f"rank {rank} {exchanged} for {seen.passes_due} microbatches")
    return holds(f"{degrees.stages} stages exchanged {seen.passes_due} microbatches a step under {name}")


def accumulation(seen: SeenRun) -> Judgement | None:
    due = seen.degrees.accumulation_steps
    if due == 1:
        return None
    for rank, graph in seen.graphs.items():
        per_pass = seen.degrees.microbatches * max(len(graph.stages), 1)
        if wrong := seen.counts(rank, "passes") - {due * per_pass}:
            return lacks(f"rank {rank} made {min(wrong) / per_pass:g} passes in a step, not {due}")
    return holds(f"{due} passes a step")


def _activations(seen: SeenRun, dimension: int, due: int, of_what: str) -> Judgement:
    """Looks for a hidden state, of shape (samples, positions, width), with `due` along one dimension."""
    width = model_shape(seen.config.model).dim
    for rank, graph in seen.graphs.items():
        sizes = sorted({shape[dimension] for shape in graph.shapes if shape[2] == width})
        if due not in sizes:
            return lacks(f"rank {rank} worked on {' or '.join(map(str, sizes))} {of_what}, not on {due}")
    return holds(f"each rank worked on {due} {of_what}")


def _has_node(nodes: dict[str, int], word: str) -> bool:
    return any(word in name for name in nodes)
