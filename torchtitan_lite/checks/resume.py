"""`resume`: a script that is stopped and started again equals its unbroken run. And the lint `random_state`."""

from collections.abc import Iterator
from dataclasses import replace

from torchtitan_lite.checks.base import CheckResult, check, failed, found, lint, not_checked, passed
from torchtitan_lite.checks.matches import against
from torchtitan_lite.checks.restored import carried_repeat, restarts_of, restored
from torchtitan_lite.compare.comparer import compare
from torchtitan_lite.compare.restarts import restarts
from torchtitan_lite.compare.tolerances import tolerances_for
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.evidence.load import Evidence, NotRepeated

NAME = "resume"


@check(applies=lambda test: NAME in test.references and test.manifest.is_script_resume, required=True)
def resume(evidence: Evidence) -> Iterator[CheckResult]:
    """Not bit for bit, since DDP adds up gradients in another order after a restart. `restored` is the exact check."""
    reference = evidence.references[NAME]
    if reference.evidence and (found_restarts := restarts_of(evidence)):
        tolerances = tolerances_for(evidence, reference.evidence)
        own = compare(evidence, reference.evidence, tolerances, reference.link.label)
        if own.divergence and own.divergence.step < min(restart.step for restart in found_restarts.values()):
            why = "the script does not repeat itself, even before a stop"
            yield not_checked(NAME, why, evidence=[own.description], fix="seed what varies between two starts")
            return
        if own.divergence and any(restart.lost_random_state for restart in found_restarts.values()):
            yield _with_carried_random_state(evidence, reference.evidence, own.divergence.step)
            return
    yield from against(evidence, reference, exact=False)


def _with_carried_random_state(evidence: Evidence, unbroken: Evidence, step: int) -> CheckResult:
    """State that `restored` does not know of still shows, in a repeat where the runner restores the random state."""
    why = f"the random state was not restored, so the steps from {step} on cannot equal the unbroken run"
    unchecked = replace(not_checked(NAME, why), is_allowed=True)
    if any(result.passed is False for result in restored(evidence)):
        return unchecked
    try:
        repeat = carried_repeat(evidence)
    except MissingEvidence as missing:
        return replace(unchecked, waits_for=missing.folders if isinstance(missing, NotRepeated) else ())
    if not all(restart.has_same_samples for restart in restarts(repeat, unbroken).values()):
        return unchecked
    compared = compare(repeat, unbroken, tolerances_for(evidence, unbroken), evidence.references[NAME].link.label)
    how = "in a repeat where the runner restores the random state"
    if not compared.divergence or not compared.finding:
        return replace(passed(NAME, f"{how}, {compared.summary}"), steps=compared.agreeing_steps)
    if compared.exact_steps == compared.divergence.step - 1 and evidence.manifest.device != "cuda":
        return failed(
            NAME,
            "some state of the script's own was not restored",
            compared.divergence,
            site="load",
            evidence=[compared.finding.what, *compared.finding.evidence, f"this is {how}"],
            fix="save every counter, generator and statistic that the training depends on",
        )
    rounding = f"{how}, a difference remains that rounding may explain: {compared.description}"
    return replace(not_checked(NAME, why, evidence=[rounding]), is_allowed=True)


@lint(in_every_test=False)
def random_state(evidence: Evidence) -> Iterator[CheckResult]:
    for restart in restarts_of(evidence).values():
        if whose := restart.lost_random_state:
            what = f"the random state of {whose} was not restored, so the resumed job drew other random numbers"
            yield found(
                what,
                "for an exact resume, save each rank's random state and restore it after everything else",
                restart.step,
                site="load",
            )
