"""Joins the ranks' step records into what a test as a whole trained."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from statistics import fmean

import numpy as np

from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.core.records import (
    BuffersRecord,
    DeclaredLayout,
    GraphRecord,
    JoinRecord,
    MetricsRecord,
    ModelRecord,
    NotRecordedRecord,
    ParameterShard,
    Part,
    SplitsRecord,
    StateRecord,
    StepRecord,
)
from torchtitan_lite.evidence import step_tables
from torchtitan_lite.evidence.copies import Copies, find_copies
from torchtitan_lite.evidence.records import JobRecords, RankRecords
from torchtitan_lite.evidence.step_tables import Fingerprints, Layout, Replica, ShardId, StepTables
from torchtitan_lite.results.model import Step

__all__ = [
    "Fingerprints",
    "Replica",
    "ShardId",
    "TrainedStep",
    "Training",
    "global_norm",
    "read_training",
]

# For each kind of operator that may use TF32: where torch defines its modules, and its autograd node.
_USES_OF_TF32 = {
    "conv": {"torch.nn.modules.conv", "ConvolutionBackward0"},
    "rnn": {"torch.nn.modules.rnn", "CudnnRnnBackward0"},
}
AVERAGE_PREFIX = re.compile(r"moving_average\d*\.")


@dataclass
class TrainedStep:
    """One optimizer step, over all ranks."""

    number: int
    """From 1, over all of the test's jobs."""
    job: int
    is_first_of_job: bool
    trainer_step: int | None
    loss: float | None
    loss_is_reported: bool
    """Whether the loss came from `log_metrics`, and not from `backward`."""
    rates: list[float]
    metrics: dict[str, float]
    state: dict[str, list[int]]
    """Hashes of the optimizer state, the random state and the loss scale by rank, where they were recorded."""
    tables: StepTables

    @property
    def starting_weights(self) -> Fingerprints:
        return step_tables.full_fingerprints(self.tables, "starting_weights")

    @property
    def gradients(self) -> Fingerprints:
        return step_tables.full_fingerprints(self.tables, "gradients")

    @property
    def weights(self) -> Fingerprints:
        return step_tables.full_fingerprints(self.tables, "weights")

    @property
    def buffers(self) -> Fingerprints:
        """Saved buffers and moving averages, each from the first rank that has it. Masks' infinities count as 1."""
        return step_tables.full_fingerprints(self.tables, "buffer_values")

    @property
    def replicas(self) -> dict[ShardId, list[Replica]]:
        return step_tables.replicas(self.tables)

    @cached_property
    def grad_norm(self) -> float:
        return global_norm(self.gradients)

    @cached_property
    def clipped_grad_norm(self) -> float:
        """The global norm that the optimizer was given."""
        return global_norm(self.gradients | step_tables.full_fingerprints(self.tables, "clipped_norms"))

    def as_result(self) -> Step:
        lr = self.rates[0] if self.rates else None
        return Step(
            step=self.number, loss=self.loss, grad_norm=self.grad_norm, lr=lr, metrics={**self.metrics}, job=self.job
        )


@dataclass
class Training:
    """The steps of a test's jobs, joined end to end."""

    steps: list[TrainedStep] = field(default_factory=list)
    steps_by_rank: list[dict[int, int]] = field(default_factory=list)
    """For each job, how many steps each rank finished, or waited out under `join()`."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    buffer_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    never_stepped: list[str] = field(default_factory=list)
    """Parameters that require a gradient, and that no optimizer updated."""
    precision: str = "float32"
    """The coarsest that was seen."""
    dtypes: set[str] = field(default_factory=set)
    """Of the parameters and of the first step's activations."""
    unknown_gradients: set[str] = field(default_factory=set)
    """Parameters whose gradient over all ranks could not be read at some step."""
    recorder_error: str | None = None
    """An error of the probe's own, after which the steps' values are incomplete."""
    parameters: list[dict[int, list[ParameterShard]]] = field(default_factory=list)
    """For each job, by rank."""
    copies: Copies = field(default_factory=Copies)
    splits: SplitsRecord | None = None
    """Of a one-rank job that started from the ranks' weights."""

    @property
    def split_by_hand(self) -> set[str]:
        return {name for part in self.copies.parts.values() if part.piece for name in (part.name, part.whole)}

    def steps_of_job(self, job: int) -> list[TrainedStep]:
        return [step for step in self.steps if step.job == job]


def global_norm(fingerprints: Fingerprints) -> float:
    return math.hypot(*(row[0] for row in fingerprints.values()))


def read_training(
    jobs: Sequence[JobRecords],
    replicas: bool | Sequence[str] = True,
    shards: Mapping[str, DeclaredLayout] | None = None,
) -> Training:
    """Unless `replicas` is true, parameters of one name on different ranks are one only if it has a glob for them."""
    copies = find_copies(jobs[0], shards or {}) if replicas is True and jobs else Copies()

    def part_of(rank: int, shard: ParameterShard) -> Part:
        if replicas is True or (replicas and any(fnmatchcase(shard.name, glob) for glob in replicas)):
            return copies.part(rank, shard)
        return Part(rank, shard.name, f"rank{rank}.{shard.name}", shard.piece)

    ranks = [records for job in jobs for records in job.values()]
    dtypes = {dtype for records in ranks for graph in records.written(GraphRecord) for dtype in graph.dtypes}
    dtypes |= {parameter.dtype for records in ranks for parameter in records.parameters}
    training = Training(precision=_precision(ranks, dtypes), dtypes=dtypes, copies=copies)
    training.splits = next((found for records in ranks for found in records.written(SplitsRecord)), None)
    for job_number, job in enumerate(jobs, 1):
        parameters = {rank: records.parameters for rank, records in job.items()}
        buffers = {
            rank: [b for new in records.written(BuffersRecord) for b in new.buffers] for rank, records in job.items()
        }
        training.parameters.append(parameters)
        training.shapes |= shapes_of(parameters, part_of)
        training.buffer_shapes |= shapes_of(buffers, _buffer_part)
        _add_steps(training, job_number, job, Layout.of(parameters, part_of), Layout.of(buffers, _buffer_part))
    _keep_moving_averages(training)

    stepped = {parameter.name for records in ranks for parameter in records.parameters if _is_held(parameter)}
    gaps = [gap for records in ranks for gap in records.written(NotRecordedRecord)]
    others = {name for records in ranks for model in records.written(ModelRecord) for name in model.not_in_an_optimizer}
    others |= {parameter.name for records in ranks for parameter in records.parameters}
    training.never_stepped = sorted(others - stepped)
    training.unknown_gradients = {
        name for step in training.steps for name in step_tables.unreduced_gradients(step.tables)
    }
    training.unknown_gradients |= {gap.subject for gap in gaps} & stepped
    errors = (gap for gap in gaps if gap.error_traceback and (StepRecord.kind in gap.kinds or not gap.kinds))
    training.recorder_error = next((gap.detail for gap in errors), None)
    return training


def _is_held(shard: ParameterShard) -> bool:
    """Beside master weights, a rank lists the parameters that it has no part of, whether or not another rank has."""
    return shard.source != "master" or all(shard.ranges)


def shapes_of(
    by_rank: Mapping[int, Sequence[ParameterShard]], part_of: Callable[[int, ParameterShard], Part]
) -> dict[str, tuple[int, ...]]:
    return {part_of(rank, s).whole: s.shape for rank, shards in by_rank.items() for s in shards if _is_held(s)}


def _add_steps(training: Training, job_number: int, job: JobRecords, parameters: Layout, buffers: Layout) -> None:
    aligned = _aligned_steps(job)
    training.steps_by_rank.append({rank: len(aligned.get(rank, [])) for rank in job})
    reports: dict[tuple[int, int], list[MetricsRecord]] = defaultdict(list)
    for rank, records in job.items():
        for report in records.written(MetricsRecord):
            reports[rank, report.step].append(report)
    states = {rank: _states_by_step(records) for rank, records in job.items()}
    missed: dict[int, list[int]] = {rank: [] for rank in aligned}
    # A step counts once every rank that trains has finished it.
    for index, records_of_step in enumerate(zip(*aligned.values(), strict=False), 1):
        present = {rank: record for rank, record in zip(aligned, records_of_step, strict=True) if record}
        order = sorted(present, key=lambda rank: len(missed[rank]))
        lagging = frozenset(rank for rank in order if missed[rank] != missed[order[0]])
        for rank in aligned.keys() - present.keys():
            missed[rank].append(index)
        tables = StepTables({rank: present[rank] for rank in order}, parameters, buffers, lagging)
        # A rank that takes no steps may still report metrics.
        own_step = {rank: index for rank in job if rank not in aligned} | {r: s.step for r, s in present.items()}
        of_step = [(rank, report) for rank in sorted(own_step) for report in reports.get((rank, own_step[rank]), ())]
        step = _merge_ranks(len(training.steps) + 1, job_number, index == 1, tables, of_step)
        for rank in sorted(present):
            for kind, value in states[rank].get(present[rank].step, {}).items():
                step.state.setdefault(kind, []).append(value)
        training.steps.append(step)


def _states_by_step(records: RankRecords) -> dict[int, dict[str, int]]:
    """By the job's own step: hashes of the state after the step's updates."""
    states = records.written(StateRecord)
    found: dict[int, dict[str, int]] = defaultdict(dict)
    for state in (state for state in states if state.is_after):
        hashes = found[state.step - states[0].steps_done]
        text = str(sorted(state.optimizer.items())).encode()
        hashes.update(optimizer_state=zlib.crc32(text, hashes.get("optimizer_state", 0)), **state.other)
    return found


def _aligned_steps(job: JobRecords) -> dict[int, list[StepRecord | None]]:
    """For each rank that trains: its steps, with None for each step that it waited out under `join()`."""
    steps = {rank: records.written(StepRecord) for rank, records in job.items()}
    ends = {rank: [0, *(join.steps_done for join in records.written(JoinRecord))] for rank, records in job.items()}
    aligned: dict[int, list[StepRecord | None]] = {rank: [] for rank in job if steps[rank] or ends[rank][1:]}
    joins = min((len(ends[rank]) - 1 for rank in aligned), default=0)
    for join in range(joins):
        parts = {rank: steps[rank][ends[rank][join] : ends[rank][join + 1]] for rank in aligned}
        longest = max(map(len, parts.values()))
        for rank, part in parts.items():
            aligned[rank] += [*part, *[None] * (longest - len(part))]
    return {rank: [*padded, *steps[rank][ends[rank][joins] :]] for rank, padded in aligned.items()}


def _merge_ranks(
    number: int, job: int, is_first: bool, tables: StepTables, reports: Sequence[tuple[int, MetricsRecord]]
) -> TrainedStep:
    records = [tables.records[rank] for rank in sorted(tables.records)]
    metrics = _mean_over_ranks(reports)
    seen_losses = [record.loss for record in records if record.loss is not None]
    reported_loss = metrics.pop("loss", None)
    in_step = [record for rank, record in tables.records.items() if rank not in tables.lagging_ranks]
    return TrainedStep(
        number=number,
        job=job,
        is_first_of_job=is_first,
        trainer_step=next((report.trainer_step for _, report in reports if report.trainer_step is not None), None),
        loss=reported_loss if reported_loss is not None else _mean(seen_losses) if seen_losses else None,
        loss_is_reported=reported_loss is not None,
        rates=list(dict.fromkeys(rate for record in in_step for rate in record.rates)),
        metrics=metrics,
        state={},
        tables=tables,
    )


def _buffer_part(rank: int, shard: ParameterShard) -> Part:
    return Part(rank, shard.name, shard.name if shard.source == "buffer" else f"{shard.source}/{shard.name}")


def _keep_moving_averages(training: Training) -> None:
    """Names the copies of a model that are moving averages, and leaves out the other copies.

    A frozen copy or a snapshot need not survive a resume, so comparing it could fail a correct script.
    """
    copies_by_job: dict[int, set[str]] = {}
    for step in (step for step in training.steps if step.is_first_of_job):
        names = filter(None, step.tables.buffers.names)
        copies_by_job[step.job] = {match[1] for name in names if (match := re.match(r"(copy\d+)/", name))}
    if not any(copies_by_job.values()):
        return
    lags = _lags_of_averages(training)
    shapes, training.buffer_shapes = training.buffer_shapes, {}
    for job, copies in copies_by_job.items():
        # Ranks find copies in no fixed order, so the average that follows the weights most closely comes first.
        averages = sorted((copy for copy in copies if (job, copy) in lags), key=lambda copy: lags[job, copy])
        if not averages and len(copies) == 1 and lags:
            averages = list(copies)  # Too short a job to tell, or one in which the average stopped.
        prefixes = {copy: f"moving_average{number if number > 1 else ''}." for number, copy in enumerate(averages, 1)}

        def new_name(name: str, copies: set[str] = copies, prefixes: dict[str, str] = prefixes) -> str | None:
            copy, _, path = name.partition("/")
            return name if copy not in copies else prefixes[copy] + path if copy in prefixes else None

        steps = training.steps_of_job(job)
        layout = steps[0].tables.buffers
        training.buffer_shapes |= {new: shapes[name] for name in layout.names if name and (new := new_name(name))}
        layout = layout.renamed(new_name)
        for step in steps:
            step.tables = replace(step.tables, buffers=layout)


def _lags_of_averages(training: Training) -> dict[tuple[int, str], float]:
    """By job and copy: the last distance from the weights, for each copy that moved to values the weights never had."""
    weights: Fingerprints = {}
    history: dict[tuple[str, ...], list[Floats]] = defaultdict(list)
    last: dict[tuple[int, str], Floats] = {}
    lags = {}
    for step in training.steps:
        before = weights | step.starting_weights
        weights = before | step.weights
        copies: dict[str, Fingerprints] = defaultdict(dict)
        for name, row in step.buffers.items():
            copy, _, path = name.partition("/")
            if path in before:
                copies[copy][path] = row
        for paths in {tuple(sorted(rows)) for rows in copies.values()}:
            history[paths] += [_summed_projections(rows[path] for path in paths) for rows in (before, weights)]
        for copy, rows in copies.items():
            key, now = (step.job, copy), _summed_projections(rows.values())
            distances = np.linalg.norm(np.array(history[tuple(sorted(rows))]) - now, axis=1)
            move = np.linalg.norm(now - last.get(key, now))
            if key in lags or (move > 0 and distances.min() > move / 20):
                lags[key] = float(distances[-1])
            last[key] = now
    return lags


def _summed_projections(rows: Iterable[Floats]) -> Floats:
    return np.sum([row[1:] for row in rows], axis=0)


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if all(map(math.isfinite, values)) else math.nan


def _mean_over_ranks(reports: Iterable[tuple[int, MetricsRecord]]) -> dict[str, float]:
    by_name: dict[str, dict[int, float]] = defaultdict(dict)
    for rank, report in reports:
        for name, value in report.values.items():
            by_name[name][rank] = value
    return {name: _mean(list(values.values())) for name, values in by_name.items()}


def _precision(ranks: Sequence[RankRecords], dtypes: set[str]) -> str:
    graphs = [graph for records in ranks for graph in records.written(GraphRecord)]
    seen = set(dtypes)
    classes = {name for records in ranks for model in records.written(ModelRecord) for name in model.modules}
    # Compiled code hides its operators, and a functional call has no module, so both sources are searched.
    names = {name.rpartition(".")[0] for name in classes} | {node for graph in graphs for node in graph.nodes}
    if any(kind == "matmul" or _USES_OF_TF32[kind] & names for graph in graphs for kind in graph.tf32):
        seen.add("tf32")
    if any(name.endswith(".Float8Linear") for name in classes):
        return "float8"
    return next((precision for precision in ("bfloat16", "float16", "tf32") if precision in seen), "float32")
