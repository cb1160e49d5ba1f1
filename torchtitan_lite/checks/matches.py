"""`matches` and `resume`: a test equals its reference, step by step, in every quantity that the probe recorded.

Where rounding could hide a fault or mimic one, both sides are repeated in float64, and that comparison decides.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.checks.recording import unread_values
from torchtitan_lite.compare.comparer import Compared, compare, follows_exact_resume, observed_losses
from torchtitan_lite.compare.tolerances import DEFAULTS, EXACT, extra_precision, tolerances_for
from torchtitan_lite.core.errors import DamagedEvidence, MissingEvidence
from torchtitan_lite.core.manifest import ReferenceLink
from torchtitan_lite.core.text import name_list, see, sentences, share, times
from torchtitan_lite.evidence.load import Evidence, NotRepeated, Reference, read_evidence

# In float64 a sound pair agrees to about 1e-14. Past this share of the tolerance, chaos is carrying the two apart.
_DRIFTING = 1e-3
# A fault that the repeat shows is in the test's own jobs too, at no less than this share of its size.
_SHOWN_IN_BOTH = 0.1
_NARROW = ("float32", "float16", "bfloat16", "complex64")
IN_FLOAT64 = "rounding is not the cause: these figures are from a repeat in float64"


class _LostInRepeat(MissingEvidence):
    """The repeats ran, and may differ. Their comparison stopped at a record that the probe lost."""


@check(applies=lambda test: "resume" in test.references and not test.manifest.is_script_resume, required=True)
def resume(evidence: Evidence) -> Iterator[CheckResult]:
    """On the CPU, the built-in trainer must equal its unbroken run bit for bit. `checks/resume.py` has a script's."""
    yield from against(evidence, evidence.references["resume"], exact=evidence.manifest.device != "cuda")


@check(applies=lambda test: "matches" in test.references, required=True)
def matches(evidence: Evidence) -> Iterator[CheckResult]:
    yield from against(evidence, evidence.references["matches"], exact=False)


@check("matches", applies=lambda test: bool(test.manifest.why_no_reference))
def no_reference(evidence: Evidence) -> Iterator[CheckResult]:
    yield not_checked("matches", str(evidence.manifest.why_no_reference))


def against(evidence: Evidence, reference: Reference, exact: bool) -> Iterator[CheckResult]:
    link, other = reference.link, reference.evidence
    if other is None:
        what = f"its reference, {link.label}, failed {see(link.folder)}: {reference.failure}"
        yield replace(failed(link.check, what, fix="make the reference pass first"), reference_failed=True)
        return
    if other.why_unknown:
        raise MissingEvidence(f"in the reference, {link.label}, {other.why_unknown}")
    own, decisive, result = decide(evidence, other, link, exact)
    if link.check == "matches" and evidence.manifest.if_comparable and decisive.why_incomparable:
        why = f"it cannot be compared with {link.label}: {decisive.why_incomparable}"
        yield replace(not_checked(link.check, why), is_allowed=True, waits_for=result.waits_for)
        return
    yield from with_comparison(result, own, decisive, link)


def decide(
    evidence: Evidence, other: Evidence, link: ReferenceLink, exact: bool = False
) -> tuple[Compared, Compared, CheckResult]:
    """The comparison in the jobs' own precision, the one that decides, and its result."""
    own = decisive = compare(evidence, other, EXACT if exact else tolerances_for(evidence, other), link.label)
    result = _result(own, link)
    if not _is_final(own):
        try:
            decisive = in_float64(own, evidence, other)
            result = _result_in_float64(own, decisive, link)
        except MissingEvidence as missing:
            result = _result_without_float64(own, link, missing)
        if result.passed is not False and own.wrong_step and own.tolerances.given:
            # A default tolerance was exceeded first, which must not hide a later step beyond the test's own.
            given = compare(evidence, other, own.tolerances, link.label, only_given=True)
            if given.wrong_step:
                decisive, result = given, _result(given, link)
    if result.passed and (gap := unread_values(evidence) or unread_values(other)):
        result = replace(
            not_checked(link.check, gap, evidence=[f"otherwise {result.detail}"]), waits_for=result.waits_for
        )
    return own, decisive, result


def with_comparison(
    result: CheckResult, own: Compared, decisive: Compared, link: ReferenceLink
) -> Iterator[CheckResult]:
    """The result with what reports draw, and the check of the loss."""
    comparison = decisive.for_report(link.check, link.folder, len(own.evidence.training.steps))
    comparison.steps = [step.as_result() for step in own.reference.training.steps]
    yield replace(result, comparison=comparison)
    if result.passed is not False or own.wrong_step:
        # Beside a failure, a loss that differs too says nothing new.
        yield from (loss for loss in _observed_loss(decisive) if loss.passed or result.passed is not False)


def _result(compared: Compared, link: ReferenceLink) -> CheckResult:
    if compared.finding:
        return failed(link.check, compared.finding, compared.divergence)
    return replace(passed(link.check, compared.summary), steps=compared.agreeing_steps)


def _is_final(own: Compared) -> bool:
    """Whether the comparison in the jobs' own precision needs no repeat."""
    tolerances, divergence, step = own.tolerances, own.divergence, own.wrong_step
    if tolerances.precision is None:
        return True
    if divergence is None:
        others = (error for quantity in ("buffers", "loss") for error in own.errors[quantity].values())
        is_identical = own.exact_steps == len(own.evidence.training.steps) and not any(others)
        is_sensitive = tolerances.precision == "float32" and not own.settings_differ
        return is_identical or is_sensitive or tolerances.expects_a_difference
    # A loss scaler skips other batches on another layout, which shifts the samples, the schedule and the last step.
    may_skip = tolerances.precision == "float16"
    if step is None:
        return divergence.stage == "start" or not may_skip
    if any(tolerances.is_given(found.quantity) for found in step.too_large) or follows_exact_resume(own, step.number):
        return True
    if extra_precision(own.evidence, own.reference, tolerances) and not tolerances.expects_a_difference:
        return True
    if step.number > 1:
        return False
    if own.why_incomparable or step.differs_in("lr"):
        return divergence.stage == "start" or not may_skip
    return step.is_beyond_rounding


def in_float64(own: Compared, evidence: Evidence, reference: Evidence) -> Compared:
    repeats, problems = [], []
    folders: list[str] = []
    for side, whose in [(evidence, "its repeat"), (reference, "the reference's repeat")]:
        try:
            repeats.append(repeat := side.repeated("float64"))
            repeat.training.precision = "float64"
            if narrow := sorted(repeat.training.dtypes.intersection(_NARROW)):
                problems.append(f"{whose} in float64 still computed in {name_list(narrow)}")
            elif Counter(side.training.shapes.values()) - Counter(repeat.training.shapes.values()):
                problems.append(f"{whose} in float64 trained other parameters")
            elif gap := unread_values(repeat):
                problems.append(f"{whose} in float64 is incomplete: {gap}")
        except MissingEvidence as missing:
            problems.append(f"{whose} in float64 {missing}")
            folders += missing.folders if isinstance(missing, NotRepeated) else ()
    if problems:
        raise NotRepeated(problems[0], *folders)
    tolerances = own.tolerances.in_float64()
    try:
        wide = compare(repeats[0], repeats[1], tolerances, own.label)
    except MissingEvidence as missing:
        raise _LostInRepeat(f"in the repeat in float64, {missing}") from None
    starts_apart = wide.divergence and wide.divergence.step == 1 and wide.why_incomparable
    if starts_apart and not compare(evidence, reference, tolerances, own.label).why_incomparable:
        raise MissingEvidence(f"only in float64 are the two given different inputs: {wide.why_incomparable}")
    if (first := wide.divergence) and first.quantity == "gradient" and first.step in own.agreeing_steps:
        # A script that picks tensors by their dtype may leave out the reduction only in float64.
        error, own_error = (side.errors["gradient"][first.step] for side in (wide, own))
        if error > own.tolerances.of("gradient") and own_error < _SHOWN_IN_BOTH * error:
            raise MissingEvidence(f"the script does something else only in float64, where {wide.description}")
    return wide


def _result_in_float64(own: Compared, wide: Compared, link: ReferenceLink) -> CheckResult:
    if wide.divergence is None or wide.finding is None:
        if own.finding and _jumps(own):
            why = f"step {own.finding.step} differs by too much for rounding, though a repeat in float64 agrees"
            fix = "look for code that depends on the dtype or on timing, or use replay"
            unchecked = not_checked(link.check, why, evidence=[own.finding.what, *own.finding.evidence], fix=fix)
            return replace(unchecked, steps=own.agreeing_steps)
        rounding = f"rounding alone separates them from step {own.divergence.step} on" if own.divergence else None
        detail = sentences(f"in float64, {wide.summary}", rounding)
        return replace(passed(link.check, detail), steps=own.evidence.step_numbers)
    step, errors = wide.divergence.step, wide.errors["gradient"]
    is_drifting = errors.get(step - 1, 0.0) > _DRIFTING * wide.tolerances.of("gradient")
    if is_drifting and wide.wrong_step and wide.divergence.stage not in ("settings", "samples"):
        # What stays in float32 in a repeat, such as numpy's data, rounds as float32 does.
        in_float32 = replace(wide.tolerances, precision="float32")
        if not own.divergence and not compare(wide.evidence, wide.reference, in_float32, wide.label).divergence:
            return _result(own, link)
        why = f"even in float64 it drifts away from {link.label} by step {step}"
        return replace(not_checked(link.check, why, fix="take fewer steps, or use replay"), steps=wide.agreeing_steps)
    return failed(link.check, wide.finding.adding(IN_FLOAT64), wide.divergence)


def _jumps(own: Compared) -> bool:
    """Whether the gradients are far apart, right after a step that left almost the same weights."""
    if not (step := own.wrong_step) or own.why_incomparable:
        return False
    weights_before = own.errors["weights"].get(step.number - 1, math.inf)
    return weights_before <= DEFAULTS["float32"]["weights"] and step.is_beyond_rounding


def _result_without_float64(own: Compared, link: ReferenceLink, missing: MissingEvidence) -> CheckResult:
    """The fixed tolerances are for equal weights, so only a difference at the first step is surely a fault."""
    result = _result(own, link)
    folders = missing.folders if isinstance(missing, NotRepeated) else ()
    cannot_run = not isinstance(missing, _LostInRepeat) and all(_was_tried(own, folder) for folder in folders)
    if own.divergence is None and not cannot_run:
        result = not_checked(link.check, str(missing), evidence=[f"otherwise {result.detail}"])
    elif own.divergence is None:
        result = replace(result, detail=sentences(result.detail, str(missing)))
    elif own.finding and own.divergence.step > 1:
        why = f"it differs from {link.label} at step {own.divergence.step}, and rounding may be the cause"
        seen = [own.finding.what, *own.finding.evidence, f"float64 would tell, but {missing}"]
        result = not_checked(link.check, why, evidence=seen, fix="let the script run in float64, or use replay")
        result = replace(result, steps=own.agreeing_steps, divergence=own.divergence)
    return replace(result, waits_for=folders)


def _was_tried(own: Compared, folder: str) -> bool:
    """Whether the repeat failed by itself. One that is lost or was cut off does not show that the job cannot run."""
    try:
        repeat = read_evidence(own.evidence.out, folder)
    except DamagedEvidence:
        return False
    tests = [side.manifest.repeat_of or side.jobs[0].outcome.job_id for side in (own.evidence, own.reference)]
    is_theirs = repeat.manifest.repeat_of in tests
    return is_theirs and repeat.diagnosis is not None and repeat.diagnosis.kind != "infrastructure"


def _observed_loss(compared: Compared) -> Iterator[CheckResult]:
    """A loss that the probe only saw in `backward` may be local, summed or scaled, so it never fails a test."""
    steps = min(len(side.training.steps) for side in (compared.evidence, compared.reference))
    if len(compared.errors["loss"]) == steps:
        return
    fix = "to compare it too, report the global loss with torchtitan_lite.log_metrics"
    losses, tolerance = observed_losses(compared), compared.tolerances.of("loss")
    error = max((error for *_, error in losses), default=0.0)
    if len(losses) < steps:
        result = not_checked("loss", "no scalar loss was seen in backward()", fix=fix)
    elif error <= tolerance:
        result = passed("loss", f"the mean over the ranks is within {share(error)} of {compared.label}")
    else:
        ratios = [ours / theirs if theirs else math.inf for ours, theirs, _ in losses]
        is_constant = math.isclose(min(ratios), max(ratios), rel_tol=10 * tolerance)
        how = times(ratios[0]) if is_constant else f"up to {share(error)} from"
        why = f"the loss in backward() is {how} that of {compared.label}, as a local, summed or scaled one may be"
        result = not_checked("loss", why, fix=fix)
    yield replace(result, is_allowed=True)
