"""`matches` and `resume`: a test equals its reference, step by step, in every quantity that the probe recorded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchtitan_lite.analysis.differences import (
    Difference,
    StepComparison,
    compare_steps,
    driven_by_rounding,
    relative,
)
from torchtitan_lite.analysis.evidence import Evidence, Reference
from torchtitan_lite.analysis.layers import mark_first_wrong_layer
from torchtitan_lite.analysis.training import Training, comparable
from torchtitan_lite.checks.base import CheckResult, failed, not_checked, passed
from torchtitan_lite.checks.causes import explain, gradient_factor
from torchtitan_lite.checks.tolerances import EXACT, Tolerances, tolerances_for
from torchtitan_lite.core.manifest import ReferenceLink
from torchtitan_lite.results.model import Comparison, Divergence, ErrorSeries, ParameterError

_WORST_SHOWN = 10
_PLOTTED = ("loss", "grad_norm", "lr", "gradient", "clipped_grad_norm", "weights", "update", "buffers")
_SUMMARIZED = ("loss", "grad_norm", "gradient", "weights", "update", "buffers")
_NOUNS = {
    "starting_weights": "starting value",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "clipped_grad_norm": "gradient norm after clipping",
    "weights": "value",
    "buffers": "value",
    "update": "update of the weights",
    "optimizer_state": "optimizer state",
    "random_state": "random state",
    "loss_scale": "loss scale",
}


def matches(evidence: Evidence) -> Iterator[CheckResult]:
    if reference := evidence.references.get("matches"):
        yield from _compare(evidence, reference, exact=False)
    elif evidence.manifest.why_no_reference:
        yield not_checked("matches", evidence.manifest.why_no_reference)


def resume(evidence: Evidence) -> Iterator[CheckResult]:
    """On the CPU, a resumed test must equal the unbroken one bit for bit, optimizer and random state included."""
    if reference := evidence.references.get("resume"):
        yield from _compare(evidence, reference, exact=evidence.manifest.device == "cpu")


def _compare(evidence: Evidence, reference: Reference, exact: bool) -> Iterator[CheckResult]:
    link, other = reference.link, reference.evidence
    if other is None:
        detail = f"its reference, {link.label}, failed (see {link.folder}): {reference.failure}"
        yield replace(failed(link.check, detail), reference_failed=True)
        return
    evidence.require_step_values()
    other.require_step_values()
    ours, theirs = comparable(evidence.training, other.training)
    evidence, other = replace(evidence, training=ours), replace(other, training=theirs)
    usual = tolerances_for(evidence, other)
    tolerances = EXACT if exact else usual
    if different_model := _different_model(evidence.training, other.training, link):
        yield different_model
    else:
        left_out = driven_by_rounding(other.training, tolerances.of("gradient"))
        steps = list(compare_steps(evidence.training, other.training, left_out, exact))
        result = (
            _first_difference(evidence, other, link, steps, tolerances)
            or _different_length(evidence.training, other.training, link)
            or passed(link.check, _summary(link, steps, tolerances, left_out))
        )
        comparison = _comparison(link, other.training, steps, tolerances)
        mark_first_wrong_layer(evidence, other, steps, result.divergence, comparison)
        yield replace(result, comparison=comparison)
    yield from _observed_loss(evidence.training, other.training, link, usual.of("loss"))


def _different_model(training: Training, reference: Training, link: ReferenceLink) -> CheckResult | None:
    for name in {**reference.shapes, **training.shapes} if training.steps and reference.steps else ():
        ours, theirs = training.shapes.get(name), reference.shapes.get(name)
        if ours is None or theirs is None:
            problem = f"{name} is only in {'the reference' if ours is None else 'this test'}"
        elif ours != theirs:
            problem = f"{name} has shape {list(ours)}, not {list(theirs)}"
        else:
            continue
        divergence = Divergence(step=1, quantity="parameters", parameter=name, pattern=problem)
        return failed(link.check, f"its model is not that of {link.label}: {problem}", divergence)
    return None


def _first_difference(
    evidence: Evidence,
    reference: Evidence,
    link: ReferenceLink,
    steps: Sequence[StepComparison],
    tolerances: Tolerances,
) -> CheckResult | None:
    for previous, step in zip([None, *steps], steps, strict=False):
        for difference in _too_large(step, tolerances):
            tolerance = tolerances.of(difference.quantity)
            pattern = _gradual_growth(previous, difference, tolerance)
            factor = gradient_factor(step, difference, tolerances)
            error = difference.error if factor is None else abs(factor - 1)
            divergence = Divergence(
                step=step.ours.number,
                quantity="weights" if difference.quantity == "starting_weights" else difference.quantity,
                parameter=difference.parameter,
                error=error if math.isfinite(error) else None,
                tolerance=tolerance,
                pattern=pattern or explain(evidence, reference, step, difference, tolerances),
            )
            return failed(link.check, _describe(difference.quantity, divergence, link), divergence)
    return None


def _too_large(step: StepComparison, tolerances: Tolerances) -> list[Difference]:
    return [found for quantity, found in step.differences.items() if found.error > tolerances.of(quantity)]


def _gradual_growth(previous: StepComparison | None, difference: Difference, tolerance: float) -> str | None:
    earlier = previous.differences.get(difference.quantity) if previous else None
    if earlier is None or earlier.error < tolerance / 10 or difference.error > 3 * tolerance:
        return None
    return (
        f"the error grew gradually, from {earlier.error:.1e} a step before: a small bug, or rounding; "
        "retry with a lower learning rate"
    )


def _describe(quantity: str, divergence: Divergence, link: ReferenceLink) -> str:
    what = f"the {_NOUNS.get(quantity, quantity)}" + (f" of {divergence.parameter}" if divergence.parameter else "")
    is_estimate = divergence.parameter or quantity == "update"  # It comes from fingerprints.
    amount = f" by {'about ' if is_estimate else ''}{divergence.error:.1e}" if divergence.error is not None else ""
    allowed = f"tolerance {divergence.tolerance:g}" if divergence.tolerance else "it must be exact"
    pattern = f": {divergence.pattern}" if divergence.pattern else ""
    return f"at step {divergence.step} {what} differs from {link.label}{amount} ({allowed}){pattern}"


def _different_length(training: Training, reference: Training, link: ReferenceLink) -> CheckResult | None:
    ours, theirs = len(training.steps), len(reference.steps)
    if ours != theirs:
        detail = f"it took {ours} steps, and {link.label} took {theirs}"
        return failed(link.check, detail, Divergence(step=min(ours, theirs) + 1, quantity="steps", pattern=detail))
    if not ours:
        return failed(link.check, f"neither it nor {link.label} took a step, so there is nothing to compare")
    return None


def _summary(link: ReferenceLink, steps: Sequence[StepComparison], tolerances: Tolerances, left_out: set[str]) -> str:
    if tolerances is EXACT:
        state = "weights, gradients, learning rate, optimizer state and random state"
        return f"{len(steps)} steps equal {link.label} bit for bit: {state}"
    largest = ", ".join(
        f"{quantity} {max(errors):.1e} (tolerance {tolerances.of(quantity):g})"
        for quantity in _SUMMARIZED
        if (errors := [step.differences[quantity].error for step in steps if quantity in step.differences])
    )
    note = f"; weights left out because their gradient is only rounding: {', '.join(sorted(left_out))}"
    return f"{len(steps)} steps match {link.label}; largest errors: {largest}{note if left_out else ''}"


def _comparison(
    link: ReferenceLink, reference: Training, steps: Sequence[StepComparison], tolerances: Tolerances
) -> Comparison:
    series = [
        ErrorSeries(
            quantity=quantity,
            tolerance=tolerances.of(quantity),
            errors=[step.differences[quantity].error if quantity in step.differences else None for step in steps],
        )
        for quantity in _PLOTTED
        if any(quantity in step.differences for step in steps)
    ]
    # After the first bad step, errors only show how the fault spreads.
    first_bad = next(([step] for step in steps if _too_large(step, tolerances)), None)
    peaks: dict[tuple[str, str], tuple[float, int]] = {}
    for step in first_bad or steps:
        for quantity in ("gradient", "weights"):
            for parameter, error in step.by_parameter[quantity].items():
                if error > peaks.get((parameter, quantity), (0.0, 0))[0]:
                    peaks[parameter, quantity] = error, step.ours.number
    ranked = sorted(peaks.items(), key=lambda peak: -peak[1][0] / (tolerances.of(peak[0][1]) or 1))
    return Comparison(
        check=link.check,
        reference=link.label,
        folder=link.folder,
        steps=[step.as_result() for step in reference.steps],
        series=series,
        worst_parameters=[
            ParameterError(parameter=name, quantity=quantity, step=step, error=error, tolerance=tolerances.of(quantity))
            for (name, quantity), (error, step) in ranked[:_WORST_SHOWN]
        ],
    )


def _observed_loss(
    training: Training, reference: Training, link: ReferenceLink, tolerance: float
) -> Iterator[CheckResult]:
    """A loss that the probe only saw in `backward` may be local, summed or scaled, so it never fails a test."""
    steps = list(zip(training.steps, reference.steps, strict=False))
    if all(ours.loss_is_reported and theirs.loss_is_reported for ours, theirs in steps):
        return
    advice = "so only gradients and weights were compared; report the global loss with torchtitan_lite.log_metrics"
    losses = [(ours.loss, theirs.loss) for ours, theirs in steps if ours.loss is not None and theirs.loss is not None]
    if len(losses) < len(steps):
        yield not_checked("loss", f"no scalar loss was seen in backward, {advice}")
    elif (error := max(relative(ours, theirs) for ours, theirs in losses)) <= tolerance:
        yield passed("loss", f"the mean over the ranks is within {error:.1e} of {link.label}")
    else:
        ratios = [ours / theirs if theirs else math.inf for ours, theirs in losses]
        is_constant = math.isclose(min(ratios), max(ratios), rel_tol=10 * tolerance)
        how = f"{ratios[0]:.3g} times" if is_constant else f"up to {error:.1e} from"
        yield not_checked("loss", f"it is {how} that of {link.label} and may be local, summed or scaled, {advice}")
