"""Faults that leave a job's steps looking fine: nothing is learned, ranks train alone, or a buffer turns to NaN."""

from collections.abc import Iterator
from itertools import takewhile

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.core.records import CollectivesRecord, SkippedStepsRecord, StaleParametersRecord
from torchtitan_lite.core.text import name_list, plural, rank_list
from torchtitan_lite.evidence.load import Evidence, JobEvidence
from torchtitan_lite.evidence.step_tables import non_finite_buffers
from torchtitan_lite.evidence.training import AVERAGE_PREFIX, TrainedStep
from torchtitan_lite.results.model import Divergence

# A job may happen to end on one or two bad batches.
_STEPS_IN_A_ROW = 3
# With a finite loss, a scaler may be looking for a scale that fits. This many skips lower it 256 times.
_SCALER_SKIPS_IN_A_ROW = 8


@check()
def learning(evidence: Evidence) -> Iterator[CheckResult]:
    """The optimizers update the model's own tensors, from gradients that are not zero, until the loop ends."""
    steps = evidence.training.steps
    if problem := _stale_optimizer(evidence) or _skipped_steps(evidence):
        yield problem
    elif steps:
        yield _zero_gradients(steps)


def _stale_optimizer(evidence: Evidence) -> CheckResult | None:
    ranks = (records for job in evidence.jobs for records in job.ranks.values())
    names = list(
        {name: None for records in ranks for stale in records.all(StaleParametersRecord) for name in stale.names}
    )
    if not names:
        return None
    return failed(
        "learning",
        f"the optimizer holds stale tensors for {name_list(names)}",
        Divergence(step=1, quantity="parameters", parameter=names[0], pattern="stale"),
        site="optimizer",
        evidence=["the model replaced them after the optimizer was created, so they are never trained"],
        fix="create the optimizer after sharding, and before any forward pass",
    )


def _skipped_steps(evidence: Evidence) -> CheckResult | None:
    steps_before = 0
    for job in evidence.jobs:
        for skipped in (record for records in job.ranks.values() for record in records.all(SkippedStepsRecord)):
            limit = _SCALER_SKIPS_IN_A_ROW if skipped.last_loss_is_finite else _STEPS_IN_A_ROW
            if skipped.by_scaler >= limit:
                who, count = "the loss scaler", skipped.by_scaler
            elif skipped.by_script >= _STEPS_IN_A_ROW:
                who, count = "the script", skipped.by_script
            else:
                continue
            step = steps_before + skipped.steps_done + 1
            what = f"{who} skipped every update from step {step} on, {count} in a row"
            if skipped.error:
                seen, fix = (
                    f"the model raised {skipped.error}, and the loop caught it",
                    "let the error through, and fix it",
                )
            elif skipped.last_loss_is_finite:
                seen, fix = "the loss is finite", "look for gradients that are not finite"
            else:
                seen, fix = "the loss is not finite", "look for a log of 0, a division by 0 or an overflow"
            divergence = Divergence(step=step, quantity="steps", pattern="skipped")
            return failed("learning", what, divergence, site="backward", evidence=[seen], fix=fix)
        steps_before += len(job.steps)
    return None


def _zero_gradients(steps: list[TrainedStep]) -> CheckResult:
    if not any(step.gradients for step in steps):
        return not_checked("learning", "no parameter had a gradient when its optimizer stepped")
    last = list(takewhile(lambda step: step.grad_norm == 0, reversed(steps)))
    # A hinge loss that has reached 0 rightly has no gradient.
    if len(last) == len(steps) or (len(last) >= _STEPS_IN_A_ROW and any(step.loss != 0 for step in last)):
        return failed(
            "learning",
            f"every gradient is zero from step {last[-1].number} on",
            Divergence(step=last[-1].number, quantity="gradient", pattern="zero"),
            site="backward",
            evidence=["only weight decay or momentum moves the weights"],
            fix="look for a loss that is masked out, or gradients that are cleared before the step",
        )
    nonzero = sum(step.grad_norm != 0 for step in steps)
    return passed("learning", f"{nonzero} of {plural(len(steps), 'step')} had gradients that were not zero")


@check()
def exchange(evidence: Evidence) -> Iterator[CheckResult]:
    """Every rank communicates while it trains."""
    ranks = len(evidence.jobs[0].ranks)
    if ranks == 1 or evidence.manifest.replicas is False or not evidence.training.steps:
        return
    for job in (job for job in evidence.jobs if job.steps):
        alone = [rank for rank, steps in job.records(CollectivesRecord).items() if not any(s.count for s in steps)]
        if alone and _agree_on_other_data(job):
            yield not_checked("exchange", "the ranks agree, but they do not communicate through torch.distributed")
            return
        if alone:
            yield failed(
                "exchange",
                f"{rank_list(alone)} exchanged nothing in {plural(len(job.steps), 'step')}, and so trained alone",
                ranks=alone,
                fix="start a process group and wrap the model, or set replicas = false if the ranks are independent",
            )
            return
    yield passed("exchange", f"all {ranks} ranks communicated while they trained")


def _agree_on_other_data(job: JobEvidence) -> bool:
    """Equal weights from different losses show an exchange by another library, such as MPI."""
    losses_differ = any(len({record.loss for record in step.tables.records.values()}) > 1 for step in job.steps)
    shards = job.steps[-1].replicas.values()
    return (
        losses_differ
        and bool(shards)
        and all(copies[1:] and len({c.checksum for c in copies}) == 1 for copies in shards)
    )


@check()
def buffers(evidence: Evidence) -> Iterator[CheckResult]:
    """No buffer or moving average stops being finite. A mask or a placeholder may hold such values from the start."""
    finite_before: set[tuple[str, str]] = set()
    names: set[str] = set()
    for step in evidence.training.steps:
        not_finite = non_finite_buffers(step.tables)
        for name, kind in not_finite:
            is_statistic = name.rpartition(".")[2] in ("running_mean", "running_var") or AVERAGE_PREFIX.match(name)
            if (name, kind) in finite_before or (is_statistic and kind == "NaN"):
                divergence = Divergence(step=step.number, quantity="buffers", parameter=name, pattern="not finite")
                what = f"{name} is not finite at step {step.number}: it holds {kind}"
                fix = "check what updates or loads it"
                yield failed("buffers", what, divergence, module=name.rpartition(".")[0] or None, fix=fix)
                return
        names.update(step.buffers)
        finite_before |= {(name, kind) for name in step.buffers for kind in ("NaN", "infinity")}.difference(not_finite)
    averaged = sum(bool(AVERAGE_PREFIX.match(name)) for name in names)
    other = evidence.references.get("matches")
    if (
        not averaged
        and other
        and other.evidence
        and any(map(AVERAGE_PREFIX.match, other.evidence.training.buffer_shapes))
    ):
        yield not_checked("buffers", f"{other.link.label} has a moving average, and this test has none that moves")
    elif names:
        counts = [(len(names) - averaged, "buffer"), (averaged, "moving-average tensor")]
        yield passed("buffers", " and ".join(plural(*count) for count in counts if count[0]) + " stayed finite")
