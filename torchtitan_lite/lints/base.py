"""What the lints share."""

from collections.abc import Callable, Iterator

from torchtitan_lite.analysis.evidence import Evidence, JobEvidence, MissingEvidence
from torchtitan_lite.results.model import Lint

LintFunction = Callable[[Evidence], Iterator[Lint]]
"""Its name is the lint's id. It raises `MissingEvidence` where it cannot tell."""

NO_CALLS = "no call of the model with tensor inputs was seen; calls inside a compiled function are hidden"


def trained_jobs(evidence: Evidence) -> list[JobEvidence]:
    return [job for job in evidence.jobs if job.steps]


def require_calls(job: JobEvidence) -> None:
    if not any(job.batches.forwards.values()):
        raise MissingEvidence(NO_CALLS)


def step_in_test(job: JobEvidence, step: int) -> int:
    """Records count steps in each job, and results over the whole test."""
    return job.steps[0].number + step - 1
