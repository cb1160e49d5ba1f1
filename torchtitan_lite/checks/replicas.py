"""`replicas`: copies of a parameter on different ranks stay equal, bit for bit."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from torchtitan_lite.checks.base import CheckResult, check, failed, passed
from torchtitan_lite.compare.differences import distance
from torchtitan_lite.compare.steps import which_parameters
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.training import Replica
from torchtitan_lite.results.model import Divergence

NAME = "replicas"


@check()
def replicas(evidence: Evidence) -> Iterator[CheckResult]:
    if unmatched := _unmatched_globs(evidence):
        yield failed(NAME, f"replicas has {unmatched[0]!r}, which matches no parameter")
        return
    replicated = set()
    for step in evidence.training.steps:
        differing: dict[str, tuple[float, Replica, Replica]] = {}
        for shard, (first, *others) in step.replicas.items():
            for other in others:
                replicated.add(shard.name)
                if other.checksum != first.checksum:
                    error = distance(other.fingerprint, first.fingerprint) / max(first.fingerprint[0], 1e-30)
                    differing.setdefault(shard.name, (float(error), first, other))
        if differing:
            name = max(differing, key=lambda name: differing[name][0])
            error, first, other = differing[name]
            pattern = which_parameters(list(differing), list(step.weights))
            detail = f"after step {step.number}, {name} differs between ranks {first.rank} and {other.rank}"
            divergence = Divergence(step=step.number, quantity="replicas", parameter=name, error=error, pattern=pattern)
            yield failed(NAME, f"{detail} by about {error:.1e}; {pattern}", divergence)
            return
    if replicated:
        detail = f"the copies of {len(replicated)} parameters are equal after every step"
        yield replace(passed(NAME, detail), steps=evidence.step_numbers)


def _unmatched_globs(evidence: Evidence) -> list[str]:
    globs, names = evidence.manifest.replicas, evidence.training.shapes
    if isinstance(globs, bool) or not names:
        return []
    return [glob for glob in globs if not any(fnmatchcase(name, glob) for name in names)]
