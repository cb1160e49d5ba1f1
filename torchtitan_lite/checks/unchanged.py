"""`unchanged`: a test trains as it did on another revision, or under another interpreter.

Equal bits pass at once. Otherwise float64 tells rounding from a change, and each side runs again to show that it
equals itself.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.checks.matches import IN_FLOAT64
from torchtitan_lite.checks.recording import unread_values
from torchtitan_lite.compare.causes import Explanation, explain
from torchtitan_lite.compare.changes import Changes, StepChange, find_changes, other_step_count
from torchtitan_lite.core.controls import Repeat
from torchtitan_lite.core.errors import DamagedEvidence, MissingEvidence
from torchtitan_lite.core.manifest import AgainstManifest, Hunk
from torchtitan_lite.core.records import LinesRecord
from torchtitan_lite.core.text import name_list, plural, see, sentences
from torchtitan_lite.evidence.load import Evidence, NotRepeated, Reference, read_evidence
from torchtitan_lite.results.model import (
    Change,
    ChangedLines,
    ChangeVerdict,
    Comparison,
    Divergence,
    ErrorSeries,
    Finding,
    ParameterError,
    Place,
)

NAME = "unchanged"
# In float64 two orders of the same sums agree to about 1e-14, which Adam can raise to 1e-11.
_FLOAT64_ROUNDING = 1e-9
# Chaos raises an error by less than this in one step. Past `_DRIFTED`, a change could hide in it.
_JUMP = 1000
_DRIFTED = 1e-6
# From equal weights, no rounding changes all gradients together by this share.
_NEVER_ROUNDING = 0.4
# A badly conditioned forward pass raises the usual rounding by less than this.
_MAGNIFIED = 100
# A test that varies by less than this share of a difference does not explain that difference.
_NEGLIGIBLE = 0.01
_NARROW = ("float32", "float16", "bfloat16", "complex64")
_MOST_HUNKS = 8
_WORST_SHOWN = 10


@dataclass(frozen=True)
class _Difference:
    explanation: Explanation
    error: float = float("inf")
    note: str = ""


@check(applies=lambda test: test.manifest.against is not None, required=True)
def unchanged(evidence: Evidence) -> Iterator[CheckResult]:
    against, reference = evidence.manifest.against, evidence.references.get(NAME)
    assert against
    if reference is None or reference.evidence is None:
        yield _new(evidence, against, reference)
        return
    old = reference.evidence
    _require_own_sources(evidence, old, against)
    own, is_final = find_changes(evidence, old), True
    try:
        result = _compare(evidence, old, own, against)
    except MissingEvidence as missing:
        waits_for = missing.folders if isinstance(missing, NotRepeated) else ()
        is_final = not (isinstance(missing, NotRepeated) and missing.is_pending)
        found = _difference(evidence, old, own).explanation
        seen = [f"it differs from {against.label} {found}", *found.evidence]
        result = replace(
            not_checked(NAME, str(missing), evidence=seen, fix=missing.fix),
            waits_for=waits_for,
            change=Change(verdict="not_checked"),
        )
    if against.is_accepted and not result.passed and is_final:
        detail = f"accepted: {result.detail.removeprefix('not checked: ')}"
        result = replace(result, passed=True, detail=detail, divergence=None)
        result = replace(result, change=result.change and result.change.model_copy(update={"verdict": "accepted"}))
    elif result.passed and (gap := unread_values(evidence) or unread_values(old)):
        result = replace(
            not_checked(NAME, gap, evidence=[f"otherwise {result.detail}"]), change=Change(verdict="not_checked")
        )
    layers = result.comparison.layers if result.comparison else []
    yield replace(result, comparison=_for_report(evidence, old, own, reference).model_copy(update={"layers": layers}))


def _new(evidence: Evidence, against: AgainstManifest, reference: Reference | None) -> CheckResult:
    why = against.why_new
    if reference:
        why = f"it cannot run the test {see(reference.link.folder)}: {reference.failure}"
        try:
            old = read_evidence(evidence.out, reference.link.folder)
        except DamagedEvidence:
            old = None
        if old is None or (old.diagnosis and old.diagnosis.kind in ("infrastructure", "out_of_memory", "deadline")):
            raise MissingEvidence(f"on {against.label} {why}")  # The revision may be sound.
    result = not_checked(NAME, f"new since {against.label}: {why}")
    return replace(result, is_allowed=True, change=Change(verdict="new"))


def _require_own_sources(new: Evidence, old: Evidence, against: AgainstManifest) -> None:
    if old.why_unknown:
        raise MissingEvidence(f"on {against.label}, {old.why_unknown}")
    if against.root is None:
        return
    for side, whose in [(old, f"the side of {against.label}"), (new, "the new side")]:
        if problem := side.files.sources.problem if side.files.sources else "its files were not recorded":
            raise MissingEvidence(f"{whose} did not run its own code: {problem}")
    if not any(side.files.sources and side.files.sources.uses_repository for side in (new, old)):
        raise MissingEvidence(
            f"the test reads no file that git tracks in {against.root}, so both sides ran the same code"
        )


def _compare(new: Evidence, old: Evidence, own: Changes, against: AgainstManifest) -> CheckResult:
    steps = plural(len(new.training.steps), "step")
    renamed = f", with {plural(len(own.renames), 'parameter')} renamed" if own.renames else ""
    if own.first is None and not other_step_count(new, old):
        return _passed(new, "same", f"the same as {against.label}, bit for bit, in {steps}{renamed}")
    if own.first is None or _is_sure(own.first) or other_step_count(new, old):
        difference = _difference(new, old, own)
    elif (found := _in_float64(new, old, own)) is None:
        what = f"equal to {against.label} up to rounding: in float64 the {steps} agree{renamed}"
        return _passed(new, "rounding", sentences(what, f"the bits first differ {explain(own.first, own.renames)}"))
    else:
        difference = found
    return _changed(new, old, difference, against)


def _passed(evidence: Evidence, verdict: ChangeVerdict, detail: str) -> CheckResult:
    return replace(passed(NAME, detail), steps=evidence.step_numbers, change=Change(verdict=verdict))


def _difference(new: Evidence, old: Evidence, changes: Changes) -> _Difference:
    count = other_step_count(new, old)
    if changes.first and (not count or changes.first.is_beyond_rounding):
        return _Difference(explain(changes.first, changes.renames), changes.first.worst)
    assert count
    return _Difference(Explanation(Divergence(step=count[0], quantity="steps", pattern=count[1])))


def _is_sure(step: StepChange) -> bool:
    """Whether float64 has nothing to add. A forward pass can magnify rounding, and what follows it cannot."""
    if step.mismatches or step.errors["gradient"].overall > _NEVER_ROUNDING:
        return True
    return step.is_beyond_rounding and (step.has_same_forward or step.first_above(0.0) != "gradient")


def _repeats(new: Evidence, old: Evidence, kind: Repeat, how: str) -> list[Evidence]:
    repeats, problems = [], []
    folders: list[str] = []
    is_pending = False
    for side, whose in [(new, "its repeat"), (old, "the old side's repeat")]:
        try:
            repeats.append(side.repeated(kind))
        except MissingEvidence as missing:
            problems.append(f"{whose}{how} {missing}")
            if isinstance(missing, NotRepeated):
                folders, is_pending = [*folders, *missing.folders], is_pending or missing.is_pending
    if problems:
        raise NotRepeated(problems[0], *folders, is_pending=is_pending)
    return repeats


def _in_float64(new: Evidence, old: Evidence, own: Changes) -> _Difference | None:
    """None if only rounding separates the two."""
    assert own.first
    try:
        repeats = _repeats(new, old, "float64", " in float64")
        for repeat in repeats:
            repeat.training.precision = "float64"
            if narrow := sorted(repeat.training.dtypes.intersection(_NARROW)):
                raise MissingEvidence(f"a repeat in float64 still computed in {name_list(narrow)}")
            if gap := unread_values(repeat):
                raise MissingEvidence(f"a repeat in float64 is incomplete: {gap}")
    except MissingEvidence as missing:
        folders = missing.folders if isinstance(missing, NotRepeated) else ()
        is_pending = isinstance(missing, NotRepeated) and missing.is_pending
        if is_pending or not own.first.is_beyond_rounding:
            raise NotRepeated(
                f"rounding may be the cause of a difference, and {missing}", *folders, is_pending=is_pending
            ) from None
        return replace(
            _difference(new, old, own), note="that is too large for rounding, and float64 could not be tried"
        )
    wide = find_changes(repeats[0], repeats[1], lambda step, before: step.worst > _allowed(before))
    if wide.first:
        return _Difference(
            explain(wide.first, wide.renames, _allowed(wide, wide.first.number - 1)),
            wide.first.worst,
            IN_FLOAT64,
        )
    if wide.largest() > _DRIFTED:
        raise MissingEvidence("even in float64 the two drift apart", "take fewer steps")
    for step, error in own.overall["gradient"].items():
        limit = _MAGNIFIED * own.first.rounding("gradient") if step == own.first.number else _NEVER_ROUNDING
        if error > min(limit, _NEVER_ROUNDING) and own.overall["weights"].get(step - 1, 0.0) < _DRIFTED:
            why = f"step {step} differs by too much for rounding, though a repeat in float64 agrees"
            raise MissingEvidence(why, "look for code that depends on the dtype")
    return None


def _allowed(wide: Changes, last_step: float = float("inf")) -> float:
    """The error that rounding may have grown to, after these steps."""
    earlier = (
        error for name in ("gradient", "weights") for step, error in wide.worst[name].items() if step <= last_step
    )
    return max(_FLOAT64_ROUNDING, _JUMP * max(earlier, default=0.0))


def _changed(new: Evidence, old: Evidence, difference: _Difference, against: AgainstManifest) -> CheckResult:
    explanation, divergence = difference.explanation, difference.explanation.divergence
    again = _repeats(new, old, "again", "")
    for side, repeat, whose in zip((new, old), again, ("it", f"on {against.label} it"), strict=True):
        own = find_changes(repeat, side)
        if _explains(own, difference) or (divergence.quantity == "steps" and other_step_count(repeat, side)):
            varies = _difference(repeat, side, own).explanation
            fix = (
                "seed what varies, or set deterministic = true" if new.manifest.device == "cuda" else "seed what varies"
            )
            why = f"{whose} is not repeatable: two runs of the same code differ {varies}"
            return replace(
                not_checked(NAME, why, evidence=varies.evidence, fix=fix), change=_change("not_repeatable", varies)
            )
    lines = _lines_that_ran(new, again[0], again[1], explanation)
    places = name_list(list(dict.fromkeys(f"{one.file}:{one.line}" for one in lines)))
    finding = Finding(
        what=f"the training changed from {against.label}: {divergence.pattern}",
        module_class=explanation.module_class,
        fix="if the training should stay the same, undo the change" + " at that line" * bool(lines),
    ).adding(
        *explanation.evidence,
        difference.note,
        places and f"changed lines that ran: {places}",
        "the suite changed its arguments or variables" if against.has_other_arguments else None,
        f"packages that differ: {name_list(against.packages)}" if against.packages else None,
    )
    if lines:
        finding.place = Place.parse(
            f"{os.path.join(against.root or '', lines[0].file)}:{lines[0].line}", "changed in the diff"
        )
    result = failed(NAME, finding, divergence)
    layers = Comparison(check=NAME, reference="", layers=explanation.layers)
    return replace(result, change=_change("changed", explanation, lines), comparison=layers)


def _explains(own: Changes, difference: _Difference) -> bool:
    """Whether a side differs from itself by then, and by enough."""
    step = difference.explanation.divergence.step
    if own.first is None or own.first.number > step:
        return False
    if own.first.mismatches or difference.explanation.divergence.quantity == "steps":
        return own.first.is_beyond_rounding
    if difference.error == float("inf"):  # A setting can follow the loss, but not before the second step.
        return own.first.number < step and own.first.is_beyond_rounding
    return own.largest(step) > _NEGLIGIBLE * difference.error


def _change(verdict: ChangeVerdict, explanation: Explanation, lines: list[ChangedLines] | None = None) -> Change:
    return Change(
        verdict=verdict,
        **explanation.divergence.model_dump(include={"step", "stage", "module"}),
        module_class=explanation.module_class,
        setting=explanation.setting,
        lines=lines or [],
    )


def _lines_that_ran(
    new: Evidence, new_again: Evidence, old_again: Evidence, explanation: Explanation
) -> list[ChangedLines]:
    """A file that was read and not run, such as a config, counts whole."""
    divergence = explanation.divergence
    ran = [_lines_until(side, divergence.step) for side in (new_again, old_again)]

    def has_run(hunk: Hunk) -> bool:
        spans = zip((hunk.new_lines, hunk.old_lines), ran, strict=True)
        if not any(hunk.file in lines for lines in ran):
            return bool(hunk.added) or not hunk.file.endswith(".py")
        return any(
            span and any(span[0] <= line <= span[1] for line in lines.get(hunk.file, ())) for span, lines in spans
        )

    def distance(hunk: Hunk) -> tuple[bool, bool, bool]:
        text = "\n".join([*hunk.removed, *hunk.added])
        names_setting = bool(explanation.setting and explanation.setting in text)
        is_only_imported = hunk.file.endswith(".py") and hunk.file not in ran[0]
        return not names_setting, explanation.module_class not in hunk.scope.split("."), is_only_imported

    hunks = sorted(filter(has_run, new.files.sources.hunks if new.files.sources else ()), key=distance)
    return [ChangedLines(**hunk.model_dump()) for hunk in hunks[:_MOST_HUNKS]]


def _lines_until(evidence: Evidence, last_step: int) -> dict[str, set[int]]:
    found: dict[str, set[int]] = {}
    for job in evidence.trained_jobs:
        for record in (record for records in job.ranks.values() for record in records.written(LinesRecord)):
            for file, lines in record.lines.items():
                found.setdefault(file, set()).update(lines if job.step_in_test(record.step) <= last_step else ())
    return found


def _for_report(new: Evidence, old: Evidence, own: Changes, reference: Reference) -> Comparison:
    quantities = [name for name in own.worst if name != "starting_weights" or any(own.worst[name].values())]
    series = [
        ErrorSeries(quantity=name, tolerance=0.0, errors=[own.worst[name].get(step) for step in new.step_numbers])
        for name in quantities
    ]
    worst = []
    if (step := own.first) and (quantity := step.first_above(0.0)):
        ranked = sorted(step.errors[quantity].by_name().items(), key=lambda item: -item[1])[:_WORST_SHOWN]
        worst = [
            ParameterError(parameter=name, quantity=quantity, step=step.number, error=error, tolerance=0.0)
            for name, error in ranked
        ]
    steps = [step.as_result() for step in old.training.steps]
    return Comparison(
        check=NAME,
        reference=reference.link.label,
        folder=reference.link.folder,
        steps=steps,
        series=series,
        worst_parameters=worst,
    )
