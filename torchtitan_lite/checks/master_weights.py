"""`master_weights`: the model computes with the weights that its optimizers made."""

from collections.abc import Iterator
from dataclasses import replace

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.compare.steps import which_parameters
from torchtitan_lite.core.text import share
from torchtitan_lite.evidence.layout import training_as_split
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.step_tables import model_weights
from torchtitan_lite.evidence.training import TrainedStep
from torchtitan_lite.results.model import Divergence, Finding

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
            name, finding = problem
            divergence = Divergence(step=step.number - 1, quantity="weights", parameter=name, pattern=finding.what)
            yield failed(NAME, finding, divergence, site="update")
            return
    if steps:
        detail = f"the model's {len(training.shapes)} parameters followed the optimizer's copies"
        yield replace(passed(NAME, detail), steps=tuple(step.number - 1 for step in steps))
    else:
        yield not_checked(NAME, "the model's own weights were not read at a second step")


def _stale(step: TrainedStep, names: list[str]) -> tuple[str, Finding] | None:
    stale = [(shard.name, one) for shard, copies in model_weights(step.tables).items() for one in copies if one.stale]
    if not stale:
        return None
    name, worst = max(stale, key=lambda found: found[1].stale)
    seen = f"the model's {name} on rank {worst.rank} differs from the optimizer's copy"
    seen += f" in {share(worst.stale)} of its values"
    return name, Finding(
        what="the model did not get the update that the optimizer made to its master weights",
        ranks=[worst.rank],
        evidence=[seen, which_parameters(list(dict(stale)), names)],
        fix="copy the master weights back after each step",
    )


def _unequal(step: TrainedStep, names: list[str]) -> tuple[str, Finding] | None:
    differing = {
        shard.name: (first.rank, other.rank)
        for shard, (first, *others) in model_weights(step.tables).items()
        for other in reversed(others)
        if other.checksum != first.checksum and shard.name in names
    }
    for name, (first, other) in differing.items():
        slices = list({shard.ranges for shard in step.replicas if shard.name == name})
        what = f"the model's {name} differs between ranks {first} and {other}"
        return name, Finding(
            what=f"each rank updates only its slice of {name}, so the ranks' copies differ" if slices[1:] else what,
            ranks=[first, other],
            evidence=[which_parameters(list(differing), names)],
            fix="all-gather the updated slices into the model after each step"
            if slices[1:]
            else "give every rank the same update",
        )
    return None
