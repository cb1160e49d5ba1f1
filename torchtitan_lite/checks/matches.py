"""`matches` and `resume`: a test equals its reference, step by step, in every quantity that the probe recorded."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from torchtitan_lite.analysis.differences import (
    GRADIENT_FLOOR,
    Difference,
    StepComparison,
    compare_steps,
    driven_by_rounding,
    relative,
)
from torchtitan_lite.analysis.drift import Drift
from torchtitan_lite.analysis.evidence import Evidence, MissingEvidence, Reference
from torchtitan_lite.analysis.layers import first_wrong_layer
from torchtitan_lite.analysis.training import Training, comparable
from torchtitan_lite.checks.base import CheckResult, failed, not_checked, passed
from torchtitan_lite.checks.causes import explain, gradient_factor, input_difference, which_parameters, why_incomparable
from torchtitan_lite.checks.tolerances import (
    DEFAULTS,
    EXACT,
    FROM_EXACT_STEPS,
    SCALE_TOLERANCES,
    SET_BY_THE_TEST,
    Tolerances,
    extra_precision,
    tolerances_for,
    widened,
)
from torchtitan_lite.core.manifest import ReferenceLink
from torchtitan_lite.results.model import Comparison, Divergence, ErrorSeries, LayerError, ParameterError

_WORST_SHOWN = 10
_SCALE_STEPS = 10
_UNRELATED_GRADIENTS = 0.5
_STEADY_STANDARD_ERRORS = 8
_FROM_THE_PASSES = ("gradient", "grad_norm", "loss", "buffers")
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
        results = list(_compare(evidence, reference, exact=False))
        why = evidence.manifest.if_comparable and _why_not_comparable(evidence, reference, results[0].divergence)
        if why:
            yield not_checked("matches", f"it cannot be compared with {reference.link.label}: {why}")
        else:
            yield from results
    elif evidence.manifest.why_no_reference:
        yield not_checked("matches", evidence.manifest.why_no_reference)


def resume(evidence: Evidence) -> Iterator[CheckResult]:
    """On the CPU, the built-in trainer must equal its unbroken run bit for bit, random state included.

    A sound script need not: DDP adds up gradients in another order after a restart, and unused random state is not
    worth saving. The check `restored` requires that its weights and optimizer state come back exactly.
    """
    if reference := evidence.references.get("resume"):
        manifest = evidence.manifest
        yield from _compare(evidence, reference, exact=manifest.device == "cpu" and not manifest.is_script_resume)


def _compare(evidence: Evidence, reference: Reference, exact: bool) -> Iterator[CheckResult]:
    link, other = reference.link, reference.evidence
    if other is None:
        detail = f"its reference, {link.label}, failed (see {link.folder}): {reference.failure}"
        yield replace(failed(link.check, detail), reference_failed=True)
        return
    evidence.require_step_values()
    if error := other.training.recorder_error:
        raise MissingEvidence(f"torchtitan-lite's probe failed in the reference, {link.label}, with {error}")
    ours, theirs = comparable(evidence.training, other.training)
    evidence, other = replace(evidence, training=ours), replace(other, training=theirs)
    if different_model := _different_model(evidence.training, other.training, link):
        yield different_model
        return
    comparer = _Comparer(evidence, other, link, exact)
    yield comparer.run()
    if step := comparer.first_meaningless_step:
        advice = "take fewer steps or a lower learning rate, or use replay"
        why = f"by step {step} rounding has moved it so far from {link.label} that any gradient would pass; {advice}"
        yield not_checked("late_steps", why)
    yield from _observed_loss(evidence.training, other.training, link, comparer.loss_tolerances)


class _Comparer:
    """Goes through the steps once, and keeps only what the result shows, since a test can have thousands."""

    def __init__(self, evidence: Evidence, reference: Evidence, link: ReferenceLink, exact: bool) -> None:
        self.first_meaningless_step: int | None = None
        self.loss_tolerances: list[float] = []
        self._evidence = evidence
        self._reference = reference
        self._link = link
        self._exact = exact
        self._defaults = tolerances_for(evidence, reference)
        self._left_out = driven_by_rounding(reference.training, 0.0 if exact else self._defaults.of("gradient"))
        self._drift = Drift(evidence, reference, self._defaults.by_quantity)
        self._failure: CheckResult | None = None
        self._layers: list[LayerError] = []
        self._was_exact = True
        self._has_decorrelated = False
        """Rounding alone has led the two to unrelated gradients, so only their schedules can still be compared."""
        self._series: dict[str, list[tuple[int, float, float, str]]] = defaultdict(list)
        """By quantity: step, error, tolerance and the tolerance's source."""
        self._peaks: dict[tuple[str, str], ParameterError] = {}
        self._norm_errors: dict[str, list[float]] = defaultdict(list)

    def run(self) -> CheckResult:
        training, theirs = self._evidence.training, self._reference.training
        for step in compare_steps(training, theirs, self._left_out, self._exact):
            self._add(step, self._tolerances(step))
        result = (
            self._failure
            or _different_length(training, theirs, self._link)
            or self._wrong_scale()
            or passed(self._link.check, self._summary())
        )
        return replace(result, comparison=self._comparison())

    def _tolerances(self, step: StepComparison) -> Tolerances:
        if self._exact:
            return EXACT
        if self._failure:
            return self._defaults  # After a failure, tolerances stop widening.
        tolerances = widened(self._defaults, self._drift.allowance(step))
        # If every step before a restart was identical, low precision is no excuse for the first step after it.
        if step.ours.is_first_of_job and step.ours.job > 1 and self._was_exact and _keeps_float32(self._evidence):
            tolerances = tolerances.changed(DEFAULTS["float32"], FROM_EXACT_STEPS)
        return tolerances

    def _add(self, step: StepComparison, tolerances: Tolerances) -> None:
        differences = self._differences(step, tolerances)
        too_large = [found for found in differences if found.error > tolerances.of(found.quantity, found.parameter)]
        is_meaningless = tolerances.source("gradient") != SET_BY_THE_TEST and tolerances.of("gradient") >= 1
        if is_meaningless:
            # A layer that is dead in the reference alone has an error of any size. The global norm still counts.
            too_large = [found for found in too_large if found.quantity != "gradient"]
        if not self._failure:
            if too_large:
                self._failure = self._explain(step, too_large[0], tolerances)
                if (factor := gradient_factor(step, too_large[0], tolerances)) is not None:
                    # A common factor gives each gradient's error exactly, and fingerprints only estimate it.
                    exact = abs(factor - 1)
                    step.by_parameter["gradient"] = dict.fromkeys(step.by_parameter["gradient"], exact)
                    differences = [replace(d, error=exact) if d.quantity == "gradient" else d for d in differences]
                self._peaks.clear()  # After the first bad step, errors only show how the fault spreads.
            elif is_meaningless:
                self.first_meaningless_step = self.first_meaningless_step or step.ours.number
                self._has_decorrelated |= step.differences["gradient"].error > _UNRELATED_GRADIENTS
            self._note_parameters(step, tolerances)
        for found in differences:
            key = found.quantity, found.parameter
            self._series[found.quantity].append(
                (step.ours.number, found.error, tolerances.of(*key), tolerances.source(*key))
            )
        self.loss_tolerances.append((self._defaults if self._exact else tolerances).of("loss"))
        self._was_exact &= not step.differences["gradient"].error and not step.differences["weights"].error

    def _differences(self, step: StepComparison, tolerances: Tolerances) -> list[Difference]:
        if self._has_decorrelated:
            return [step.differences["lr"]]
        differences = dict(step.differences)
        if self._evidence.manifest.is_script_resume and step.ours.job > 1:
            del differences["starting_weights"]  # `restored` allows for a script that changes them between steps.
        if tolerances.by_weight:
            errors = step.by_parameter["weights"]
            name = max(errors, key=lambda name: errors[name] / (tolerances.of("weights", name) or 1))
            differences["weights"] = Difference("weights", errors[name], name)
        scales = [side.state.get("loss_scale") for side in (step.ours, step.theirs)]
        if self._evidence.manifest.is_script_resume and self._was_exact and all(scales) and scales[0] != scales[1]:
            differences["loss_scale"] = Difference("loss_scale", math.inf)
        return list(differences.values())

    def _note_parameters(self, step: StepComparison, tolerances: Tolerances) -> None:
        for quantity in ("gradient", "weights"):
            for name, error in step.by_parameter[quantity].items():
                peak = self._peaks.get((name, quantity))
                tolerance = tolerances.of(quantity, name)
                if error / (tolerance or 1) > ((peak.error or 0) / (peak.tolerance or 1) if peak else 0):
                    self._peaks[name, quantity] = ParameterError(
                        parameter=name, quantity=quantity, step=step.ours.number, error=error, tolerance=tolerance
                    )
        if step.ours.number <= _SCALE_STEPS and step.differences["gradient"].error <= self._defaults.of("gradient"):
            ours, floor = step.ours.gradients, GRADIENT_FLOOR * step.theirs.grad_norm
            for name, row in step.theirs.gradients.items():
                if name in ours and row[0] > floor:
                    self._norm_errors[name].append(ours[name][0] / row[0] - 1)

    def _explain(self, step: StepComparison, difference: Difference, tolerances: Tolerances) -> CheckResult:
        quantity, parameter = difference.quantity, difference.parameter
        tolerance = tolerances.of(quantity, parameter)
        notes = [
            self._gradual_growth(difference, tolerance)
            or explain(self._evidence, self._reference, step, difference, tolerances),
            self._not_restored(step, quantity),
        ]
        if precision := extra_precision(self._evidence, self._defaults):
            notes.append(f"it computes in {precision}, and the reference does not; if that is meant, set a tolerance")
        factor = gradient_factor(step, difference, tolerances)
        error = difference.error if factor is None else abs(factor - 1)
        divergence = Divergence(
            step=step.ours.number,
            quantity="weights" if quantity == "starting_weights" else quantity,
            parameter=parameter,
            error=error if math.isfinite(error) else None,
            tolerance=tolerance,
            pattern="; ".join(filter(None, notes)) or None,
        )
        if quantity == "gradient":
            errors = step.by_parameter["gradient"]
            divergence.module, self._layers = first_wrong_layer(self._evidence, self._reference, divergence, errors)
        source = tolerances.source(quantity, parameter)
        return failed(self._link.check, _describe(quantity, divergence, source, self._link), divergence)

    def _gradual_growth(self, difference: Difference, tolerance: float) -> str | None:
        earlier = self._series[difference.quantity][-1][1] if self._series[difference.quantity] else 0.0
        if not earlier or earlier < tolerance / 10 or difference.error > 3 * tolerance:
            return None
        return (
            f"the error grew gradually, from {earlier:.1e} a step before: a small bug, or rounding; "
            "retry with a lower learning rate"
        )

    def _not_restored(self, step: StepComparison, quantity: str) -> str | None:
        """What `restored` cannot see, since it shows only in the steps that follow."""
        if not self._evidence.manifest.is_script_resume or step.ours.job == 1:
            return None
        first = self._evidence.jobs[step.ours.job - 1].steps[0]
        theirs = self._reference.training.steps[first.number - 1]
        states = [side.state.get("random_state") for side in (first, theirs)]
        lost = {
            "the learning rate schedule": quantity == "lr",
            "the random state": quantity in _FROM_THE_PASSES
            and self._was_exact
            and all(states)
            and states[0] != states[1],
            "the loss scale": quantity == "loss_scale",
        }
        names = [name for name, is_lost in lost.items() if is_lost]
        return f"{names[0]} was not restored" if names else None

    def _wrong_scale(self) -> CheckResult | None:
        """In low precision, rounding hides a small factor in any one step. A factor differs from it by being steady."""
        tolerance = SCALE_TOLERANCES.get(self._defaults.precision)
        if not tolerance or self._exact or self._defaults.source("gradient") == SET_BY_THE_TEST:
            return None
        steady = {name: fmean(errors) for name, errors in self._norm_errors.items() if _is_steady(errors)}
        wrong = [name for name, error in steady.items() if abs(error) > tolerance]
        if not wrong:
            return None
        name = max(wrong, key=lambda name: abs(steady[name]))
        errors = self._norm_errors[name]
        size = f"it is {1 + steady[name]:.3f} times as large, give or take {stdev(errors):.1g} over {len(errors)} steps"
        pattern = f"{size}; {which_parameters(wrong, list(self._norm_errors))}"
        divergence = Divergence(
            step=1, quantity="gradient", parameter=name, error=abs(steady[name]), tolerance=tolerance, pattern=pattern
        )
        source = f"the default for a steady factor in {self._defaults.precision}"
        return failed(self._link.check, _describe("gradient", divergence, source, self._link), divergence)

    def _summary(self) -> str:
        steps, label = len(self._evidence.training.steps), self._link.label
        if self._exact:
            state = "weights, gradients, learning rate, optimizer state and random state"
            return f"{steps} steps equal {label} bit for bit: {state}"
        worst = {
            quantity: max(self._series[quantity], key=lambda entry: entry[1])
            for quantity in _SUMMARIZED
            if self._series[quantity]
        }
        largest = ", ".join(f"{name} {error:.1e} (tolerance {limit:g})" for name, (_, error, limit, _) in worst.items())
        sources = "; ".join(dict.fromkeys(source for *_, source in worst.values()))
        note = f"; weights left out because their gradient is only rounding: {', '.join(sorted(self._left_out))}"
        if self.first_meaningless_step:
            steps = self.first_meaningless_step - 1
        summary = f"{steps} steps match {label}; largest errors: {largest}; tolerances: {sources}"
        return summary + (note if self._left_out else "")

    def _comparison(self) -> Comparison:
        ranked = sorted(self._peaks.values(), key=lambda peak: -(peak.error or 0) / (peak.tolerance or 1))
        return Comparison(
            check=self._link.check,
            reference=self._link.label,
            folder=self._link.folder,
            steps=[step.as_result() for step in self._reference.training.steps],
            series=[self._error_series(quantity) for quantity in _PLOTTED if self._series[quantity]],
            layers=self._layers,
            worst_parameters=ranked[:_WORST_SHOWN],
        )

    def _error_series(self, quantity: str) -> ErrorSeries:
        default = 0.0 if self._exact else self._defaults.of(quantity)
        entries = {number: (error, tolerance) for number, error, tolerance, _ in self._series[quantity]}
        numbers = range(1, len(self.loss_tolerances) + 1)
        tolerances = [entries[number][1] if number in entries else default for number in numbers]
        return ErrorSeries(
            quantity=quantity,
            tolerance=default,
            errors=[entries[number][0] if number in entries else None for number in numbers],
            tolerances=tolerances if set(tolerances) != {default} else [],
            tolerance_source="; ".join(dict.fromkeys(source for *_, source in self._series[quantity])),
        )


def _is_steady(errors: Sequence[float]) -> bool:
    if len(errors) < 3 or min(errors) * max(errors) <= 0:
        return False
    return abs(fmean(errors)) > _STEADY_STANDARD_ERRORS * stdev(errors) / math.sqrt(len(errors))


def _keeps_float32(evidence: Evidence) -> bool:
    """Whether the parameters, and so the gradients that the ranks add up, are in float32 on the CPU."""
    dtypes = {shard.dtype for records in evidence.jobs[0].ranks.values() for shard in records.parameters}
    return evidence.manifest.device == "cpu" and dtypes <= {"float32", "float64"}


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


def _describe(quantity: str, divergence: Divergence, source: str, link: ReferenceLink) -> str:
    what = f"the {_NOUNS.get(quantity, quantity)}" + (f" of {divergence.parameter}" if divergence.parameter else "")
    is_estimate = divergence.parameter or quantity == "update"  # It comes from fingerprints.
    amount = f" by {'about ' if is_estimate else ''}{divergence.error:.1e}" if divergence.error is not None else ""
    allowed = f"tolerance {divergence.tolerance:g}, {source}" if divergence.tolerance else "it must be exact"
    pattern = f": {divergence.pattern}" if divergence.pattern else ""
    return f"at step {divergence.step} {what} differs from {link.label}{amount} ({allowed}){pattern}"


def _why_not_comparable(evidence: Evidence, reference: Reference, divergence: Divergence | None) -> str | None:
    """What the two tests were given differently, no later than their first difference."""
    other = reference.evidence
    if divergence is None or other is None or divergence.quantity == "steps":
        return None
    if divergence.quantity == "parameters":
        return f"its model differs: {divergence.pattern}; build the same parameters on any number of ranks"
    cause = why_incomparable(evidence, other)
    if cause is None or cause.step > divergence.step:
        # In low precision, other samples can move the loss before they move a gradient beyond its tolerance.
        cause = input_difference(evidence, other, divergence.step)
    return str(cause) if cause else None


def _different_length(training: Training, reference: Training, link: ReferenceLink) -> CheckResult | None:
    ours, theirs = len(training.steps), len(reference.steps)
    if ours != theirs:
        detail = f"it took {ours} steps, and {link.label} took {theirs}"
        return failed(link.check, detail, Divergence(step=min(ours, theirs) + 1, quantity="steps", pattern=detail))
    if not ours:
        return failed(link.check, f"neither it nor {link.label} took a step, so there is nothing to compare")
    return None


def _observed_loss(
    training: Training, reference: Training, link: ReferenceLink, tolerances: Sequence[float]
) -> Iterator[CheckResult]:
    """A loss that the probe only saw in `backward` may be local, summed or scaled, so it never fails a test."""
    steps = list(zip(training.steps, reference.steps, strict=False))
    if all(ours.loss_is_reported and theirs.loss_is_reported for ours, theirs in steps):
        return
    advice = "so only gradients and weights were compared; report the global loss with torchtitan_lite.log_metrics"
    losses = [(ours.loss, theirs.loss) for ours, theirs in steps if ours.loss is not None and theirs.loss is not None]
    error = max((relative(*pair) for pair in losses), default=0.0)
    if len(losses) < len(steps):
        yield not_checked("loss", f"no scalar loss was seen in backward, {advice}")
    elif all(relative(*pair) <= tolerance for pair, tolerance in zip(losses, tolerances, strict=True)):
        yield passed("loss", f"the mean over the ranks is within {error:.1e} of {link.label}")
    else:
        ratios = [ours / theirs if theirs else math.inf for ours, theirs in losses]
        is_constant = math.isclose(min(ratios), max(ratios), rel_tol=10 * tolerances[0])
        how = f"{ratios[0]:.3g} times" if is_constant else f"up to {error:.1e} from"
        yield not_checked("loss", f"it is {how} that of {link.label} and may be local, summed or scaled, {advice}")
