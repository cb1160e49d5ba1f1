"""Lints about tied and saved weights."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torchtitan_lite.analysis.differences import distance
from torchtitan_lite.analysis.evidence import Evidence, JobEvidence
from torchtitan_lite.core.fingerprints import Floats, unpack
from torchtitan_lite.core.records import LostTieRecord, SavedTensor, SavedWeightsRecord
from torchtitan_lite.lints.base import step_in_test, trained_jobs
from torchtitan_lite.results.model import Lint

_ROUNDING = {"float64": 1e-5, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
# These are saved under the parameters' names, and are not meant to equal them.
_OTHER_TENSORS = re.compile(
    r"(?<![a-z])(ema|swa|avg|average|teacher|target|ref|init|grad|mask|fisher|moment|optim|delta)", re.IGNORECASE
)
# A distance between fingerprints is only an estimate.
_MARGIN = 4


def tie_lost(evidence: Evidence) -> Iterator[Lint]:
    for job in trained_jobs(evidence):
        for tie in (tie for records in job.ranks.values() for tie in records.all(LostTieRecord)):
            detail = f"{' and '.join(tie.parameters)} were tied, but are separate parameters when training starts"
            fix = "tie them again after to_empty(), loading or sharding, and before creating the optimizer"
            yield Lint(id="tie_lost", detail=f"{detail}; {fix}", step=step_in_test(job, tie.step))


def saved_weights(evidence: Evidence) -> Iterator[Lint]:
    evidence.require_step_values()
    for job in trained_jobs(evidence):
        by_step = defaultdict(list)
        for rank, records in job.ranks.items():
            for save in records.all(SavedWeightsRecord):
                by_step[min(save.steps_done, len(job.steps))].append((rank, save))
        for steps_done, saves in by_step.items():
            step = step_in_test(job, steps_done)
            for rank, save, problem in _bad_saves(evidence, job, step, saves):
                file = os.path.basename(save.file) if save.file else "a file"
                detail = f"in {file}, which rank {rank} saved after step {step}, {problem}"
                yield Lint(id="saved_weights", detail=detail, step=step)


def _bad_saves(
    evidence: Evidence, job: JobEvidence, step: int, saves: Sequence[tuple[int, SavedWeightsRecord]]
) -> Iterator[tuple[int, SavedWeightsRecord, str]]:
    shapes = evidence.training.shapes
    files = {save.file or rank for rank, save in saves}
    pieces = max(shard.pieces for records in job.ranks.values() for shard in records.parameters)
    is_sharded_on_purpose = min(len(files), len({rank for rank, _ in saves})) >= pieces > 1
    by_file = defaultdict(list)
    for rank, save in saves:
        if not _OTHER_TENSORS.search(f"{save.key} {os.path.basename(save.file or '')}"):
            by_file[rank, save.file].append(save)
    for (rank, _), dictionaries in by_file.items():
        problems: list[str | None] = []
        for save in dictionaries:
            copies = [saved for saved in save.tensors if saved.fingerprint and saved.parameters[0] in shapes]
            misshapen = [saved for saved in copies if all(shapes.get(name) != saved.shape for name in saved.parameters)]
            if misshapen and is_sharded_on_purpose:
                problems.append(None)
            elif misshapen:
                problems.append(_wrong_shape(misshapen[0], shapes[misshapen[0].parameters[0]], pieces > 1))
            elif not is_sharded_on_purpose or copies:
                problems.append(_wrong_values(evidence, step, copies))
        # Beside the right weights, a file may hold anything.
        if problems and None not in problems:
            yield rank, dictionaries[0], str(problems[0])


def _wrong_shape(saved: SavedTensor, shape: tuple[int, ...], is_sharded: bool) -> str:
    problem = f"{saved.parameters[0]} has shape {list(saved.shape)}, but the model's has {list(shape)}"
    if is_sharded:
        return f"{problem}; that is one rank's shard; gather the full state dict, or use torch.distributed.checkpoint"
    return f"{problem}; save the state dict of the model that is trained"


def _wrong_values(evidence: Evidence, step: int, copies: Sequence[SavedTensor]) -> str | None:
    """Weights of an earlier step, or an average of them, are a sound thing to save."""
    steps = evidence.training.steps[:step]
    stale, trained = [], 0
    for saved in copies:
        fingerprint, verdicts = unpack(saved.fingerprint or ""), set()
        for name in saved.parameters:
            history = [rows[name] for past in steps for rows in (past.starting_weights, past.weights) if name in rows]
            if history and evidence.training.shapes[name] == saved.shape:
                verdicts.add(_judge_values(fingerprint, history, _ROUNDING.get(saved.dtype, 0.3)))
        if verdicts == {"far"}:
            return f"{saved.parameters[0]} has values that the model never had; check how the state dict is gathered"
        trained += bool(verdicts & {"stale", "near"})
        if "stale" in verdicts and "near" not in verdicts:
            stale.append(saved.parameters[0])
    if stale and len(stale) == trained:
        return f"{stale[0]} still has its starting values; save the model that is trained, and not a copy of it"
    return None


def _judge_values(saved: Floats, history: Sequence[Floats], rounding: float) -> str:
    start, now = history[0], history[-1]
    noise, moved = rounding * now[0], max(distance(past, now) for past in history)
    if not moved:
        return "frozen"  # An adapter may be merged into it.
    if distance(saved, now) > _MARGIN * moved + noise:
        return "far"
    if moved <= _MARGIN * noise:
        return "unknown"
    return "stale" if distance(saved, start) <= min(noise, 1e-6 * now[0] if rounding < 1e-4 else noise) else "near"
