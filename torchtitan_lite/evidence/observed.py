"""What a script was seen to do: how it shards, compiles, recomputes and accumulates, and in which precision."""

import math
from statistics import multimode

from torchtitan_lite.core.records import EffectsRecord, GraphRecord, ModelRecord
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.records import RankRecords
from torchtitan_lite.results.model import Observed

# Where several apply, the first is reported: a ZeRO engine is also "deepspeed".
_WRAPPERS = ("zero3", "zero2", "zero1", "deepspeed", "fsdp1", "fsdp2", "ddp")
_REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"


def observe(evidence: Evidence) -> Observed | None:
    """None for a test that took no step."""
    if not evidence.training.steps:
        return None
    ranks = [records for job in evidence.jobs for records in job.ranks.values()]
    parameters = [parameter for records in ranks for parameter in records.parameters]
    wrappers = {wrapper for records in ranks for model in records.written(ModelRecord) for wrapper in model.wrappers}
    wrappers |= {parameter.source for parameter in parameters}
    compiles = evidence.compile.ranks if evidence.compile else []
    return Observed(
        data_parallel=next((wrapper for wrapper in _WRAPPERS if wrapper in wrappers), "none"),
        shards=max((parameter.pieces for parameter in parameters), default=1),
        compiled_graphs=max((sum(bool(f.graph) and not f.error for f in rank.frames) for rank in compiles), default=0),
        recomputed_modules=max([*map(_recomputed, ranks), *(rank.checkpointed_regions for rank in compiles)]),
        precision=evidence.training.precision,
        accumulation=max(map(passes_per_step, ranks)),
    )


def _stages(records: RankRecords) -> int:
    return max([1, *(len(graph.stages) for graph in records.written(GraphRecord))])


def passes_per_step(records: RankRecords) -> int:
    """The usual count: a step also counts the passes that a loss scaler threw away before it."""
    counts = [effects.counts.get("passes", 0) for effects in records.written(EffectsRecord)]
    return min(multimode(counts), default=0) // _stages(records)


def _recomputed(records: RankRecords) -> int:
    """In one pass. Reentrant checkpoints show only in the first step's autograd graphs."""
    reentrant = sum(graph.nodes.get(_REENTRANT_CHECKPOINT, 0) for graph in records.written(GraphRecord))
    per_pass = (
        (effects.counts.get("recomputations", 0) + (reentrant if effects.step == 1 else 0))
        * _stages(records)
        / max(effects.counts.get("passes", 0), 1)
        for effects in records.written(EffectsRecord)
    )
    return math.ceil(max(per_pass, default=0))
