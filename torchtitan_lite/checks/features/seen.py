"""What was seen of one run of the built-in trainer."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchtitan_lite.analysis.records import JobRecords
from torchtitan_lite.analysis.training import TrainedStep
from torchtitan_lite.core.records import CollectivesRecord, EffectsRecord, GraphRecord, ModelRecord, ParameterShard
from torchtitan_lite.results.model import RankCompile
from torchtitan_lite.suite.trainer_runs import TrainerRun
from torchtitan_lite.trainer.config import JobConfig
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.validate import Degrees


@dataclass(frozen=True)
class Judgement:
    passed: bool | None
    detail: str


def holds(detail: str) -> Judgement:
    return Judgement(True, detail)


def lacks(detail: str) -> Judgement:
    return Judgement(False, detail)


def unseen(why: str) -> Judgement:
    return Judgement(None, f"not checked: {why}")


@dataclass(frozen=True)
class SeenRun:
    run: TrainerRun
    ranks: JobRecords
    steps: Sequence[TrainedStep]
    compiles: Sequence[RankCompile]
    device: str

    @property
    def config(self) -> JobConfig:
        return self.run.config

    @property
    def degrees(self) -> Degrees:
        return self.run.degrees

    @property
    def graphs(self) -> dict[int, GraphRecord]:
        """By rank, the autograd graphs of the first step."""
        return {rank: kinds.all(GraphRecord)[0] for rank, kinds in self.ranks.items() if kinds.all(GraphRecord)}

    @property
    def parameters(self) -> list[tuple[int, ParameterShard]]:
        return [(rank, parameter) for rank, kinds in self.ranks.items() for parameter in kinds.parameters]

    @property
    def passes_due(self) -> int:
        """How often a step runs each layer forward."""
        return self.degrees.microbatches * self.degrees.accumulation_steps

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, model_shape(self.config.model).parameter_shapes().values()))

    def modules(self, rank: int) -> set[str]:
        """The model's classes, each with its module's name in front."""
        return {name for model in self.ranks[rank].all(ModelRecord) for name in model.modules}

    def counts(self, rank: int, event: str) -> set[int]:
        """The different numbers of times that an event came in a step."""
        return {effects.counts.get(event, 0) for effects in self.ranks[rank].all(EffectsRecord)}

    def traffic(self, rank: int) -> Mapping[str, int]:
        """The first step's collectives, sends and receives."""
        return Counter(next((record.by_op for record in self.ranks[rank].all(CollectivesRecord)), {}))

    def layers(self, rank: int) -> set[int]:
        names = (parameter.name.split(".") for parameter in self.ranks[rank].parameters)
        return {int(name[1]) for name in names if name[0] == "layers"}
