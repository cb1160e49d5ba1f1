"""How far one step is from the same step of a reference."""

import math
from dataclasses import dataclass

import numpy as np

from torchtitan_lite.analysis.training import Fingerprints, Training, global_norm
from torchtitan_lite.core.fingerprints import PROJECTIONS, Floats

# A gradient far below the others is mostly rounding from the sums that made it, so its error is taken
# relative to this share of the global norm.
GRADIENT_FLOOR = 1e-3
# The same for an update, as a share of the weights' norm: their fingerprints are stored in float32.
UPDATE_FLOOR = 5e-5


@dataclass(frozen=True)
class Difference:
    quantity: str
    error: float
    parameter: str | None = None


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


def gradient_errors(gradients: Fingerprints, reference: Fingerprints) -> dict[str, float]:
    """A parameter with no gradient on one side counts as having a zero one."""
    floor = GRADIENT_FLOOR * global_norm(reference)
    errors = {}
    for name in {**reference, **gradients}:
        ours = gradients[name] if name in gradients else np.zeros_like(reference[name])
        theirs = reference[name] if name in reference else np.zeros_like(ours)
        errors[name] = _share(distance(ours, theirs), max(theirs[0], floor))
    return errors


def weight_errors(
    weights: Fingerprints, reference: Fingerprints, shapes: dict[str, tuple[int, ...]]
) -> dict[str, float]:
    """Relative to the parameter's norm or, for one that starts near zero such as a bias, to the model's scale."""
    names = [name for name in reference if name in weights]
    sizes = {name: math.prod(shapes[name]) for name in reference}
    typical_value = global_norm(reference) / math.sqrt(max(sum(sizes.values()), 1))
    scales = {name: max(reference[name][0], typical_value * math.sqrt(sizes[name])) for name in names}
    return {name: _share(distance(weights[name], reference[name]), scales[name]) for name in names}


def update_error(ours: tuple[Fingerprints, Fingerprints], reference: tuple[Fingerprints, Fingerprints]) -> float:
    """Each pair is the weights before and after. The error is relative to the reference's move, over all parameters."""
    names = [name for name in reference[1] if all(name in weights for weights in (*ours, reference[0]))]
    our_move, their_move = (
        np.array([after[name][1:] - before[name][1:] for name in names]) for before, after in (ours, reference)
    )
    floor = UPDATE_FLOOR * math.sqrt(PROJECTIONS) * global_norm(reference[1])
    error = float(np.linalg.norm(our_move - their_move))
    return math.inf if math.isnan(error) else _share(error, max(float(np.linalg.norm(their_move)), floor))


def driven_by_rounding(reference: Training, noise: float) -> set[str]:
    """Parameters whose gradient is zero but for rounding, as an attention key's bias is.

    Adam scales that rounding up to full-size updates, so their weights differ between correct runs.
    """
    shares: dict[str, float] = {}
    for step in reference.steps:
        total = step.grad_norm
        for name, row in step.gradients.items():
            shares[name] = max(shares.get(name, 0.0), _share(row[0], total))
    return {name for name, share in shares.items() if 0 < share < noise * GRADIENT_FLOOR}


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
