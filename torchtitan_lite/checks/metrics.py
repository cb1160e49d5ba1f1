"""`metric:NAME`: a `log_metrics` value that `tolerance` names equals the reference's."""

import math
from collections.abc import Iterator

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.checks.one_rank import compared_jobs
from torchtitan_lite.compare.metrics import metric_pairs
from torchtitan_lite.core.text import plural, share
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.results.model import Divergence


@check(applies=lambda test: bool(test.manifest.tolerance.metrics), required=True)
def metrics(evidence: Evidence) -> Iterator[CheckResult]:
    for name, tolerance in evidence.manifest.tolerance.metrics.items():
        if evidence.manifest.reference_args is not None:
            ranks, fed = compared_jobs(evidence)
            yield _compare(name, tolerance, ranks, fed, "one rank")
        elif not evidence.references:
            yield not_checked(f"metric:{name}", "the test has no reference")
        for reference in evidence.references.values():
            if reference.evidence is not None:
                yield _compare(name, tolerance, evidence, reference.evidence, reference.link.label)


def _compare(name: str, tolerance: float, evidence: Evidence, reference: Evidence, label: str) -> CheckResult:
    check_name, pairs = f"metric:{name}", metric_pairs(evidence.training, reference.training).get(name, [])
    for pair in pairs:
        if pair.error > tolerance:
            error = pair.error if math.isfinite(pair.error) else None
            divergence = Divergence(step=pair.step, quantity=name, error=error, tolerance=tolerance)
            return failed(check_name, pair.finding(label, tolerance), divergence)
    for ours, theirs in zip(evidence.training.steps, reference.training.steps, strict=False):
        if (name in ours.metrics) != (name in theirs.metrics):
            detail = f"at step {ours.number} only {'this test' if name in ours.metrics else label} reported {name}"
            return failed(check_name, detail, Divergence(step=ours.number, quantity=name))
    if not pairs:
        return failed(
            check_name,
            f"tolerance names {name!r}, but neither this test nor {label} gave it to log_metrics",
            fix="log it, or correct the name",
        )
    largest = max(pair.error for pair in pairs)
    return passed(
        check_name, f"within {share(largest)} of {label} in {plural(len(pairs), 'step')} (tolerance {share(tolerance)})"
    )
