"""Explains the first difference between a test and its reference."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from torchtitan_lite.analysis.differences import Difference, StepComparison, gradient_errors, relative
from torchtitan_lite.analysis.evidence import Evidence
from torchtitan_lite.analysis.training import Fingerprints
from torchtitan_lite.checks.tolerances import Tolerances

_NAMES_SHOWN = 3
_HINTS = {
    "weights": "the gradients and the learning rate agree, which points at the optimizer's state or settings",
    "update": "this points at weights or optimizer state that were not restored",
    "buffers": "it is a buffer, and the parameters agree",
    "loss": "the gradients agree, so only the reported loss is off",
}


def explain(
    evidence: Evidence, reference: Evidence, step: StepComparison, difference: Difference, tolerances: Tolerances
) -> str | None:
    """What the differing values have in common, and what that points at. `difference` is the first of `step`."""
    ours, theirs, quantity = step.ours, step.theirs, difference.quantity
    tolerance, notes = tolerances.of(quantity), []
    factor = _common_factor(ours.gradients, theirs.gradients, tolerances.of("gradient"))
    if quantity in ("gradient", "grad_norm") and factor is not None and abs(factor - 1) > tolerance:
        notes.append(f"every gradient is {_times_the_reference(factor, evidence.manifest.divisors)}")
    elif differing := [name for name, error in step.by_parameter.get(quantity, {}).items() if error > tolerance]:
        notes.append(which_parameters(differing, list(step.by_parameter[quantity])))
    if quantity == "gradient" and factor is None and ours.loss is not None and theirs.loss is not None:
        if relative(ours.loss, theirs.loss) <= tolerances.of("loss"):
            notes.append("the loss agrees")
        elif "loss" in step.differences:
            notes.append("the loss differs too, from equal weights, which points at the data or the forward pass")
    elif quantity == "lr":
        notes.append(" against ".join(", ".join(f"{rate:.6g}" for rate in side.rates) for side in (ours, theirs)))
    elif quantity == "clipped_grad_norm":
        norms = f"{ours.clipped_grad_norm:.6g} against {theirs.clipped_grad_norm:.6g}"
        notes.append(f"{norms}; the gradients agree before clipping")
    elif quantity in _HINTS:
        notes.append(_HINTS[quantity])
    if ours.is_first_of_job and ours.job > 1:
        notes.append(f"this is the first step of job {ours.job}")
    return "; ".join(notes) or None


def _common_factor(gradients: Fingerprints, reference: Fingerprints, tolerance: float) -> float | None:
    """The factor between each gradient and that of the reference, if all share one."""
    if gradients.keys() != reference.keys() or not reference:
        return None
    ours, theirs = (np.concatenate([side[name][1:] for name in reference]) for side in (gradients, reference))
    if not np.isfinite(ours).all() or not theirs.any():
        return None
    factor = float(ours @ theirs / (theirs @ theirs))
    scaled = {name: np.r_[row[0] * abs(factor), row[1:] * factor] for name, row in reference.items()}
    return factor if max(gradient_errors(gradients, scaled).values()) <= max(tolerance, 1e-5) else None


def _times_the_reference(factor: float, divisors: Mapping[str, int]) -> str:
    text = f"{factor:.2f}" if abs(factor - 1) >= 0.01 and abs(factor) >= 0.1 else f"{factor:.5g}"
    for name, divisor in divisors.items():
        for value, prefix in [(divisor, ""), (1 / divisor, "one over ")]:
            if divisor > 1 and math.isclose(factor, value, rel_tol=0.01):
                return f"{text} times the reference, which is {prefix}{name}"
    return f"{text} times the reference"


def which_parameters(differing: Sequence[str], everything: Sequence[str]) -> str:
    if len(differing) >= len(everything):
        return "every parameter differs"
    if len(differing) == 1:
        return f"only {differing[0]} differs"
    count = f"{len(differing)} of {len(everything)} parameters"
    if all("norm" in name.lower() for name in differing):
        return f"only the norm weights differ ({count})"
    kinds = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in differing))
    if len(kinds) <= _NAMES_SHOWN and len(kinds) < len(differing):
        return f"only {', '.join(kinds)} differ ({count})"
    more = ", ..." if len(differing) > _NAMES_SHOWN else ""
    return f"{count} differ: {', '.join(differing[:_NAMES_SHOWN])}{more}"
