"""`dry_run`: under `--fake-world`, a step ran on simulated ranks. It takes the place of every check of training."""

from collections.abc import Iterator

from torchtitan_lite.checks.base import CheckResult, failed, not_checked, passed
from torchtitan_lite.checks.trained import NO_STEP, REACH_A_STEP
from torchtitan_lite.evidence.load import Evidence


def dry_run(evidence: Evidence) -> Iterator[CheckResult]:
    manifest = evidence.manifest
    yield not_checked("trained", "a fake world trains nothing")
    # A trainer whose steps the adapter knows runs on fake tensors, which the probe does not record.
    expects_a_step = manifest.expect.steps != 0 and manifest.jobs[0].steps is None
    if expects_a_step and not evidence.training.steps:
        yield failed("dry_run", NO_STEP, fix=REACH_A_STEP)
    else:
        yield passed("dry_run", f"it ran without an error on {manifest.fake_world} simulated ranks")
