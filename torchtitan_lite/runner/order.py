"""Which work starts first."""

import math
from collections.abc import Sequence
from statistics import median

from torchtitan_lite.runner.plan import Work
from torchtitan_lite.suite.shards import estimated_cost
from torchtitan_lite.trainer.flavors import model_shape

_FAKE_LAYER_COST = 0.25


def priorities(works: Sequence[Work]) -> dict[Work, float]:
    """Longest first, but one-rank references before that, so that verdicts come as the tests end.

    Tests that compile all wait for the compiler's warm-up, which keeps one core busy. So one of them starts it at
    once, and the others leave their places to the longer half of the rest.
    """
    costs = {work: _cost(work) for work in works}
    middle = median(costs.values())
    compiling = sorted((work for work in works if work.compiles), key=costs.__getitem__)
    first = [*compiling[-1:], *(work for work in works if work.is_derived and work.test.ngpu == 1)]
    return costs | {work: min(costs[work], middle) for work in compiling} | dict.fromkeys(first, math.inf)


def _cost(work: Work) -> float:
    estimates = [run.config.model for run in work.runs if run.config.memory_estimation.enabled]
    return estimated_cost(work.test) + _FAKE_LAYER_COST * sum(model_shape(model).n_layers for model in estimates)
