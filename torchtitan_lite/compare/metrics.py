"""Compares the values that a test and its reference gave to `log_metrics`."""

import math
from dataclasses import dataclass

from torchtitan_lite.compare.differences import relative
from torchtitan_lite.core.text import share
from torchtitan_lite.evidence.training import Training
from torchtitan_lite.results.model import Finding


@dataclass(frozen=True)
class MetricPair:
    name: str
    step: int
    ours: float
    theirs: float

    @property
    def error(self) -> float:
        return 0.0 if math.isnan(self.ours) and math.isnan(self.theirs) else relative(self.ours, self.theirs)

    def finding(self, reference: str, tolerance: float) -> Finding:
        return Finding(
            what=f"{self.name} is {self.ours:.8g} at step {self.step}, and {self.theirs:.8g} in {reference}",
            step=self.step,
            evidence=[f"the tolerance is {share(tolerance)}"],
            fix="check that the metric covers all the data once, on any number of ranks",
        )


def metric_pairs(training: Training, reference: Training) -> dict[str, list[MetricPair]]:
    """By name, for the steps in which both reported the metric."""
    pairs: dict[str, list[MetricPair]] = {}
    for ours, theirs in zip(training.steps, reference.steps, strict=False):
        for name, value in ours.metrics.items():
            if name in theirs.metrics:
                pairs.setdefault(name, []).append(MetricPair(name, ours.number, value, theirs.metrics[name]))
    return pairs
