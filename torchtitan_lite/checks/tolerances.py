"""Relative errors that correct jobs stay within. docs/checks.md has the measurements behind them."""

from collections.abc import Mapping
from dataclasses import dataclass

from torchtitan_lite.analysis.evidence import Evidence

# From the finest precision to the coarsest.
DEFAULTS: dict[str, dict[str, float]] = {
    "float32": {"lr": 1e-6, "loss": 1e-5, "grad_norm": 1e-5, "gradient": 2e-4, "weights": 2e-4, "update": 0.02},
    "tf32": {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5},
    "float16": {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5},
    "bfloat16": {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5},
    "float8": {"lr": 1e-6, "loss": 1e-2, "grad_norm": 0.1, "gradient": 0.5, "weights": 0.2, "update": 0.5},
}
_SHARES_TOLERANCE_OF = {"starting_weights": "weights", "clipped_grad_norm": "grad_norm", "buffers": "weights"}


@dataclass(frozen=True)
class Tolerances:
    by_quantity: Mapping[str, float]

    def of(self, quantity: str) -> float:
        return self.by_quantity.get(_SHARES_TOLERANCE_OF.get(quantity, quantity), 0.0)


EXACT = Tolerances({})


def tolerances_for(evidence: Evidence, reference: Evidence) -> Tolerances:
    sides = (evidence, reference)
    precisions = [name for side in sides for name in (side.training.precision, *side.manifest.hidden_precisions)]
    coarsest = max(precisions, key=list(DEFAULTS).index)
    return Tolerances(DEFAULTS[coarsest] | evidence.manifest.tolerance.model_dump(exclude_none=True))
