"""The held-out loss was computed at the right steps, and equals the reference's."""

import math
from collections.abc import Iterator

from torchtitan_lite.adapters.llama.checks.feature import NoEffect, ObservedJob, feature, is_built_in, observed_jobs
from torchtitan_lite.checks.base import CheckResult, check, failed, passed
from torchtitan_lite.compare.differences import relative
from torchtitan_lite.compare.tolerances import tolerances_for
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.text import share
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.results.model import Divergence
from torchtitan_lite.trainer.options import Validation

METRIC = "validation_loss"


@feature("validation")
def validated(job: ObservedJob) -> str | None:
    settings = job.config.validation
    if not settings.enable:
        return None
    expected = [step for step in job.plan.steps if step % settings.freq == 0]
    numbered = zip(job.plan.steps, job.evidence.steps, strict=False)
    reported = [number for number, step in numbered if math.isfinite(step.metrics.get(METRIC, math.nan))]
    if reported != expected:
        raise NoEffect(f"a finite validation loss was reported after steps {reported}, not after {expected}")
    if not expected:
        raise MissingEvidence("no step is a multiple of validation.freq")
    return f"validated after step {', '.join(map(str, expected))}"


@check(applies=is_built_in)
def validation_loss(evidence: Evidence) -> Iterator[CheckResult]:
    if not (ours := _losses(evidence)):
        return
    reference = evidence.references.get("matches")
    if reference is None or reference.evidence is None:
        raise MissingEvidence("there is no reference to compare it with")
    theirs, label = _losses(reference.evidence), reference.link.label
    if any(step not in theirs or theirs[step][0] != settings for step, (settings, _) in ours.items()):
        raise MissingEvidence(f"{label} does not validate with the same settings")
    errors = {step: relative(loss, theirs[step][1]) for step, (_, loss) in ours.items()}
    tolerance = tolerances_for(evidence, reference.evidence).of("loss")
    for step, error in errors.items():
        if error > tolerance:
            finite = error if math.isfinite(error) else None
            detail = f"at step {step} the validation loss differs from {label} by {share(error, tolerance)}"
            detail += f" (tolerance {share(tolerance, error)})"
            yield failed(METRIC, detail, Divergence(step=step, quantity=METRIC, error=finite, tolerance=tolerance))
            return
    yield passed(METRIC, f"within {share(max(errors.values()))} of {label} (tolerance {share(tolerance)})")


def _losses(evidence: Evidence) -> dict[int, tuple[Validation, float]]:
    """By step, counted over all jobs."""
    jobs = observed_jobs(evidence) if is_built_in(evidence) else []
    steps = ((job.config.validation, step) for job in jobs for step in job.evidence.steps)
    return {step.number: (settings, step.metrics[METRIC]) for settings, step in steps if METRIC in step.metrics}
