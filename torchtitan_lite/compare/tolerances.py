"""The relative errors that rounding gives a step from equal weights. They never widen. See docs/checks.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torchtitan_lite.core.records import GraphRecord
from torchtitan_lite.evidence.load import Evidence

_16_BITS = {"lr": 1e-6, "loss": 2e-3, "grad_norm": 2e-2, "gradient": 0.1, "weights": 5e-2, "update": 0.5}
# From the finest precision to the coarsest.
DEFAULTS: dict[str, dict[str, float]] = {
    "float64": dict.fromkeys(_16_BITS, 1e-6),
    "float32": {"lr": 1e-6, "loss": 1e-5, "grad_norm": 1e-5, "gradient": 2e-4, "weights": 2e-4, "update": 0.02},
    "tf32": _16_BITS,
    "float16": _16_BITS,
    "bfloat16": _16_BITS,
    "float8": {"lr": 1e-6, "loss": 1e-2, "grad_norm": 0.1, "gradient": 0.5, "weights": 0.2, "update": 0.5},
}
_SHARES_TOLERANCE_OF = {"starting_weights": "weights", "clipped_grad_norm": "grad_norm", "buffers": "weights"}


@dataclass(frozen=True)
class Tolerances:
    precision: str | None
    """None where the two sides must be equal bit for bit."""
    given: Mapping[str, float] = field(default_factory=dict)
    """Those that the test sets."""

    def of(self, quantity: str) -> float:
        key = _SHARES_TOLERANCE_OF.get(quantity, quantity)
        return self.given.get(key, DEFAULTS[self.precision].get(key, 0.0) if self.precision else 0.0)

    def is_given(self, quantity: str) -> bool:
        return _SHARES_TOLERANCE_OF.get(quantity, quantity) in self.given

    def source(self, quantity: str) -> str:
        if self.is_given(quantity):
            return "set by the test"
        return f"the default for {self.precision}" if self.of(quantity) else "it must be exact"

    @property
    def expects_a_difference(self) -> bool:
        """A tolerance of the test's own says that the two sides need not train exactly the same."""
        return not self.given.keys().isdisjoint(_16_BITS.keys() - {"loss"})

    def in_float64(self) -> "Tolerances":
        return self if self.expects_a_difference else replace(self, precision="float64")


EXACT = Tolerances(None)


def tolerances_for(evidence: Evidence, reference: Evidence) -> Tolerances:
    """They follow the reference's precision, so that a stray cast in the test widens nothing."""
    seen = [_coarsest(reference)]
    if _is_compiled(reference):  # Compiled code hides the precision of its operators.
        seen.append(evidence.training.precision)
    return Tolerances(max(seen, key=list(DEFAULTS).index), evidence.manifest.tolerance.model_dump(exclude_none=True))


def extra_precision(evidence: Evidence, reference: Evidence, tolerances: Tolerances) -> str | None:
    """How the test is less precise than its reference, which a repeat in float64 would hide."""
    if tolerances.precision in (None, "float64"):
        return None
    ours, theirs = _coarsest(evidence), str(tolerances.precision)
    if DEFAULTS[ours]["gradient"] > DEFAULTS[theirs]["gradient"]:
        return f"computes in {ours}"
    narrow = sorted(_weight_dtypes(evidence) & {"float16", "bfloat16"})
    return f"updates weights in {narrow[0]}" if narrow and _weight_dtypes(reference) == {"float32"} else None


def _weight_dtypes(evidence: Evidence) -> set[str]:
    """FSDP1 and ZeRO are left out, since they update other tensors than the model's own."""
    shards = (shard for records in evidence.jobs[0].ranks.values() for shard in records.parameters)
    return {shard.dtype for shard in shards if shard.source in ("plain", "dtensor")}


def _coarsest(evidence: Evidence) -> str:
    return max([evidence.training.precision, *evidence.manifest.hidden_precisions], key=list(DEFAULTS).index)


def _is_compiled(evidence: Evidence) -> bool:
    graphs = (graph for job in evidence.jobs for records in job.ranks.values() for graph in records.all(GraphRecord))
    return any(node.startswith("CompiledFunction") for graph in graphs for node in graph.nodes)
