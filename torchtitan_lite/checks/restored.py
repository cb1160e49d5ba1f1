"""`restored`: each later job of a script begins with the state that the job before it had."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile, pairwise

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.compare.differences import weight_errors, worst
from torchtitan_lite.compare.restarts import FINGERPRINT_ROUNDING, Restart, RestoredState, restarts
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import ResumeRecord, StateRecord, StopRecord
from torchtitan_lite.core.text import name_list, plural, sentences, share
from torchtitan_lite.evidence.load import Evidence, JobEvidence, NotRepeated
from torchtitan_lite.evidence.resumes import (
    changes_weights_between_steps,
    lost_optimizer_state,
    lost_weights,
    restored_step,
)
from torchtitan_lite.results.model import Divergence

NAME = "restored"
_QUANTITIES = {"optimizer state": "optimizer_state", "learning rate schedule": "lr", "loss scale": "loss_scale"}
_QUANTITIES |= {"moving average": "buffers", "buffers": "buffers", "data position": "samples"}


@check(applies=lambda test: test.manifest.is_script_resume, required=True)
def restored(evidence: Evidence) -> Iterator[CheckResult]:
    # A first job that only prepares data is not resumed from.
    jobs = evidence.jobs if evidence.manifest.resume_at else list(dropwhile(lambda job: not job.steps, evidence.jobs))
    states, waits_for = _states_by_job(evidence)
    results = [_check_job(evidence, *pair, states.get(pair[1].number, [])) for pair in pairwise(jobs)]
    if not results:
        return
    unproved = [result for value in (False, None) for result in results if result.passed is value]
    result = unproved[0] if unproved else passed(NAME, sentences(*(result.detail for result in results)))
    only_schedule = result.divergence is not None and result.divergence.quantity == "lr"
    yield replace(result, waits_for=waits_for if result.passed or only_schedule else ())


def restarts_of(evidence: Evidence) -> dict[int, Restart]:
    """By job. Empty unless the test is a script's resume whose jobs all went on from a step of the job before."""
    unbroken = _unbroken(evidence)
    if unbroken is None or not evidence.manifest.is_script_resume:
        return {}
    if evidence.manifest.resume_at and not all(restored_step(job.ranks) for job in evidence.jobs[1:]):
        return {}
    return restarts(evidence, unbroken)


def carried_repeat(evidence: Evidence) -> Evidence:
    """The test's jobs again, with the random state carried over each restart."""
    if any(restart.has_random_workers for restart in restarts_of(evidence).values()):
        raise MissingEvidence("the random state of a data loader's workers cannot be carried over")
    return evidence.repeated("random_state")


def _unbroken(evidence: Evidence) -> Evidence | None:
    reference = evidence.references.get("resume") or evidence.references.get("matches")
    return reference.evidence if reference and reference.evidence and not reference.evidence.why_unknown else None


def _states_by_job(evidence: Evidence) -> tuple[dict[int, list[RestoredState]], tuple[str, ...]]:
    """By job, the kinds of state that show only beside the unbroken run; and the repeats that would show more."""
    own, unbroken = restarts_of(evidence), _unbroken(evidence)
    states = {
        job: restart.states() + [RestoredState("random state")] * restart.has_same_random_state
        for job, restart in own.items()
    }
    # Other draws hide a wrong position behind noise, and may move a schedule that follows the loss.
    lost = {state.kind for of_job in states.values() for state in of_job if state.lost}
    if not unbroken or lost - {"learning rate schedule"} or not any(one.lost_random_state for one in own.values()):
        return states, ()
    try:
        repeated = restarts(carried_repeat(evidence), unbroken)
    except MissingEvidence as missing:
        return states, missing.folders if isinstance(missing, NotRepeated) else ()
    for job in states.keys() & repeated.keys():
        states[job] = list({one.kind: one for one in (*states[job], *repeated[job].states())}.values())
    return states, ()


def _check_job(evidence: Evidence, previous: JobEvidence, job: JobEvidence, states: list[RestoredState]) -> CheckResult:
    last = previous.steps[-1].number if previous.steps else 0
    if evidence.manifest.resume_at and not any(rank.all(StopRecord) for rank in previous.ranks.values()):
        problem = f"job {previous.number} ended by itself after step {last}, so nothing was left to resume"
        return _untested(problem, "lower resume_at, or let the script take more steps", last + 1)
    if not job.steps or not previous.steps:
        idle = previous if job.steps else job
        return _untested(
            f"job {idle.number} took no optimizer step, so no resume was tested",
            "leave steps for each job to take",
            last + 1,
        )
    if not all(
        any(rank.all(kind) for rank in one.ranks.values())
        for one, kind in [(previous, StateRecord), (job, ResumeRecord)]
    ):
        return not_checked(NAME, f"the state with which job {job.number} began was not recorded")
    step = restored_step(job.ranks)
    if step == 0 or (step is not None and step != last and not evidence.manifest.resume_at):
        return _went_back(evidence, job, step, last)
    if evidence.manifest.tolerance.model_dump(include={"weights", "update", "gradient"}, exclude_none=True):
        why = "the test sets a tolerance for weights, update or gradient, so what it restores need not be exact"
        return replace(not_checked(NAME, why), is_allowed=True)
    if step is None:
        result = _check_by_fingerprints(evidence, previous, job)
        return _not_restored(job, last, states) or result if result.passed else result
    if (lost := lost_weights(previous.ranks, job.ranks, step)) and not changes_weights_between_steps(previous.ranks):
        what = f"the weights of the optimizer of {lost[0]} were not restored"
        seen = f"the other optimizers' weights of step {step} were restored in job {job.number}"
        return _failed(what, [seen], "save and load every model in full precision", step + 1, "weights")
    keys = lost_optimizer_state(previous.ranks, job.ranks, step)
    how = f"the optimizer's {name_list(keys)} did not get back the values of step {step}"
    fix = "save and load every optimizer's state_dict in full precision"
    optimizer = RestoredState("optimizer state", how if keys else None, fix)
    kinds = ["weights", optimizer.kind, *(state.kind for state in states)]
    again = f", and took {plural(last - step, 'step')} again" if step < last else ""
    detail = f"job {job.number} began with the {name_list(kinds, len(kinds))} of step {step}{again}"
    return _not_restored(job, step, [optimizer, *states]) or passed(NAME, detail)


def _not_restored(job: JobEvidence, step: int, states: list[RestoredState]) -> CheckResult | None:
    if not (lost := [state for state in states if state.lost]):
        return None
    verb = "were" if lost[1:] or lost[0].kind == "buffers" else "was"
    what = f"the {name_list([state.kind for state in lost], len(lost))} {verb} not restored"
    seen = [f"the script was stopped and resumed as job {job.number}, which did restore the weights of step {step}"]
    seen += [str(state.lost) for state in lost]
    return _failed(what, seen, sentences(*(state.fix for state in lost)), step + 1, _QUANTITIES[lost[0].kind])


def _went_back(evidence: Evidence, job: JobEvidence, step: int, last: int) -> CheckResult:
    if step:
        what = f"job {job.number} began with the weights of step {step}, not {last}"
        fix = "save at the last step, or use resume_at, which follows a job that goes back"
        return _failed(what, [], fix, last + 1, "weights")
    where = (
        "resume_args, and that the script saves before resume_at" if evidence.manifest.resume_at else "its arguments"
    )
    seen = f"the script was started again (job {job.number}), and began with the initial weights"
    return _failed("the weights were not restored", [seen], f"check {where}", job.steps[0].number, "weights")


def _check_by_fingerprints(evidence: Evidence, previous: JobEvidence, job: JobEvidence) -> CheckResult:
    """No step's checksums match: the weights were not restored, or checksums cannot show it."""
    last, first = previous.steps[-1], job.steps[0]
    layouts = [
        {rank: {(p.name, str(p.ranges)) for p in one.parameters} for rank, one in side.ranks.items()}
        for side in (previous, job)
    ]
    if not evidence.manifest.resume_at and changes_weights_between_steps(previous.ranks):
        return not_checked(NAME, "the script changes its weights between optimizer steps")
    furthest = worst("weights", weight_errors(first.starting_weights, last.weights, evidence.training.shapes))
    if layouts[0] != layouts[1] and furthest.error <= FINGERPRINT_ROUNDING:
        return passed(NAME, f"job {job.number} began with the weights of step {last.number}, under another layout")
    how = f"{furthest.parameter} is about {share(furthest.error)} from its value after step {last.number}"
    if not furthest.error:
        how = "some bits, or some ranks' copies, differ"
    elif furthest.error < 1e-2:
        how += ", as when a checkpoint is rounded to a lower precision"
    seen = [f"the script was started again (job {job.number}), and began with weights that it never had", how]
    fix = "save and load every weight in full precision"
    divergence = Divergence(step=first.number, quantity="weights", parameter=furthest.parameter, error=furthest.error)
    return failed(NAME, "the weights were not restored", divergence, site="load", evidence=seen, fix=fix)


def _failed(what: str, seen: list[str], fix: str, step: int, quantity: str) -> CheckResult:
    return failed(NAME, what, Divergence(step=step, quantity=quantity), site="load", evidence=seen, fix=fix)


def _untested(what: str, fix: str, step: int) -> CheckResult:
    return failed(NAME, what, Divergence(step=step, quantity="steps"), step=None, fix=fix)
