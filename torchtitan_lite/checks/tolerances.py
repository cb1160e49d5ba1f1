"""The relative errors that a correct job stays within at each step. docs/checks.md has the measurements."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context

from torchtitan_lite.analysis.drift import Allowance
from torchtitan_lite.analysis.evidence import Evidence
from torchtitan_lite.core.records import GraphRecord

# What rounding does to a step from equal weights, from the finest precision to the coarsest.
DEFAULTS: dict[str, dict[str, float]] = {
    "float32": {"lr": 1e-6, "loss": 1e-5, "grad_norm": 1e-5, "gradient": 2e-4, "weights": 2e-4, "update": 0.02},
    "tf32": {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5},
    "float16": {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5},
    "bfloat16": {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5},
    "float8": {"lr": 1e-6, "loss": 1e-2, "grad_norm": 0.1, "gradient": 0.5, "weights": 0.2, "update": 0.5},
}
_SHARES_TOLERANCE_OF = {"starting_weights": "weights", "clipped_grad_norm": "grad_norm", "buffers": "weights"}
# The steady error in the size of one gradient that rounding stays below. Rounding changes its direction far more.
SCALE_TOLERANCES = {"tf32": 0.01, "float16": 0.01, "bfloat16": 0.01, "float8": 0.1}

SET_BY_THE_TEST = "set by the test"
FROM_DRIFT = "measured from the drift so far"
FROM_A_FLIP = "measured from branches that rounding flipped"
FROM_EXACT_STEPS = "float32's, since the steps before were exact"


@dataclass(frozen=True)
class Tolerances:
    by_quantity: Mapping[str, float]
    precision: str = "float32"
    sources: Mapping[str, str] = field(default_factory=dict)
    """For each quantity whose tolerance is not the precision's default."""
    by_weight: Mapping[str, float] = field(default_factory=dict)
    """For each parameter whose value may have drifted by more than the tolerance of `weights`."""

    def of(self, quantity: str, parameter: str | None = None) -> float:
        if quantity == "weights" and parameter in self.by_weight:
            return self.by_weight[str(parameter)]
        return self.by_quantity.get(self._key(quantity), 0.0)

    def source(self, quantity: str, parameter: str | None = None) -> str:
        if not self.of(quantity) and self._key(quantity) not in self.sources:
            return "it must be exact"
        if quantity == "weights" and parameter in self.by_weight:
            return FROM_DRIFT
        return self.sources.get(self._key(quantity), f"the default for {self.precision}")

    def changed(self, values: Mapping[str, float], source: str) -> "Tolerances":
        """A tolerance that the test sets is never changed."""
        new = {key: value for key, value in values.items() if self.source(key) != SET_BY_THE_TEST}
        return replace(
            self, by_quantity={**self.by_quantity, **new}, sources={**self.sources, **dict.fromkeys(new, source)}
        )

    def _key(self, quantity: str) -> str:
        return quantity if quantity in self.by_quantity else _SHARES_TOLERANCE_OF.get(quantity, quantity)


EXACT = Tolerances({})


def tolerances_for(evidence: Evidence, reference: Evidence) -> Tolerances:
    """For a step from equal weights. They follow the reference's precision, so that a stray cast widens nothing."""
    seen = [reference.training.precision, *reference.manifest.hidden_precisions]
    if _is_compiled(reference):  # Compiled code hides the precision of its operators.
        seen.append(evidence.training.precision)
    precision = max(seen, key=list(DEFAULTS).index)
    own = evidence.manifest.tolerance.model_dump(exclude_none=True)
    return Tolerances(DEFAULTS[precision] | own, precision, dict.fromkeys(own, SET_BY_THE_TEST))


def extra_precision(evidence: Evidence, tolerances: Tolerances) -> str | None:
    """A precision that the test computes in, and that is coarser than its reference's."""
    coarsest = max([evidence.training.precision, *evidence.manifest.hidden_precisions], key=list(DEFAULTS).index)
    return coarsest if DEFAULTS[coarsest]["gradient"] > DEFAULTS[tolerances.precision]["gradient"] else None


def _is_compiled(evidence: Evidence) -> bool:
    graphs = (graph for job in evidence.jobs for records in job.ranks.values() for graph in records.all(GraphRecord))
    return any(node.startswith("CompiledFunction") for graph in graphs for node in graph.nodes)


def widened(base: Tolerances, allowance: Allowance) -> Tolerances:
    """The tolerances of one step: the defaults, or what drift and flipped branches explain if that is more."""
    is_wide = allowance.gradient > base.of("gradient")
    explained = {
        "gradient": allowance.gradient,
        "grad_norm": allowance.gradient if is_wide else max(allowance.loss, allowance.norm),
        "loss": allowance.loss,
        "update": allowance.update,
        "buffers": max(allowance.buffers, allowance.gradient if is_wide else 0.0),
    }
    wider = {quantity: _rounded(value) for quantity, value in explained.items() if _rounded(value) > base.of(quantity)}
    tolerances = base.changed(wider, FROM_A_FLIP if allowance.flipped else FROM_DRIFT)
    if base.source("weights") == SET_BY_THE_TEST:
        return tolerances
    default = base.of("weights")
    return replace(
        tolerances, by_weight={name: _rounded(v) for name, v in allowance.weights.items() if v > 1.1 * default}
    )


def _rounded(value: float) -> float:
    """Upwards, so that an error within the allowance is within the tolerance."""
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(str(value)))
