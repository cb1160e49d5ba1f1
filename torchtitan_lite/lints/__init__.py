"""Lints: known slips that one test shows, and that its reference may share. docs/lints.md has a section for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from torchtitan_lite.analysis.evidence import Evidence, MissingEvidence
from torchtitan_lite.core.records import NotRecordedRecord
from torchtitan_lite.lints import data, training, weights
from torchtitan_lite.lints.base import LintFunction
from torchtitan_lite.results.model import Lint

LINTS: list[LintFunction] = [
    data.same_data,
    data.repeated_data,
    data.same_seed,
    training.not_learning,
    training.eval_mode,
    training.memory_growth,
    weights.tie_lost,
    weights.saved_weights,
    training.scaled_clipping,
    training.metric_differs,
]
# The others would say the same again for each rank, step and job.
_REPORTS_ALL = (training.not_learning, training.metric_differs)


@dataclass(frozen=True)
class LintOutcome:
    id: str
    is_required: bool
    """Whether `fail_on` names it."""
    found: list[Lint]
    missing: str | None
    """Why finding nothing proves nothing."""


def run_lints(evidence: Evidence) -> Iterator[LintOutcome]:
    """Each lint that the test does not ignore."""
    fail_on, ignore = evidence.manifest.fail_on, evidence.manifest.ignore
    gap = _gap_in_records(evidence)
    for lint in LINTS:
        name = lint.__name__
        if name in ignore or ("all" in ignore and name not in fail_on):
            continue
        try:
            found, missing = list(islice(lint(evidence), None if lint in _REPORTS_ALL else 1)), gap
        except MissingEvidence as error:
            found, missing = [], str(error)
        yield LintOutcome(name, name in fail_on or "all" in fail_on, found, missing)


def _gap_in_records(evidence: Evidence) -> str | None:
    if not evidence.training.steps:
        return "the test took no step"
    gaps = (gap for job in evidence.jobs for records in job.ranks.values() for gap in records.all(NotRecordedRecord))
    return next((f"the probe failed in step {gap.step}: {gap.reason}" for gap in gaps if gap.subject == "lints"), None)
