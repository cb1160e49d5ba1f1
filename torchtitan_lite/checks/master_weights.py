"""`master_weights`: the model computes with the weights that its optimizers made."""

from collections.abc import Iterator
from dataclasses import replace

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.compare.steps import which_parameters
from torchtitan_lite.evidence.layout import training_as_split
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.step_tables import model_weights
from torchtitan_lite.evidence.training import TrainedStep
from torchtitan_lite.results.model import Divergence

NAME = "master_weights"


def _has_masters(evidence: Evidence) -> bool:
    ranks = (shards for by_rank in evidence.training.parameters for shards in by_rank.values())
    return any(shard.source == "master" for shards in ranks for shard in shards)


@check(applies=_has_masters)
def master_weights(evidence: Evidence) -> Iterator[CheckResult]:
    """An update is checked at the next one, since a script may gather its result as late as the forward pass."""
    training = training_as_split(evidence)
    steps = [step for step in training.steps if not step.is_first_of_job and model_weights(step.tables)]
    for step in steps:
        if problem := _stale(step, list(training.shapes)) or _unequal(step, list(training.shapes)):
            name, detail, pattern = problem
            divergence = Divergence(step=step.number - 1, quantity="weights", parameter=name, pattern=pattern)
            yield failed(NAME, f"after step {step.number - 1}, {detail}; {pattern}", divergence)
            return
    if steps:
        detail = f"the model's {len(training.shapes)} parameters followed the optimizer's copies"
        yield replace(passed(NAME, detail), steps=tuple(step.number - 1 for step in steps))
    else:
        yield not_checked(NAME, "the model's own weights were not read at a second step")


def _stale(step: TrainedStep, names: list[str]) -> tuple[str, str, str] | None:
    stale = [(shard.name, one) for shard, copies in model_weights(step.tables).items() for one in copies if one.stale]
    if not stale:
        return None
    name, worst = max(stale, key=lambda found: found[1].stale)
    detail = (
        f"the model's {name} on rank {worst.rank} differs from the optimizer's copy in {worst.stale:.0%} of its "
        "values, so the model did not get the update; copy the master weights back after each step"
    )
    return name, detail, which_parameters(list(dict(stale)), names)


def _unequal(step: TrainedStep, names: list[str]) -> tuple[str, str, str] | None:
    differing = {
        shard.name: (first.rank, other.rank)
        for shard, (first, *others) in model_weights(step.tables).items()
        for other in reversed(others)
        if other.checksum != first.checksum and shard.name in names
    }
    for name, (first, other) in differing.items():
        slices = {shard.ranges for shard in step.replicas if shard.name == name}
        fix = ", each of which updates a slice of it; gather the slices after each step" if len(slices) > 1 else ""
        detail = f"the model's {name} differs between ranks {first} and {other}{fix}"
        return name, detail, which_parameters(list(differing), names)
    return None
