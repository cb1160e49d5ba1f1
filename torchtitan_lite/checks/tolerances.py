"""Relative errors that correct runs stay within. docs/checks.md has the measurements behind them."""

from collections.abc import Iterable
from dataclasses import asdict

from torchtitan_lite.suite.model import Tolerance

Limits = dict[str, float]

# From the finest precision to the coarsest.
DEFAULTS: dict[str, Limits] = {
    "float32": {"lr": 1e-6, "loss": 1e-5, "grad_norm": 1e-5, "gradient": 2e-4, "weights": 2e-4, "update": 0.02},
    "tf32": {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5},
    "float16": {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5},
    "bfloat16": {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5},
    "float8": {"lr": 1e-6, "loss": 1e-2, "grad_norm": 0.1, "gradient": 0.5, "weights": 0.2, "update": 0.5},
}
EXACT: Limits = dict.fromkeys(DEFAULTS["float32"], 0.0)


def limits_for(precisions: Iterable[str], own: Tolerance) -> Limits:
    coarsest = max(precisions, key=list(DEFAULTS).index)
    return DEFAULTS[coarsest] | {name: value for name, value in asdict(own).items() if value is not None}
