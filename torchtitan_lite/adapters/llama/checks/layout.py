"""Parameters, samples and positions are split as the degrees say."""

from collections import Counter

from torchtitan_lite.adapters.llama.checks.feature import NoEffect, ObservedJob, feature
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.validate import CSV_SCHEDULE


@feature("sharding")
def sharding(job: ObservedJob) -> str | None:
    degrees = job.degrees
    if degrees.world_size == degrees.pp:
        return None
    shards = degrees.dp_shard * degrees.cp
    for rank, parameter in job.parameters:
        # Tensor parallel splits the matrices and copies the norms and the routers.
        is_copied = len(parameter.shape) == 1 or parameter.name.endswith(".router")
        expected = shards * (1 if is_copied else degrees.tp)
        if parameter.pieces != expected:
            raise NoEffect(f"rank {rank} holds 1/{parameter.pieces} of {parameter.name}, and should hold 1/{expected}")
    holders = Counter(parameter.name for _, parameter in job.parameters)
    for name in model_shape(job.config.model).parameter_shapes():
        if holders[name] != (expected := degrees.world_size // degrees.pp):
            raise NoEffect(f"{name} is on {holders[name]} ranks, and should be on {expected}")
    return f"shards of each matrix: {shards * degrees.tp}; copies of each shard: {degrees.dp_replicate}"


@feature("reshard_after_forward")
def reshard_after_forward(job: ObservedJob) -> str | None:
    policy = job.config.training.fsdp_reshard_after_forward
    if policy == "default":
        return None
    if job.degrees.dp_shard * job.degrees.cp == 1:
        raise MissingEvidence("FSDP has a single shard, so nothing is gathered")
    for rank in job.evidence.ranks:
        gathers = job.counts(rank, "gathers_in_backward")
        if policy == "never" and max(gathers):
            raise NoEffect(f"rank {rank} gathered weights again {max(gathers)} times in a step's backward passes")
        if policy == "always" and min(gathers) < (blocks := len(job.layers(rank))):
            raise NoEffect(f"rank {rank} gathered weights {min(gathers)} times in backward, for {blocks} blocks")
    return f"{'no' if policy == 'never' else 'every'} block was gathered again for its backward pass"


@feature("expert_parallel")
def expert_parallel(job: ObservedJob) -> str | None:
    if job.degrees.ep == 1:
        return None
    experts = model_shape(job.config.model).n_experts
    per_rank = experts // job.degrees.ep
    for rank, parameter in job.parameters:
        held = sum(stop - start for start, stop in parameter.ranges[0])
        if ".experts." in parameter.name and held > per_rank:
            raise NoEffect(f"rank {rank} holds {held} experts of {parameter.name}, not {per_rank}")
    for rank in job.evidence.ranks:
        # Tokens travel out and back, in the forward and in the backward pass.
        traffic, expected = job.traffic(rank), 4 * len(job.layers(rank)) * job.expected_passes
        if traffic["all_to_all"] + traffic["other"] < expected:
            raise NoEffect(f"rank {rank} made {traffic['all_to_all']} all-to-alls in a step, not {expected} or more")
        if traffic["all_to_all"] < expected:
            raise MissingEvidence(f"torch's flight recorder did not keep the first step of rank {rank}")
    return f"each rank held {per_rank} of {experts} experts, and tokens moved by all-to-all"


@feature("data_parallel")
def data_parallel(job: ObservedJob) -> str | None:
    if job.degrees.dp == 1:
        return None
    expected = job.degrees.microbatch_size
    return _activations(job, 0, expected, f"samples of {job.degrees.global_batch_size}")


@feature("context_parallel")
def context_parallel(job: ObservedJob) -> str | None:
    if job.degrees.cp == 1:
        return None
    length, method = job.config.training.seq_len, job.config.experimental.context_parallel_rotate_method
    for rank, graph in job.graphs.items():
        # Compiled code hides its operators.
        used_the_ring = any("ring_attention" in node for node in graph.nodes)
        if not job.config.training.compile and used_the_ring != (method == "alltoall"):
            raise NoEffect(f"rank {rank} did not exchange keys and values by {method}")
    return _activations(job, 1, _local_positions(job), f"positions of {length}")


@feature("tensor_parallel")
def tensor_parallel(job: ObservedJob) -> str | None:
    degrees, training = job.degrees, job.config.training
    if degrees.tp == 1:
        return None
    vocabulary, positions = model_shape(job.config.model).vocab_size, training.seq_len // degrees.cp
    split_logits = [degrees.microbatch_size, positions, vocabulary // degrees.tp]
    if training.enable_loss_parallel and not any(tuple(split_logits) in graph.shapes for graph in job.graphs.values()):
        raise NoEffect("loss parallel is on, but no rank held a part of the logits")
    if not training.enable_sequence_parallel:
        split = (degrees.microbatch_size, positions // degrees.tp, model_shape(job.config.model).dim)
        if ranks := [rank for rank, graph in job.graphs.items() if split in graph.shapes]:
            raise NoEffect(f"sequence parallel is off, but rank {ranks[0]} held only {split[1]} positions")
    return _activations(job, 1, _local_positions(job), f"positions of {training.seq_len} between its linear layers")


@feature("pipeline")
def pipeline(job: ObservedJob) -> str | None:
    degrees, name = job.degrees, job.config.experimental.pipeline_parallel_schedule
    if degrees.pp == 1:
        return None
    for rank, graph in job.graphs.items():
        pp_rank = degrees.coordinates(rank)["pp"]
        stages = [stage for stage, owner in enumerate(degrees.stage_ranks) if owner == pp_rank]
        layers = {layer for stage in stages for layer in degrees.stage_layers[stage]}
        if graph.stages != stages or job.layers(rank) != layers:
            ran = f"stages {graph.stages} with layers {sorted(job.layers(rank))}"
            raise NoEffect(f"rank {rank} ran {ran}, not stages {stages} with layers {sorted(layers)}")
        if name != CSV_SCHEDULE and f"Schedule{name}" not in graph.schedules:
            raise NoEffect(f"rank {rank} ran {', '.join(graph.schedules)}, not {name}")
        if (passes := job.counts(rank, "passes")) != {expected := job.expected_passes * len(stages)}:
            raise NoEffect(f"rank {rank} ran {min(passes - {expected})} microbatches in a step, not {expected}")
        traffic = job.traffic(rank)
        if min(traffic["send"], traffic["recv"]) < job.expected_passes:
            exchanged = f"sent {traffic['send']} and received {traffic['recv']} messages"
            raise NoEffect(f"rank {rank} {exchanged} for {job.expected_passes} microbatches")
    return f"{degrees.stages} stages exchanged {job.expected_passes} microbatches a step under {name}"


@feature("accumulation")
def accumulation(job: ObservedJob) -> str | None:
    expected = job.degrees.accumulation_steps
    if expected == 1:
        return None
    for rank, graph in job.graphs.items():
        per_pass = job.degrees.microbatches * max(len(graph.stages), 1)
        if wrong := job.counts(rank, "passes") - {expected * per_pass}:
            raise NoEffect(f"rank {rank} made {min(wrong) / per_pass:g} passes in a step, not {expected}")
    return f"{expected} passes a step"


def _local_positions(job: ObservedJob) -> int:
    training = job.config.training
    return training.seq_len // job.degrees.cp // (job.degrees.tp if training.enable_sequence_parallel else 1)


def _activations(job: ObservedJob, dimension: int, expected: int, of_what: str) -> str:
    """Looks for a hidden state, of shape (samples, positions, width), with `expected` along one dimension."""
    width = model_shape(job.config.model).dim
    for rank, graph in job.graphs.items():
        sizes = sorted({shape[dimension] for shape in graph.shapes if shape[2] == width})
        if expected not in sizes:
            raise NoEffect(f"rank {rank} worked on {' or '.join(map(str, sizes))} {of_what}, not on {expected}")
    return f"each rank worked on {expected} {of_what}"
