"""How far each step of a test is from the same step of its reference."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from torchtitan_lite.core.fingerprints import PROJECTIONS, Floats
from torchtitan_lite.evidence.training import AVERAGE_PREFIX, Fingerprints, TrainedStep, Training, global_norm

# A gradient far below the others is mostly rounding from the sums that made it, so its error is taken
# relative to this share of the global norm.
GRADIENT_FLOOR = 1e-3
# A gradient is only rounding if it stays below this many times the error that the floor allows.
_ROUNDING_MARGIN = 5
# The floor of an update, as a share of the weights' norm: their fingerprints are stored in float32.
UPDATE_FLOOR = 5e-5


@dataclass(frozen=True)
class Difference:
    quantity: str
    error: float
    parameter: str | None = None


@dataclass
class StepComparison:
    ours: TrainedStep
    theirs: TrainedStep
    by_parameter: dict[str, dict[str, float]] = field(default_factory=dict)
    """By quantity, each parameter's error."""
    differences: dict[str, Difference] = field(default_factory=dict)
    """By quantity, with causes before their effects."""
    updates: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)
    """The projections of the change that the step made to each trained parameter: ours, then theirs."""


def compare_steps(training: Training, reference: Training, left_out: set[str], exact: bool) -> Iterator[StepComparison]:
    """The weights in `left_out` are not compared. With `exact`, checksums are compared too."""

    def is_comparable(buffer: str) -> bool:
        """A buffer may hold statistics of its own rank's data, so it needs the same number of ranks."""
        same_ranks = len(training.steps_by_rank[0]) == len(reference.steps_by_rank[0])
        return same_ranks or bool(AVERAGE_PREFIX.match(buffer) and buffer.partition(".")[2] in reference.shapes)

    our_weights: Fingerprints = {}
    their_weights: Fingerprints = {}
    for ours, theirs in zip(training.steps, reference.steps, strict=False):
        step = StepComparison(ours, theirs)
        for quantity, our_rows, their_rows in [
            ("starting_weights", ours.starting_weights, their_weights | theirs.starting_weights),
            ("weights", ours.weights, theirs.weights),
        ]:
            errors = weight_errors(our_rows, their_rows, reference.shapes)
            step.by_parameter[quantity] = {name: error for name, error in errors.items() if name not in left_out}
        step.by_parameter["gradient"] = gradient_errors(ours.gradients, theirs.gradients, left_out)
        their_buffers = {name: row for name, row in theirs.buffers.items() if is_comparable(name)}
        step.by_parameter["buffers"] = weight_errors(ours.buffers, their_buffers, reference.buffer_shapes)
        found = [
            worst("starting_weights", step.by_parameter["starting_weights"]),
            Difference("lr", rate_error(ours.rates, theirs.rates)),
            worst("gradient", step.by_parameter["gradient"]),
            Difference("grad_norm", relative(ours.grad_norm, theirs.grad_norm)),
        ]
        if ours.loss is not None and theirs.loss is not None and ours.loss_is_reported and theirs.loss_is_reported:
            found.append(Difference("loss", relative(ours.loss, theirs.loss)))
        found.append(Difference("clipped_grad_norm", relative(ours.clipped_grad_norm, theirs.clipped_grad_norm)))
        found.append(worst("weights", step.by_parameter["weights"]))
        if exact:
            found += _checksum_differences(ours, theirs) if found[-1].error == 0 else []
        else:
            # A wrong update can be small beside the weights. A resume's losses count as part of the next update.
            before, their_before = ours.starting_weights | our_weights, theirs.starting_weights | their_weights
            after, their_after = ours.weights, theirs.weights
            step.updates = {
                name: (after[name][1:] - before[name][1:], their_after[name][1:] - their_before[name][1:])
                for name in (*step.by_parameter["gradient"], *training.unknown_gradients)
                if name in step.by_parameter["weights"] and name in before and name in their_before
            }
            found.append(Difference("update", update_error(step.updates, their_after)))
        if step.by_parameter["buffers"]:
            found.append(worst("buffers", step.by_parameter["buffers"]))
        our_weights |= ours.weights
        their_weights |= theirs.weights
        step.differences = {difference.quantity: difference for difference in found}
        yield step


def _checksum_differences(ours: TrainedStep, theirs: TrainedStep) -> Iterator[Difference]:
    for shard, replicas in theirs.replicas.items():
        if [copy.checksum for copy in ours.replicas.get(shard, [])] != [copy.checksum for copy in replicas]:
            yield Difference("weights", math.inf, shard.name)
            break
    for kind, checksums in theirs.state.items():
        yield Difference(kind, 0.0 if ours.state.get(kind) == checksums else math.inf)


def relative(value: float, reference: float) -> float:
    if value == reference:
        return 0.0
    error = abs(value - reference) / abs(reference) if reference else math.inf
    return math.inf if math.isnan(error) else error


def distance(fingerprint: Floats, reference: Floats) -> float:
    """An estimate of the norm of the two tensors' difference."""
    with np.errstate(invalid="ignore"):
        norm_gap, *projection_gaps = (fingerprint - reference).tolist()
    estimate = max(math.hypot(*projection_gaps) / math.sqrt(len(projection_gaps)), abs(norm_gap))
    return math.inf if math.isnan(estimate) else estimate


def gradient_errors(
    gradients: Fingerprints, reference: Fingerprints, only_rounding: Collection[str] = ()
) -> dict[str, float]:
    """A parameter with no gradient on one side counts as having a zero one."""
    floor = GRADIENT_FLOOR * global_norm(reference)
    errors = {}
    for name in {**reference, **gradients}:
        ours = gradients[name] if name in gradients else np.zeros_like(reference[name])
        theirs = reference[name] if name in reference else np.zeros_like(ours)
        errors[name] = _share(
            distance(ours, theirs), max(theirs[0], floor * (2 * _ROUNDING_MARGIN if name in only_rounding else 1))
        )
    return errors


def weight_errors(
    weights: Fingerprints, reference: Fingerprints, shapes: dict[str, tuple[int, ...]]
) -> dict[str, float]:
    scales = weight_scales(reference, shapes)
    return {
        name: _share(distance(weights[name], row), scales[name]) for name, row in reference.items() if name in weights
    }


def weight_scales(weights: Fingerprints, shapes: dict[str, tuple[int, ...]]) -> dict[str, float]:
    """A parameter's norm or, for one that starts near zero such as a bias, the norm at the model's typical value."""
    sizes = {name: math.prod(shapes[name]) for name in weights}
    typical_value = global_norm(weights) / math.sqrt(max(sum(sizes.values()), 1))
    return {name: max(row[0], typical_value * math.sqrt(sizes[name])) for name, row in weights.items()}


def update_error(updates: Mapping[str, tuple[Floats, Floats]], weights: Fingerprints) -> float:
    """Over all parameters, and relative to the reference's update."""
    ours, theirs = (np.array([pair[side] for pair in updates.values()]) for side in (0, 1))
    floor = UPDATE_FLOOR * math.sqrt(PROJECTIONS) * global_norm({name: weights[name] for name in updates})
    error = float(np.linalg.norm(ours - theirs))
    return math.inf if math.isnan(error) else _share(error, max(float(np.linalg.norm(theirs)), floor))


def driven_by_rounding(reference: Training, noise: float) -> set[str]:
    """Parameters whose gradient is zero but for rounding, as an attention key's bias is.

    Adam scales that rounding up to full-size updates, so their weights differ between correct runs.
    """
    shares: dict[str, float] = {}
    for step in reference.steps:
        total = step.grad_norm
        for name, row in step.gradients.items():
            shares[name] = max(shares.get(name, 0.0), _share(row[0], total))
    return {name for name, share in shares.items() if 0 < share < _ROUNDING_MARGIN * noise * GRADIENT_FLOOR}


def rate_error(rates: list[float], reference: list[float]) -> float:
    if len(rates) != len(reference):
        return math.inf
    return max(map(relative, sorted(rates), sorted(reference)), default=0.0)


def worst(quantity: str, errors: dict[str, float]) -> Difference:
    name = max(errors, key=errors.__getitem__, default=None)
    return Difference(quantity, 0.0 if name is None else errors[name], name)


def _share(part: float, whole: float) -> float:
    if part == 0:
        return 0.0
    return float(part / whole) if whole > 0 and math.isfinite(whole) else math.inf
