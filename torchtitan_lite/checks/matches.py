"""It matches its reference: step by step, in every figure that the probe recorded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from torchtitan_lite.analysis import differences
from torchtitan_lite.analysis.differences import Difference, relative, worst
from torchtitan_lite.analysis.training import Fingerprints, TrainedStep, Training
from torchtitan_lite.checks.finding import Finding, failed, not_checked, passed
from torchtitan_lite.checks.patterns import common_factor, times_the_reference, which_parameters
from torchtitan_lite.checks.tolerances import EXACT, Limits
from torchtitan_lite.results.model import Comparison, Divergence, ErrorSeries, ParameterError

_WORST_SHOWN = 10
_LIMIT_OF = {"starting_weights": "weights", "clipped_grad_norm": "grad_norm", "buffers": "weights"}
_PLOTTED = ("loss", "grad_norm", "lr", "gradient", "clipped_grad_norm", "weights")
_IN_WORDS = {
    "starting_weights": "starting value",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "clipped_grad_norm": "gradient norm after clipping",
    "weights": "value",
    "buffers": "value",
    "update": "update of the weights",
    "optimizer_state": "optimizer state",
    "random_state": "random state",
}


@dataclass(frozen=True)
class Reference:
    name: str
    """In words, such as "one rank"."""
    training: Training
    folder: str | None = None


@dataclass
class _StepPair:
    ours: TrainedStep
    theirs: TrainedStep
    by_parameter: dict[str, dict[str, float]] = field(default_factory=dict)
    differences: dict[str, Difference] = field(default_factory=dict)
    """By quantity, causes before their effects."""


def check_matches(
    name: str, training: Training, reference: Reference, limits: Limits, degrees: Mapping[str, int]
) -> Finding:
    """With `EXACT` limits the two must be equal bit for bit, optimizer and random state included."""
    theirs = reference.training
    if problem := _different_models(training, theirs):
        divergence = Divergence(step=1, quantity="parameters", parameter=problem[0], pattern=problem[1])
        return failed(name, f"its model is not that of {reference.name}: {problem[1]}", divergence)
    left_out = differences.driven_by_rounding(theirs, limits["gradient"])
    pairs = list(_pairs(training, theirs, left_out, exact=limits is EXACT))
    comparison = _comparison(name, reference, pairs, limits)
    return replace(_verdict(name, training, reference, pairs, limits, degrees, left_out), comparison=comparison)


def check_seen_loss(training: Training, reference: Reference, limits: Limits) -> Finding | None:
    """For a loss that the probe only saw in `backward`: it may be local, summed or scaled, so it never fails."""
    steps = list(zip(training.steps, reference.training.steps, strict=False))
    if all(ours.loss_is_reported and theirs.loss_is_reported for ours, theirs in steps):
        return None
    advice = "so gradients and weights decided; report the global loss with torchtitan_lite.log_metrics"
    losses = [(ours.loss, theirs.loss) for ours, theirs in steps if ours.loss is not None and theirs.loss is not None]
    if len(losses) < len(steps):
        return not_checked("loss", f"no scalar loss was seen in backward, {advice}")
    error = max(relative(ours, theirs) for ours, theirs in losses)
    if error <= limits["loss"]:
        return passed("loss", f"the mean over the ranks is within {error:.1e} of {reference.name}")
    ratios = [ours / theirs if theirs else math.inf for ours, theirs in losses]
    steady = math.isclose(min(ratios), max(ratios), rel_tol=10 * limits["loss"])
    how = f"{ratios[0]:.3g} times" if steady else f"up to {error:.1e} from"
    return not_checked("loss", f"it is {how} that of {reference.name} and may be local, summed or scaled, {advice}")


def _different_models(training: Training, reference: Training) -> tuple[str, str] | None:
    if not training.steps or not reference.steps:
        return None
    for name in {**reference.shapes, **training.shapes}:
        ours, theirs = training.shapes.get(name), reference.shapes.get(name)
        if ours is None or theirs is None:
            return name, f"{name} is only in {'the reference' if ours is None else 'this test'}"
        if ours != theirs:
            return name, f"{name} has shape {list(ours)}, not {list(theirs)}"
    return None


def _pairs(training: Training, reference: Training, left_out: set[str], exact: bool) -> Iterator[_StepPair]:
    our_weights: Fingerprints = {}
    their_weights: Fingerprints = {}
    for ours, theirs in zip(training.steps, reference.steps, strict=False):
        pair = _StepPair(ours, theirs)
        for quantity, our_rows, their_rows in [
            ("starting_weights", ours.starting_weights, their_weights | theirs.starting_weights),
            ("weights", ours.weights, theirs.weights),
        ]:
            errors = differences.weight_errors(our_rows, their_rows, reference.shapes)
            pair.by_parameter[quantity] = {name: error for name, error in errors.items() if name not in left_out}
        pair.by_parameter["gradient"] = differences.gradient_errors(ours.gradients, theirs.gradients)
        their_buffers = theirs.buffers if training.steps_by_rank[1:] else {}
        pair.by_parameter["buffers"] = differences.weight_errors(ours.buffers, their_buffers, reference.buffer_shapes)
        found = [
            worst("starting_weights", pair.by_parameter["starting_weights"]),
            Difference("lr", differences.rate_error(ours.rates, theirs.rates)),
            worst("gradient", pair.by_parameter["gradient"]),
            Difference("grad_norm", relative(ours.grad_norm, theirs.grad_norm)),
        ]
        if ours.loss is not None and theirs.loss is not None and ours.loss_is_reported and theirs.loss_is_reported:
            found.append(Difference("loss", relative(ours.loss, theirs.loss)))
        found.append(Difference("clipped_grad_norm", relative(ours.clipped_grad_norm, theirs.clipped_grad_norm)))
        found.append(worst("weights", pair.by_parameter["weights"]))
        if exact:
            found += _bitwise(ours, theirs) if found[-1].error == 0 else []
        elif ours.is_first_of_job and our_weights:
            # What a resume loses can be small beside the weights, but not beside one step's change in them.
            kept = {name: row for name, row in theirs.weights.items() if name not in left_out}
            error = differences.update_error((our_weights, ours.weights), (their_weights, kept))
            found.append(Difference("update", error))
        if pair.by_parameter["buffers"]:
            found.append(worst("buffers", pair.by_parameter["buffers"]))
        our_weights |= ours.weights
        their_weights |= theirs.weights
        pair.differences = {difference.quantity: difference for difference in found}
        yield pair


def _bitwise(ours: TrainedStep, theirs: TrainedStep) -> Iterator[Difference]:
    for piece, copies in theirs.replicas.items():
        if [copy.checksum for copy in ours.replicas.get(piece, [])] != [copy.checksum for copy in copies]:
            yield Difference("weights", math.inf, piece.name)
            break
    for kind, checksums in theirs.state.items():
        yield Difference(kind, 0.0 if ours.state.get(kind) == checksums else math.inf)


def _limit(quantity: str, limits: Limits) -> float:
    return limits.get(_LIMIT_OF.get(quantity, quantity), 0.0)


def _verdict(
    name: str,
    training: Training,
    reference: Reference,
    pairs: list[_StepPair],
    limits: Limits,
    degrees: Mapping[str, int],
    left_out: set[str],
) -> Finding:
    for before, pair in zip([None, *pairs], pairs, strict=False):
        for difference in pair.differences.values():
            if difference.error > (limit := _limit(difference.quantity, limits)):
                pattern = _creeping(before, difference, limit) or _pattern(pair, difference, limits, degrees)
                divergence = Divergence(
                    step=pair.ours.number,
                    quantity="weights" if difference.quantity == "starting_weights" else difference.quantity,
                    parameter=difference.parameter,
                    error=difference.error if math.isfinite(difference.error) else None,
                    tolerance=limit,
                    pattern=pattern,
                )
                return failed(name, _sentence(difference, divergence, reference), divergence)
    ours, theirs = len(training.steps), len(reference.training.steps)
    if ours != theirs:
        detail = f"it took {ours} steps, and {reference.name} took {theirs}"
        return failed(name, detail, Divergence(step=len(pairs) + 1, quantity="steps", pattern=detail))
    if not pairs:
        return failed(name, f"neither it nor {reference.name} took a step, so there is nothing to compare")
    if limits is EXACT:
        state = "weights, gradients, learning rate, optimizer state and random state"
        return passed(name, f"{ours} steps equal {reference.name} bit for bit: {state}")
    largest = {
        quantity: max(pair.differences[quantity].error for pair in pairs if quantity in pair.differences)
        for quantity in ("loss", "grad_norm", "gradient", "weights", "update", "buffers")
        if any(quantity in pair.differences for pair in pairs)
    }
    figures = ", ".join(f"{what} {error:.1e} (limit {_limit(what, limits):g})" for what, error in largest.items())
    note = f"; weights left out because their gradient is only rounding: {', '.join(sorted(left_out))}"
    return passed(name, f"{ours} steps match {reference.name}; largest errors: {figures}{note if left_out else ''}")


def _creeping(before: _StepPair | None, difference: Difference, limit: float) -> str | None:
    earlier = before.differences.get(difference.quantity) if before else None
    if earlier is None or earlier.error < limit / 10 or difference.error > 3 * limit:
        return None
    return f"it was {earlier.error:.1e} a step before; a small fault grows so, and rounding too at a high learning rate"


def _sentence(difference: Difference, divergence: Divergence, reference: Reference) -> str:
    what = f"the {_IN_WORDS.get(difference.quantity, difference.quantity)}"
    what += f" of {difference.parameter}" if difference.parameter else ""
    amount = f" by {divergence.error:.1e}" if divergence.error is not None else ""
    allowed = f"tolerance {divergence.tolerance:g}" if divergence.tolerance else "it must be exact"
    pattern = f": {divergence.pattern}" if divergence.pattern else ""
    return f"at step {divergence.step} {what} differs from {reference.name}{amount} ({allowed}){pattern}"


def _pattern(pair: _StepPair, difference: Difference, limits: Limits, degrees: Mapping[str, int]) -> str | None:
    ours, theirs, quantity = pair.ours, pair.theirs, difference.quantity
    limit, notes = _limit(quantity, limits), []
    factor = common_factor(ours.gradients, theirs.gradients, limits["gradient"])
    if quantity in ("gradient", "grad_norm") and factor is not None and abs(factor - 1) > limit:
        notes.append(f"every gradient is {times_the_reference(factor, degrees)}")
    elif differing := [name for name, error in pair.by_parameter.get(quantity, {}).items() if error > limit]:
        notes.append(which_parameters(differing, list(pair.by_parameter[quantity])))
    if quantity == "gradient" and factor is None and ours.loss is not None and theirs.loss is not None:
        if relative(ours.loss, theirs.loss) <= limits["loss"]:
            notes.append("the loss agrees")
        elif "loss" in pair.differences:
            notes.append("the loss differs too, from equal weights, which points at the data or the forward pass")
    elif quantity == "lr":
        notes.append(" against ".join(", ".join(f"{rate:.6g}" for rate in step.rates) for step in (ours, theirs)))
    elif quantity == "clipped_grad_norm":
        norms = f"{ours.clipped_grad_norm:.6g} against {theirs.clipped_grad_norm:.6g}"
        notes.append(f"{norms}; the gradients agree before clipping")
    elif quantity == "weights":
        notes.append("the gradients and the learning rate agree, which points at the optimizer's state or settings")
    elif quantity == "update":
        notes.append("this points at weights or optimizer state that were not restored")
    elif quantity == "buffers":
        notes.append("it is a buffer, and the parameters agree")
    elif quantity == "loss":
        notes.append("the gradients agree, so only the reported loss is off")
    if ours.is_first_of_job and ours.job > 1:
        notes.append(f"this is the first step of run {ours.job}")
    return "; ".join(notes) or None


def _comparison(name: str, reference: Reference, pairs: list[_StepPair], limits: Limits) -> Comparison:
    series = [
        ErrorSeries(
            quantity=quantity,
            tolerance=_limit(quantity, limits),
            errors=[pair.differences[quantity].error if quantity in pair.differences else None for pair in pairs],
        )
        for quantity in _PLOTTED
        if any(quantity in pair.differences for pair in pairs)
    ]
    # Later steps only show the spread of the first fault.
    is_bad = [any(d.error > _limit(d.quantity, limits) for d in pair.differences.values()) for pair in pairs]
    telling = [pairs[is_bad.index(True)]] if any(is_bad) else pairs
    peaks: dict[tuple[str, str], tuple[float, int]] = {}
    for pair in telling:
        for quantity in ("gradient", "weights"):
            for parameter, error in pair.by_parameter[quantity].items():
                if error > peaks.get((parameter, quantity), (0.0, 0))[0]:
                    peaks[parameter, quantity] = error, pair.ours.number
    ranked = sorted(peaks.items(), key=lambda peak: -peak[1][0] / (limits[peak[0][1]] or 1))[:_WORST_SHOWN]
    return Comparison(
        check=name,
        reference=reference.name,
        folder=reference.folder,
        steps=[step.as_result() for step in reference.training.steps],
        series=series,
        worst_parameters=[
            ParameterError(parameter=parameter, quantity=quantity, step=step, error=error, tolerance=limits[quantity])
            for (parameter, quantity), (error, step) in ranked
        ],
    )
