"""Lints about tied, loaded and saved weights, and the state beside them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchtitan_lite.checks.base import CheckResult, found, lint
from torchtitan_lite.compare.differences import distance
from torchtitan_lite.core.fingerprints import Floats, unpack
from torchtitan_lite.core.records import (
    LostTieRecord,
    SavedTensor,
    SavedWeightsRecord,
    SideState,
    SideStateRecord,
    UnloadedRecord,
)
from torchtitan_lite.core.text import name_list, rank_list, words
from torchtitan_lite.evidence.load import Evidence, JobEvidence
from torchtitan_lite.evidence.step_tables import unequal_copies
from torchtitan_lite.evidence.training import AVERAGE_PREFIX

_ROUNDING = {"float64": 1e-5, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
# A distance between fingerprints is only an estimate.
_MARGIN = 4

_STEPS_COMPARED = 12
# torch's batch norm and its observers for quantization keep each rank's own.
_BATCH_STATISTIC = re.compile(r"running_(mean|var)$|activation_post_process\.")
_MIN_FROZEN_STEPS = 6
_AVERAGE_WORDS = frozenset({"ema", "average", "averaged", "avg", "momentum", "shadow", "teacher"})


class _Problem(NamedTuple):
    what: str
    fix: str
    is_stale: bool = False


@lint()
def tie_lost(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        for tie in (tie for records in job.ranks.values() for tie in records.all(LostTieRecord)):
            detail = f"{' and '.join(tie.parameters)} were tied, but are separate parameters when training starts"
            fix = "tie them again after to_empty(), loading or sharding, and before creating the optimizer"
            yield found(detail, fix, job.step_in_test(tie.step), site="optimizer")


@lint(fails=True)
def unloaded_weights(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        for load in (load for records in job.ranks.values() for load in records.all(UnloadedRecord)):
            detail = f"load_state_dict(strict=False) left out {name_list(load.parameters)}"
            seen = [f"the dictionary has other names, such as {load.key}"]
            # A script that loads some keys may leave out a head on purpose.
            fix, step = "rename the keys before loading", job.step_in_test(1)
            yield found(detail, fix, step, only_warns=load.loaded > 0, site="load_state_dict", evidence=seen)


@lint(fails=True)
def unshared_state(evidence: Evidence) -> Iterator[CheckResult]:
    # An average that only one rank keeps up, to save it, harms nothing. A buffer may be a rank's own count.
    for job in evidence.trained_jobs if evidence.manifest.replicas is True else ():
        unequal = list(_unequal_states(job))
        for step, ranks, state in (one for one in unequal if one[2].is_copy):
            detail = f"the weights of `{state.name}` differ between {rank_list(ranks)}"
            seen = f"`{state.name}` is a copy of the model that is in no optimizer, and each rank runs its forward pass"
            fix = "give it the same starting weights and the same update on every rank"
            yield found(detail, fix, step, ranks=ranks, evidence=[seen])
        buffers = [(step, state.name) for step, _, state in unequal if not state.is_copy]
        if any(len(group) == len(job.ranks) for group in job.batches.grid.data_parallel):
            for trained in job.steps[:_STEPS_COMPARED]:
                names = unequal_copies(trained.tables, "buffer_values")
                buffers += [(trained.number, name) for name in names if not AVERAGE_PREFIX.match(name)]
        for step, name in buffers:
            if not _BATCH_STATISTIC.search(name):
                detail = f"the buffer {name} differs between data-parallel ranks at step {step}"
                yield found(detail, "all-reduce what it is updated with", step, only_warns=True)


def _unequal_states(job: JobEvidence) -> Iterator[tuple[int, list[int], SideState]]:
    for group in job.batches.grid.data_parallel:
        copies: dict[tuple[int, str, int], dict[int, SideState]] = defaultdict(dict)
        for rank in group:
            for record in job.ranks[rank].all(SideStateRecord):
                for state in (state for state in record.states if state.was_called or not state.is_copy):
                    copies[record.step, state.name, state.shards][rank] = state
        for (step, _, _), by_rank in copies.items():
            if len({state.checksum for state in by_rank.values()}) > 1:
                yield job.step_in_test(step), list(by_rank), by_rank[min(by_rank)]


@lint()
def frozen_average(evidence: Evidence) -> Iterator[CheckResult]:
    """A frozen copy is also what a reference model or a target network looks like, so only its name can tell."""
    for job in evidence.trained_jobs:
        checksums: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, records in job.ranks.items():
            for state in (state for record in records.all(SideStateRecord) for state in record.states):
                if state.is_near and not _AVERAGE_WORDS.isdisjoint(words(state.name)):
                    checksums[state.name][rank].append(state.checksum)
        for name, by_rank in checksums.items():
            steps = min(map(len, by_rank.values()))
            if steps >= _MIN_FROZEN_STEPS and all(len(set(history)) == 1 for history in by_rank.values()):
                detail = f"{name} is a copy of the model that changes on no rank in {steps} steps"
                yield found(detail, "update it after each step, and keep it in float32", None)


@lint(fails=True)
def saved_weights(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        by_step = defaultdict(list)
        for rank, records in job.ranks.items():
            for save in records.all(SavedWeightsRecord):
                by_step[min(save.steps_done, len(job.steps))].append((rank, save))
        steps = ((job.step_in_test(steps_done), saves) for steps_done, saves in by_step.items())
        files = [(step, *file) for step, saves in steps for file in _judge_files(evidence, job, step, saves)]
        # Beside the trained weights, a copy of the starting ones may be a teacher or a reference model.
        has_trained = any(_holds_weights(evidence, step, save) for step, _, save, problem in files if not problem)
        for step, rank, save, problem in files:
            if problem and not (has_trained and problem.is_stale):
                file = os.path.basename(save.file) if save.file else "a file"
                what = f"in {file}, which rank {rank} saved after step {step}, {problem.what}"
                yield found(what, problem.fix, step, site="save", ranks=[rank])


def _holds_weights(evidence: Evidence, step: int, save: SavedWeightsRecord) -> bool:
    weights = evidence.training.steps[step - 1].weights
    return all(
        distance(unpack(saved.fingerprint), weights[name]) <= _ROUNDING.get(saved.dtype, 0.3) * weights[name][0]
        for saved in save.tensors
        if saved.fingerprint and (name := saved.parameters[0]) in weights
    )


def _judge_files(
    evidence: Evidence, job: JobEvidence, step: int, saves: Sequence[tuple[int, SavedWeightsRecord]]
) -> Iterator[tuple[int, SavedWeightsRecord, _Problem | None]]:
    split = evidence.training.split_by_hand  # A rank's file rightly holds only its own piece.
    shapes = {name: shape for name, shape in evidence.training.shapes.items() if name not in split}
    files = {save.file or rank for rank, save in saves}
    pieces = max(shard.pieces for records in job.ranks.values() for shard in records.parameters)
    is_sharded_on_purpose = min(len(files), len({rank for rank, _ in saves})) >= pieces > 1
    by_file = defaultdict(list)
    for rank, save in saves:
        by_file[rank, save.file].append(save)
    for (rank, _), dictionaries in by_file.items():
        problems: list[_Problem | None] = []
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
        if problems:
            yield rank, dictionaries[0], None if None in problems else problems[0]


def _wrong_shape(saved: SavedTensor, shape: tuple[int, ...], is_sharded: bool) -> _Problem:
    problem = f"{saved.parameters[0]} has shape {list(saved.shape)}, but the model's has {list(shape)}"
    if is_sharded:
        return _Problem(
            f"{problem}, so it is one rank's shard", "gather the full state dict, or use torch.distributed.checkpoint"
        )
    return _Problem(problem, "save the state dict of the model that is trained")


def _wrong_values(evidence: Evidence, step: int, copies: Sequence[SavedTensor]) -> _Problem | None:
    """Weights of an earlier step, or an average of them, are a sound thing to save."""
    steps = evidence.training.steps[:step]
    stale, trained = [], 0
    for saved in copies:
        fingerprint, verdicts = unpack(saved.fingerprint or ""), set()
        for name in saved.parameters:
            history = [rows[name] for past in steps for rows in (past.starting_weights, past.weights) if name in rows]
            gradients = [past.gradients[name] for past in steps if name in past.gradients]
            if any(distance(fingerprint, gradient) <= _ROUNDING["float32"] * gradient[0] for gradient in gradients):
                verdicts.add("gradient")
            elif history and evidence.training.shapes[name] == saved.shape:
                verdicts.add(_judge_values(fingerprint, history, _ROUNDING.get(saved.dtype, 0.3)))
        if verdicts == {"far"}:
            return _Problem(
                f"{saved.parameters[0]} has values that the model never had", "check how the state dict is gathered"
            )
        trained += bool(verdicts & {"stale", "near"})
        if "stale" in verdicts and "near" not in verdicts:
            stale.append(saved.parameters[0])
    if stale and len(stale) == trained:
        return _Problem(
            f"{stale[0]} still has its starting values",
            "save the model that is trained, and not a copy of it",
            is_stale=True,
        )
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
