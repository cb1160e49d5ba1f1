"""Replicas agree: copies of a parameter on different ranks stay equal, bit for bit."""

from torchtitan_lite.analysis.differences import distance
from torchtitan_lite.analysis.training import Replica, Training
from torchtitan_lite.checks.finding import Finding, failed, passed
from torchtitan_lite.checks.patterns import which_parameters
from torchtitan_lite.results.model import Divergence

NAME = "replicas"

# Equal bits give equal checksums. The fingerprint is asked too, since a checksum cannot see values change places.
_FINGERPRINT_ROUNDING = 1e-5


def check_replicas(training: Training) -> Finding | None:
    """Nothing when no parameter has a second copy."""
    replicated = set()
    for step in training.steps:
        apart: dict[str, tuple[float, Replica, Replica]] = {}
        for piece, (first, *others) in step.replicas.items():
            for other in others:
                replicated.add(piece.name)
                error = distance(other.fingerprint, first.fingerprint) / max(first.fingerprint[0], 1e-30)
                if other.checksum != first.checksum or error > _FINGERPRINT_ROUNDING:
                    apart.setdefault(piece.name, (float(error), first, other))
        if apart:
            name = max(apart, key=lambda name: apart[name][0])
            error, first, other = apart[name]
            pattern = which_parameters(list(apart), list(step.weights))
            detail = f"after step {step.number}, {name} differs between ranks {first.rank} and {other.rank}"
            return failed(
                NAME,
                f"{detail} by {error:.1e}; {pattern}",
                Divergence(step=step.number, quantity="replicas", parameter=name, error=error, pattern=pattern),
            )
    if not replicated:
        return None
    return passed(NAME, f"the copies of {len(replicated)} parameters are equal after every step")
