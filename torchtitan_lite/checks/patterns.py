"""Says in words what the differing parameters have in common."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from torchtitan_lite.analysis.differences import gradient_errors
from torchtitan_lite.analysis.training import Fingerprints

_NAMES_SHOWN = 3


def common_factor(gradients: Fingerprints, reference: Fingerprints, tolerance: float) -> float | None:
    """The number that every gradient is the reference times, if there is one."""
    if gradients.keys() != reference.keys() or not reference:
        return None
    ours, theirs = (np.concatenate([side[name][1:] for name in reference]) for side in (gradients, reference))
    if not np.isfinite(ours).all() or not theirs.any():
        return None
    factor = float(ours @ theirs / (theirs @ theirs))
    scaled = {name: np.r_[row[0] * abs(factor), row[1:] * factor] for name, row in reference.items()}
    return factor if max(gradient_errors(gradients, scaled).values()) <= max(tolerance, 1e-5) else None


def times_the_reference(factor: float, degrees: Mapping[str, int]) -> str:
    """`degrees` names the counts that a missing or doubled division could be."""
    text = f"{factor:.2f}" if abs(factor - 1) >= 0.01 and abs(factor) >= 0.1 else f"{factor:.5g}"
    for name, degree in degrees.items():
        for value, prefix in [(degree, ""), (1 / degree, "one over ")]:
            if degree > 1 and math.isclose(factor, value, rel_tol=0.01):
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
