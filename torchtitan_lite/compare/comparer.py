"""Walks through the steps of two tests under fixed tolerances, and explains the first one that differs."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from torchtitan_lite.compare.differences import StepComparison, compare_steps, driven_by_rounding, relative
from torchtitan_lite.compare.stages import causes, optimizer_settings
from torchtitan_lite.compare.steps import Side, WrongStep
from torchtitan_lite.compare.tolerances import Tolerances, extra_precision
from torchtitan_lite.core.text import name_list, plural, sentences, share
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.one_rank import Taped
from torchtitan_lite.evidence.pairing import comparable
from torchtitan_lite.evidence.training import Training
from torchtitan_lite.results.model import Comparison, Divergence, ErrorSeries, Finding, LayerError, ParameterError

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


@dataclass
class Compared:
    """It keeps only what a result shows, since a test can have thousands of steps."""

    evidence: Evidence
    reference: Evidence
    """Both with their parameters under the same names."""
    label: str
    tolerances: Tolerances
    divergence: Divergence | None = None
    finding: Finding | None = None
    """Of the divergence."""
    wrong_step: WrongStep | None = None
    """None if the two agree, or differ in their models or in their numbers of steps."""
    why_incomparable: str | None = None
    """What the two were given differently at the first step that differs."""
    exact_steps: int = 0
    """How many of the first steps have the same gradients and weights."""
    errors: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    """By quantity and step."""
    left_out: set[str] = field(default_factory=set)
    peaks: dict[tuple[str, str], ParameterError] = field(default_factory=dict)

    @property
    def description(self) -> str:
        """Of the divergence, on one line."""
        return self.finding.reason if self.finding else ""

    @property
    def agreeing_steps(self) -> tuple[int, ...]:
        return self.evidence.step_numbers[: self.divergence.step - 1 if self.divergence else None]

    @property
    def settings_differ(self) -> bool:
        """At the last step, when every change so far is in force. Too small an effect is hidden by rounding."""
        ours, theirs = (Side(side, side.training.steps[-1]) for side in (self.evidence, self.reference))
        return any(optimizer_settings(ours, theirs))

    @property
    def summary(self) -> str:
        steps = len(self.evidence.training.steps)
        if self.tolerances.precision is None:
            state = "weights, gradients, learning rate, optimizer state and random state"
            return f"{steps} steps equal {self.label} bit for bit: {state}"
        unknown = ("grad_norm", "gradient") if not self.evidence.training.steps[0].gradients else ()
        shown = [quantity for quantity in _SUMMARIZED if self.errors[quantity] and quantity not in unknown]
        largest = (
            f"{key} {share(max(self.errors[key].values()))} (tolerance {share(self.tolerances.of(key))})"
            for key in shown
        )
        sources = name_list(list(dict.fromkeys(map(self.tolerances.source, shown))))
        note = f"weights left out because their gradient is only rounding: {', '.join(sorted(self.left_out))}"
        return sentences(
            f"{steps} steps match {self.label}",
            f"largest errors: {', '.join(largest)}",
            f"the tolerances: {sources}",
            note if self.left_out else None,
        )

    def for_report(self, check: str, folder: str, steps: int) -> Comparison:
        ranked = sorted(self.peaks.values(), key=lambda peak: -(peak.error or 0) / (peak.tolerance or 1))
        layers: list[LayerError] = self.wrong_step.first_wrong.errors if self.wrong_step else []
        series = [
            ErrorSeries(
                quantity=quantity,
                tolerance=self.tolerances.of(quantity),
                errors=[self.errors[quantity].get(number) for number in range(1, steps + 1)],
                tolerance_source=self.tolerances.source(quantity),
            )
            for quantity in _PLOTTED
            if self.errors[quantity]
        ]
        worst = ranked[:_WORST_SHOWN]
        return Comparison(
            check=check, reference=self.label, folder=folder, series=series, layers=layers, worst_parameters=worst
        )


def compare(
    evidence: Evidence, reference: Evidence, tolerances: Tolerances, label: str, only_given: bool = False
) -> Compared:
    """`label` is what messages call the reference. With `only_given`, no default tolerance counts."""
    ours, theirs = comparable(evidence.training, reference.training)
    result = Compared(replace(evidence, training=ours), replace(reference, training=theirs), label, tolerances)
    if problem := _different_model(ours, theirs):
        name, how = problem
        result.divergence = Divergence(step=1, quantity="parameters", parameter=name, pattern=how, stage="start")
        fix = "build the same parameters on any number of ranks"
        result.finding = Finding(what=f"its model is not that of {label}: {how}", fix=fix, step=None, stage=None)
        result.why_incomparable = f"its model differs: {how}; {fix}"
        return result
    result.left_out = driven_by_rounding(theirs, tolerances.of("gradient"))
    for step in compare_steps(ours, theirs, result.left_out, exact=tolerances.precision is None):
        if isinstance(reference, Taped):  # It updates at the ranks' rates. `schedules.py` compares its own with them.
            del step.differences["lr"]
        _add_step(result, step, only_given)
    if not result.divergence and (len(ours.steps) != len(theirs.steps) or not ours.steps):
        what = f"it took {plural(len(ours.steps), 'step')}, and {label} took {len(theirs.steps)}"
        result.finding = Finding(what=what, fix="give both the same number of steps and global batch", step=None)
        first_missing = min(len(ours.steps), len(theirs.steps)) + 1
        result.divergence = Divergence(step=first_missing, quantity="steps", pattern=what)
    return result


def _different_model(training: Training, reference: Training) -> tuple[str, str] | None:
    for name in {**reference.shapes, **training.shapes} if training.steps and reference.steps else ():
        ours, theirs = training.shapes.get(name), reference.shapes.get(name)
        if ours is None or theirs is None:
            return name, f"{name} is only in {'the reference' if ours is None else 'this test'}"
        if ours != theirs:
            return name, f"{name} has shape {list(ours)}, not {list(theirs)}"
    return None


def _add_step(result: Compared, step: StepComparison, only_given: bool) -> None:
    number, differences, tolerances = step.ours.number, dict(step.differences), result.tolerances
    was_exact = result.exact_steps == number - 1
    if result.evidence.manifest.is_script_resume and step.ours.job > 1:
        del differences["starting_weights"]  # `restored` allows for a script that changes them between steps.
    if follows_exact_resume(result, number) and tolerances.precision not in (None, "float64"):
        tolerances = replace(tolerances, precision="float32")
    for quantity, difference in differences.items():
        result.errors[quantity][number] = difference.error
    if result.divergence:
        return
    counted = [found for found in differences.values() if not only_given or tolerances.is_given(found.quantity)]
    if too_large := [found for found in counted if found.error > tolerances.of(found.quantity)]:
        sides = Side(result.evidence, step.ours), Side(result.reference, step.theirs)
        _explain(result, WrongStep(*sides, step, tolerances, too_large))
        result.peaks.clear()  # Errors before the first bad step are only rounding.
    elif was_exact and not differences["gradient"].error and not differences["weights"].error:
        result.exact_steps = number
    for quantity in ("gradient", "weights"):
        for name, error in step.by_parameter[quantity].items():
            if error > ((peak.error or 0) if (peak := result.peaks.get((name, quantity))) else 0):
                result.peaks[name, quantity] = ParameterError(
                    parameter=name, quantity=quantity, step=number, error=error, tolerance=tolerances.of(quantity)
                )


def follows_exact_resume(result: Compared, number: int) -> bool:
    """From identical weights, a resumed step on the CPU differs only by the order of float32 sums over the ranks."""
    evidence, step = result.evidence, result.evidence.training.steps[number - 1]
    if not step.is_first_of_job or step.job == 1 or result.exact_steps != number - 1:
        return False
    dtypes = {shard.dtype for records in evidence.jobs[0].ranks.values() for shard in records.parameters}
    same_ranks = evidence.training.steps_by_rank[step.job - 1].keys() == result.reference.jobs[0].ranks.keys()
    return evidence.manifest.device != "cuda" and dtypes <= {"float32", "float64"} and same_ranks


def _explain(result: Compared, step: WrongStep) -> None:
    found, first, tolerances = causes(step), step.too_large[0], step.tolerances
    (stage, cause), quantity, error = found[0], first.quantity, first.error
    is_factor = step.gradient_factor is not None and quantity in ("gradient", "grad_norm")
    if is_factor:  # A common factor gives each gradient's error exactly, and fingerprints only estimate it.
        error = result.errors["gradient"][step.number] = abs((step.gradient_factor or 0) - 1)
        step.errors.by_parameter["gradient"] = dict.fromkeys(step.errors.by_parameter["gradient"], error)
    hides_parameters = is_factor or (cause.is_input and quantity != "starting_weights")
    result.wrong_step = step
    result.why_incomparable = next((str(cause) for _, cause in found if cause.is_input), None)
    result.divergence = divergence = Divergence(
        step=step.number,
        quantity="weights" if quantity == "starting_weights" else quantity,
        parameter=first.parameter,
        error=error if math.isfinite(error) else None,
        tolerance=tolerances.of(quantity),
        pattern=cause.what,
        module=step.first_wrong.module if quantity == "gradient" else None,
        stage=stage,
    )
    differs = f"the {_NOUNS.get(quantity, quantity)}" + (f" of {first.parameter}" if first.parameter else "")
    differs += f" differs from the reference ({result.label})"
    extra = extra_precision(result.evidence, result.reference, result.tolerances)
    evidence = [
        *cause.evidence,
        f"at step {step.number} {differs if cause.what else 'it differs'}{_amount(divergence, tolerances)}",
        None if hides_parameters else step.which_differ(quantity),
        f"this is the first step of job {step.ours.job.number}, after a restart" if step.ours.is_resume else None,
        extra and f"it {extra}, and the reference does not (if that is meant, set a tolerance)",
    ]
    where = divergence.model_dump(include={"step", "stage", "module"})
    result.finding = Finding(what=cause.what or f"{differs} at step {step.number}", fix=cause.fix, **where).adding(
        *evidence
    )


def _amount(found: Divergence, tolerances: Tolerances) -> str:
    is_estimate = found.parameter or found.quantity == "update"  # It comes from fingerprints.
    error = f" by {'about ' if is_estimate else ''}{share(found.error, found.tolerance)}" if found.error else ""
    allowed = f"tolerance {share(found.tolerance, found.error)}, " if found.tolerance else ""
    return f"{error} ({allowed}{tolerances.source(found.quantity)})"


def observed_losses(compared: Compared) -> list[tuple[float, float, float]]:
    """For each step with a loss on both sides: ours, theirs and the error."""
    steps = zip(compared.evidence.training.steps, compared.reference.training.steps, strict=False)
    pairs = [(ours.loss, theirs.loss) for ours, theirs in steps if ours.loss is not None and theirs.loss is not None]
    return [(ours, theirs, relative(ours, theirs)) for ours, theirs in pairs]
