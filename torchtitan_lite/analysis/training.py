"""Puts the ranks' step records together into what the job as a whole trained."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from torchtitan_lite.analysis.records import JobRecords, RankRecords, Record
from torchtitan_lite.probe.projection import Floats, unpack
from torchtitan_lite.results.numerics import Step

Fingerprints = dict[str, Floats]
"""By parameter: the norm of the whole tensor, then its projections."""

_USES_OF_TF32 = {"matmul": re.compile(""), "conv": re.compile(r"\.conv\.|^Conv"), "rnn": re.compile(r"\.rnn\.|Rnn")}


@dataclass(frozen=True)
class Piece:
    """One shard of one parameter. Ranks that hold an equal piece are replicas."""

    name: str
    ranges: str


@dataclass(frozen=True)
class Copy:
    rank: int
    fingerprint: Floats
    checksum: int


@dataclass
class TrainedStep:
    number: int
    run: int
    starts_run: bool
    trainer_step: int | None
    loss: float | None
    loss_is_reported: bool
    rates: list[float]
    metrics: dict[str, float]
    starting_weights: Fingerprints
    gradients: Fingerprints
    weights: Fingerprints
    clipped_grad_norm: float
    """The global norm that the optimizer was given."""
    copies: dict[Piece, list[Copy]]
    state: dict[str, list[int]]
    """Checksums of the optimizer and random state by rank, where they were recorded."""
    buffers: Fingerprints
    """The first rank's, where they were recorded."""

    @property
    def grad_norm(self) -> float:
        return global_norm(self.gradients)

    def as_result(self) -> Step:
        lr = self.rates[0] if self.rates else None
        return Step(step=self.number, loss=self.loss, grad_norm=self.grad_norm, lr=lr, metrics={**self.metrics})


@dataclass
class Training:
    """A test's runs, joined end to end."""

    steps: list[TrainedStep] = field(default_factory=list)
    steps_by_rank: list[dict[int, int]] = field(default_factory=list)
    """For each run, how many steps each rank finished."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    buffer_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    never_stepped: list[str] = field(default_factory=list)
    """Parameters that ask for a gradient, and that no optimizer stepped."""
    precision: str = "float32"
    """The coarsest that was seen."""

    def steps_of_run(self, run: int) -> list[TrainedStep]:
        return [step for step in self.steps if step.run == run]


def global_norm(fingerprints: Fingerprints) -> float:
    return math.hypot(*(row[0] for row in fingerprints.values()))


def parameter_records(records: RankRecords) -> list[Record]:
    return [parameter for record in records["parameters"] for parameter in record["parameters"]]


def read_training(jobs: Sequence[JobRecords], replicas: bool = True) -> Training:
    """With `replicas` off, parameters of one name on different ranks are different parameters."""
    ranks = [records for job in jobs for records in job.values()]
    training = Training(precision=_precision(ranks))
    for run, job in enumerate(jobs, 1):
        training.steps_by_rank.append({rank: len(records["step"]) for rank, records in job.items()})
        pieces: dict[int, list[Piece]] = defaultdict(list)
        reports: dict[int, list[tuple[int, Record]]] = defaultdict(list)
        for rank, records in job.items():
            for parameter in parameter_records(records):
                name = parameter["name"] if replicas else f"rank{rank}.{parameter['name']}"
                pieces[rank].append(Piece(name, str(parameter["ranges"])))
                training.shapes[name] = tuple(parameter["shape"])
            for report in records["metrics"]:
                reports[report["step"]].append((rank, report))
        # A step counts once every rank that trains has finished it.
        stepping = {rank: records["step"] for rank, records in job.items() if records["step"]}
        for index, records_of_step in enumerate(zip(*stepping.values(), strict=False), 1):
            by_rank = dict(zip(stepping, records_of_step, strict=True))
            training.steps.append(_join(len(training.steps) + 1, run, by_rank, pieces, reports[index]))
    for step in (step for records in ranks for step in records["step"]):
        training.buffer_shapes |= {name: tuple(buffer["shape"]) for name, buffer in step["buffers"].items()}
    stepped = {parameter["name"] for records in ranks for parameter in parameter_records(records)}
    others = {name for records in ranks for model in records["model"] for name in model["not_in_an_optimizer"]}
    training.never_stepped = sorted(others - stepped)
    return training


def _join(
    number: int, run: int, by_rank: dict[int, Record], pieces: dict[int, list[Piece]], reports: list[tuple[int, Record]]
) -> TrainedStep:
    def rows(table: str, dtype: str = "<f4") -> Iterator[tuple[int, Piece, Floats]]:
        for rank, record in by_rank.items():
            if stored := record[table]:
                values = unpack(stored["values"], dtype).reshape(-1, stored["width"])
                for position, row in zip(stored["parameters"] or range(len(values)), values, strict=True):
                    yield rank, pieces[rank][position], row

    copies = defaultdict(list)
    for (rank, piece, row), (_, _, checksum) in zip(rows("weights"), rows("checksums", "<i4"), strict=True):
        copies[piece].append(Copy(rank, row, int(checksum[0])))
    gradients = _add_up(rows("gradients"))
    metrics = _mean_over_ranks(reports)
    seen_losses = [record["loss"] for record in by_rank.values() if record["loss"] is not None]
    reported_loss = metrics.pop("loss", None)
    state = defaultdict(list)
    for record in by_rank.values():
        for kind, value in (record["state"] or {}).items():
            state[kind].append(value)
    return TrainedStep(
        number=number,
        run=run,
        starts_run=next(iter(by_rank.values()))["step"] == 1,
        trainer_step=next((r["trainer_step"] for _, r in reports if r["trainer_step"] is not None), None),
        loss=reported_loss if reported_loss is not None else _mean(seen_losses) if seen_losses else None,
        loss_is_reported=reported_loss is not None,
        rates=list(dict.fromkeys(rate for record in by_rank.values() for rate in record["rates"])),
        metrics=metrics,
        starting_weights=_add_up(rows("starting_weights")),
        gradients=gradients,
        weights=_add_up((0, piece, held[0].fingerprint) for piece, held in copies.items()),
        clipped_grad_norm=global_norm({**gradients, **_add_up(rows("clipped_norms"))}),
        copies=dict(copies),
        state=dict(state),
        buffers={name: unpack(buffer["fingerprint"]) for name, buffer in by_rank[min(by_rank)]["buffers"].items()},
    )


def _add_up(rows: Iterable[tuple[int, Piece, Floats]]) -> Fingerprints:
    """Each parameter's fingerprint from its shards, taking the first replica of each."""
    shards: dict[str, dict[str, Floats]] = defaultdict(dict)
    for _, piece, row in rows:
        shards[piece.name].setdefault(piece.ranges, row)
    whole = {}
    with np.errstate(invalid="ignore"):
        for name, held in shards.items():
            whole[name] = total = sum(held.values(), np.zeros(1))
            total[0] = math.hypot(*(row[0] for row in held.values()))
    return whole


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if all(map(math.isfinite, values)) else math.nan


def _mean_over_ranks(reports: Iterable[tuple[int, Record]]) -> dict[str, float]:
    by_name: dict[str, dict[int, float]] = defaultdict(dict)
    for rank, report in reports:
        for name, value in report["values"].items():
            by_name[name][rank] = value
    return {name: _mean(list(values.values())) for name, values in by_name.items()}


def _precision(ranks: Sequence[RankRecords]) -> str:
    graphs = [graph for records in ranks for graph in records["graph"]]
    seen = {dtype for graph in graphs for dtype in graph["dtypes"]}
    seen |= {parameter["dtype"] for records in ranks for parameter in parameter_records(records)}
    classes = {name for records in ranks for model in records["model"] for name in model["modules"]}
    # Compiled code hides its operators, and a functional call has no module, so both are asked.
    names = classes | {node for graph in graphs for node in graph["nodes"]}
    if any(_USES_OF_TF32[kind].search(name) for graph in graphs for kind in graph["tf32"] for name in names):
        seen.add("tf32")
    if any(name.endswith(".Float8Linear") for name in classes):
        return "float8"
    return next((precision for precision in ("bfloat16", "float16", "tf32") if precision in seen), "float32")
