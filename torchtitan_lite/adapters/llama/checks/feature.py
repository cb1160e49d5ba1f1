"""Turns a function that looks at one job into a `feature:*` check of a whole test."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torchtitan_lite.adapters.llama.jobs import LlamaJob
from torchtitan_lite.adapters.llama.output_files import OutputFiles
from torchtitan_lite.checks.base import CheckFunction, CheckResult, check, failed, not_checked, passed
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import (
    CollectivesRecord,
    EffectsRecord,
    GraphRecord,
    ModelRecord,
    ParameterShard,
    ParametersRecord,
)
from torchtitan_lite.evidence.load import Evidence, JobEvidence
from torchtitan_lite.results.model import RankCompile
from torchtitan_lite.trainer.config import JobConfig
from torchtitan_lite.trainer.validate import Degrees


class NoEffect(Exception):
    """The feature is switched on, and the job did not do what it should."""


@dataclass(frozen=True)
class ObservedJob:
    """One job's evidence beside its plan. A member that needs a record raises `MissingEvidence` without it."""

    plan: LlamaJob
    evidence: JobEvidence
    test: Evidence

    @property
    def config(self) -> JobConfig:
        return self.plan.config

    @property
    def degrees(self) -> Degrees:
        return self.plan.degrees

    @property
    def files(self) -> OutputFiles:
        if len(self.test.files.jobs) < self.evidence.number:
            raise MissingEvidence("the job's output files were not read")
        return OutputFiles.model_validate(self.test.files.jobs[self.evidence.number - 1])

    @property
    def compiles(self) -> list[RankCompile]:
        ranks = self.test.compile.ranks if self.test.compile else []
        return [rank for rank in ranks if rank.run == self.evidence.number]

    @property
    def graphs(self) -> dict[int, GraphRecord]:
        """By rank, the autograd graphs of the first step."""
        return {rank: graphs[0] for rank, graphs in self.evidence.records(GraphRecord).items()}

    @property
    def parameters(self) -> list[tuple[int, ParameterShard]]:
        by_rank = self.evidence.records(ParametersRecord).items()
        return [(rank, shard) for rank, records in by_rank for record in records for shard in record.parameters]

    @property
    def expected_passes(self) -> int:
        """How often a step runs each layer forward."""
        return self.degrees.microbatches * self.degrees.accumulation_steps

    def modules(self, rank: int) -> set[str]:
        """The qualified names of the model's classes."""
        return {name for model in self.evidence.records(ModelRecord)[rank] for name in model.modules}

    def counts(self, rank: int, event: str) -> set[int]:
        """The different numbers of times that an event occurred in a step."""
        return {effects.counts.get(event, 0) for effects in self.evidence.records(EffectsRecord)[rank]}

    def traffic(self, rank: int) -> Mapping[str, int]:
        """The first step's collectives, sends and receives, by operation."""
        return Counter(self.evidence.records(CollectivesRecord)[rank][0].by_op)

    def layers(self, rank: int) -> set[int]:
        names = (shard.name.split(".") for owner, shard in self.parameters if owner == rank)
        return {int(name[1]) for name in names if name[0] == "layers"}


def is_built_in(evidence: Evidence) -> bool:
    return evidence.manifest.adapter == "llama"


def observed_jobs(evidence: Evidence) -> list[ObservedJob]:
    return [ObservedJob(LlamaJob.from_settings(job.manifest.settings), job, evidence) for job in evidence.jobs]


def feature(name: str, needs_steps: bool = True) -> Callable[[Callable[[ObservedJob], str | None]], CheckFunction]:
    """The decorated function returns what it saw, or None when the feature is off, or raises `NoEffect`.

    The check fails if one job shows no effect, and passes only if every job that has the feature on showed it.
    """
    name = f"feature:{name}"

    def decorate(observe: Callable[[ObservedJob], str | None]) -> CheckFunction:
        @check(name, applies=is_built_in)
        def check_jobs(evidence: Evidence) -> Iterator[CheckResult]:
            seen, missing = [], []
            for job in observed_jobs(evidence):
                where = f" in job {job.evidence.number}" if len(evidence.jobs) > 1 else ""
                try:
                    if (job.evidence.steps or not needs_steps) and (detail := observe(job)):
                        seen.append(detail)
                except MissingEvidence as error:
                    missing.append(f"{error}{where}")
                except NoEffect as error:
                    yield failed(name, f"{error}{where}")
                    return
            if missing:
                yield not_checked(
                    name, missing[0], evidence=[*missing[1:], *(f"another job: {one}" for one in dict.fromkeys(seen))]
                )
            elif seen:
                yield passed(name, "; then ".join(dict.fromkeys(seen)))

        return check_jobs

    return decorate
