"""Joins the ranks' step records into what a test as a whole trained."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from torchtitan_lite.analysis.records import JobRecords, RankRecords
from torchtitan_lite.core.fingerprints import Floats, unpack
from torchtitan_lite.core.records import GraphRecord, MetricsRecord, ModelRecord, ParameterTable, StepRecord
from torchtitan_lite.results.model import Step

Fingerprints = dict[str, Floats]
"""By parameter: the norm of the whole tensor, then its projections."""

_USES_OF_TF32 = {"matmul": re.compile(""), "conv": re.compile(r"\.conv\.|^Conv"), "rnn": re.compile(r"\.rnn\.|Rnn")}


@dataclass(frozen=True)
class ShardId:
    """One shard of one parameter. Ranks that hold the same shard are replicas."""

    name: str
    ranges: str


@dataclass(frozen=True)
class Replica:
    """One rank's copy of a shard."""

    rank: int
    fingerprint: Floats
    checksum: int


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
    starting_weights: Fingerprints
    gradients: Fingerprints
    weights: Fingerprints
    clipped_grad_norm: float
    """The global norm that the optimizer was given."""
    replicas: dict[ShardId, list[Replica]]
    state: dict[str, list[int]]
    """Checksums of the optimizer and random state by rank, where they were recorded."""
    buffers: Fingerprints
    """The first rank's, where they were recorded."""

    @property
    def grad_norm(self) -> float:
        return global_norm(self.gradients)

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
    """For each job, how many steps each rank finished."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    buffer_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    never_stepped: list[str] = field(default_factory=list)
    """Parameters that require a gradient, and that no optimizer updated."""
    precision: str = "float32"
    """The coarsest that was seen."""

    def steps_of_job(self, job: int) -> list[TrainedStep]:
        return [step for step in self.steps if step.job == job]


def global_norm(fingerprints: Fingerprints) -> float:
    return math.hypot(*(row[0] for row in fingerprints.values()))


def read_training(jobs: Sequence[JobRecords], replicas: bool = True) -> Training:
    """With `replicas` off, parameters of one name on different ranks are different parameters."""
    ranks = [records for job in jobs for records in job.values()]
    training = Training(precision=_precision(ranks))
    for job_number, job in enumerate(jobs, 1):
        training.steps_by_rank.append({rank: len(records.all(StepRecord)) for rank, records in job.items()})
        shards: dict[int, list[ShardId]] = defaultdict(list)
        reports: dict[int, list[tuple[int, MetricsRecord]]] = defaultdict(list)
        for rank, records in job.items():
            for parameter in records.parameters:
                name = parameter.name if replicas else f"rank{rank}.{parameter.name}"
                shards[rank].append(ShardId(name, str(parameter.ranges)))
                training.shapes[name] = parameter.shape
            for report in records.all(MetricsRecord):
                reports[report.step].append((rank, report))
        # A step counts once every rank that trains has finished it.
        stepping = {rank: steps for rank, records in job.items() if (steps := records.all(StepRecord))}
        for index, records_of_step in enumerate(zip(*stepping.values(), strict=False), 1):
            by_rank = dict(zip(stepping, records_of_step, strict=True))
            training.steps.append(_join(len(training.steps) + 1, job_number, by_rank, shards, reports[index]))
    for step in (step for records in ranks for step in records.all(StepRecord)):
        training.buffer_shapes |= {name: buffer.shape for name, buffer in step.buffers.items()}
    stepped = {parameter.name for records in ranks for parameter in records.parameters}
    others = {name for records in ranks for model in records.all(ModelRecord) for name in model.not_in_an_optimizer}
    training.never_stepped = sorted(others - stepped)
    return training


def _join(
    number: int,
    job: int,
    by_rank: Mapping[int, StepRecord],
    shards: Mapping[int, Sequence[ShardId]],
    reports: Sequence[tuple[int, MetricsRecord]],
) -> TrainedStep:
    def rows(
        table_of: Callable[[StepRecord], ParameterTable | None], dtype: str = "<f4"
    ) -> Iterator[tuple[int, ShardId, Floats]]:
        for rank, record in by_rank.items():
            if table := table_of(record):
                values = unpack(table.values, dtype).reshape(-1, table.width)
                for position, row in zip(table.parameters or range(len(values)), values, strict=True):
                    yield rank, shards[rank][position], row

    replicas = defaultdict(list)
    checksums = rows(lambda record: record.checksums, "<i4")
    for (rank, shard, row), (_, _, checksum) in zip(rows(lambda record: record.weights), checksums, strict=True):
        replicas[shard].append(Replica(rank, row, int(checksum[0])))
    gradients = _add_up(rows(lambda record: record.gradients))
    metrics = _mean_over_ranks(reports)
    seen_losses = [record.loss for record in by_rank.values() if record.loss is not None]
    reported_loss = metrics.pop("loss", None)
    state = defaultdict(list)
    for record in by_rank.values():
        for kind, value in (record.state or {}).items():
            state[kind].append(value)
    first_rank = by_rank[min(by_rank)]
    return TrainedStep(
        number=number,
        job=job,
        is_first_of_job=first_rank.step == 1,
        trainer_step=next((report.trainer_step for _, report in reports if report.trainer_step is not None), None),
        loss=reported_loss if reported_loss is not None else _mean(seen_losses) if seen_losses else None,
        loss_is_reported=reported_loss is not None,
        rates=list(dict.fromkeys(rate for record in by_rank.values() for rate in record.rates)),
        metrics=metrics,
        starting_weights=_add_up(rows(lambda record: record.starting_weights)),
        gradients=gradients,
        weights=_add_up((0, shard, copies[0].fingerprint) for shard, copies in replicas.items()),
        clipped_grad_norm=global_norm({**gradients, **_add_up(rows(lambda record: record.clipped_norms))}),
        replicas=dict(replicas),
        state=dict(state),
        buffers={name: unpack(buffer.fingerprint) for name, buffer in first_rank.buffers.items()},
    )


def _add_up(rows: Iterable[tuple[int, ShardId, Floats]]) -> Fingerprints:
    """Each parameter's fingerprint from its shards, taking the first replica of each."""
    shards: dict[str, dict[str, Floats]] = defaultdict(dict)
    for _, shard, row in rows:
        shards[shard.name].setdefault(shard.ranges, row)
    whole = {}
    with np.errstate(invalid="ignore"):
        for name, held in shards.items():
            whole[name] = total = sum(held.values(), np.zeros(1))
            total[0] = math.hypot(*(row[0] for row in held.values()))
    return whole


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if all(map(math.isfinite, values)) else math.nan


def _mean_over_ranks(reports: Iterable[tuple[int, MetricsRecord]]) -> dict[str, float]:
    by_name: dict[str, dict[int, float]] = defaultdict(dict)
    for rank, report in reports:
        for name, value in report.values.items():
            by_name[name][rank] = value
    return {name: _mean(list(values.values())) for name, values in by_name.items()}


def _precision(ranks: Sequence[RankRecords]) -> str:
    graphs = [graph for records in ranks for graph in records.all(GraphRecord)]
    seen = {dtype for graph in graphs for dtype in graph.dtypes}
    seen |= {parameter.dtype for records in ranks for parameter in records.parameters}
    classes = {name for records in ranks for model in records.all(ModelRecord) for name in model.modules}
    # Compiled code hides its operators, and a functional call has no module, so both sources are searched.
    names = classes | {node for graph in graphs for node in graph.nodes}
    if any(_USES_OF_TF32[kind].search(name) for graph in graphs for kind in graph.tf32 for name in names):
        seen.add("tf32")
    if any(name.endswith(".Float8Linear") for name in classes):
        return "float8"
    return next((precision for precision in ("bfloat16", "float16", "tf32") if precision in seen), "float32")
