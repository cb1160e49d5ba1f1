"""Each feature took effect, judged by what the probe saw in the ranks. The config only says what to look for."""

from collections.abc import Iterator, Sequence

from torchtitan_lite.analysis.records import JobRecords
from torchtitan_lite.analysis.training import Training
from torchtitan_lite.checks.features import layout, model, outputs, update
from torchtitan_lite.checks.features.seen import Judgement, SeenRun
from torchtitan_lite.checks.finding import Finding
from torchtitan_lite.results.model import Check, CompileSummary
from torchtitan_lite.suite.trainer_runs import TrainerRun

_OF_A_RUN_THAT_TRAINS = {
    "sharding": layout.sharding,
    "data_parallel": layout.data_parallel,
    "tensor_parallel": layout.tensor_parallel,
    "context_parallel": layout.context_parallel,
    "pipeline": layout.pipeline,
    "accumulation": layout.accumulation,
    "compile": model.compiled,
    "activation_checkpointing": model.activation_checkpointing,
    "dtype": model.dtype,
    "float8": model.float8,
    "norm": model.norm,
    "optimizer": update.optimizer,
    "clipping": update.clipping,
    "cpu_offload": update.cpu_offload,
    "async_checkpoint": outputs.async_checkpoint,
    "tensorboard": outputs.tensorboard,
    "profiling": outputs.profiling,
    "memory_snapshot": outputs.memory_snapshot,
}
_OF_ANY_RUN = {"memory_estimate": outputs.memory_estimate}


def check_features(
    runs: Sequence[TrainerRun],
    records: Sequence[JobRecords],
    training: Training,
    compiled: CompileSummary | None,
    device: str,
) -> Iterator[Finding]:
    """One check for each feature that any run asks for. It fails when one run lacks the effect."""
    judgements: dict[str, list[tuple[int, Judgement]]] = {}
    for number, (run, ranks) in enumerate(zip(runs, records, strict=True), 1):
        compiles = [rank for rank in (compiled.ranks if compiled else []) if rank.run == number]
        seen = SeenRun(run, ranks, training.steps_of_job(number), compiles, device)
        for name, judge in ({**_OF_A_RUN_THAT_TRAINS, **_OF_ANY_RUN} if seen.steps else _OF_ANY_RUN).items():
            if judgement := judge(seen):
                judgements.setdefault(name, []).append((number, judgement))
    for name, by_run in judgements.items():
        yield Finding(_over_all_runs(f"feature:{name}", by_run, len(runs)))


def _over_all_runs(name: str, by_run: Sequence[tuple[int, Judgement]], runs: int) -> Check:
    for number, judgement in by_run:
        if judgement.passed is False:
            return Check(name=name, passed=False, detail=judgement.detail + (f" in run {number}" if runs > 1 else ""))
    details = dict.fromkeys(judgement.detail for _, judgement in by_run)
    return Check(name=name, passed=any(j.passed for _, j in by_run) or None, detail="; then ".join(details))
