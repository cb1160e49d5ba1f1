"""`replicas`: copies of a parameter on different ranks stay equal, bit for bit."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.compare.differences import distance
from torchtitan_lite.compare.steps import which_parameters
from torchtitan_lite.core.text import name_list, plural, share
from torchtitan_lite.evidence.layout import training_as_split
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.training import Replica
from torchtitan_lite.results.model import Divergence

NAME = "replicas"


@check(required=True, applies=lambda test: not test.why_unknown)
def replicas(evidence: Evidence) -> Iterator[CheckResult]:
    if unmatched := _unmatched_globs(evidence):
        yield failed(NAME, f"{unmatched[0]}, which matches no parameter")
        return
    replicated, training = set(), training_as_split(evidence)
    for step in training.steps:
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
            divergence = Divergence(step=step.number, quantity="replicas", parameter=name, error=error, pattern=pattern)
            amount = f"by about {share(error)}" if error else "in their last bits"
            yield failed(
                NAME,
                f"{name} differs between ranks {first.rank} and {other.rank} after step {step.number}",
                divergence,
                site="update",
                ranks=[first.rank, other.rank],
                evidence=[f"the two copies should be equal bit for bit, and differ {amount}", pattern],
                fix="start every rank from the same weights, and reduce every gradient before the update",
            )
            return
    if undecided := sorted(training.copies.undecided):
        why = (
            f"the ranks' {name_list(undecided)} start equal and then differ, so they may be shards or unreduced copies"
        )
        yield not_checked(NAME, why, fix="set reference = true, or say which they are with shards or replicas")
    elif replicated:
        detail = f"the copies of {plural(len(replicated), 'parameter')} are equal after every step"
        split = {part.whole for part in training.copies.parts.values() if part.piece}
        detail += f", and {len(split)} are split by hand" if split else ""
        yield replace(passed(NAME, detail), steps=evidence.step_numbers)


def _unmatched_globs(evidence: Evidence) -> list[str]:
    manifest, names = evidence.manifest, evidence.training.shapes
    globs = [("replicas", glob) for glob in (() if isinstance(manifest.replicas, bool) else manifest.replicas)]
    globs += [("shards", glob) for glob in manifest.shards]
    names_on_ranks = {
        shard.name for by_rank in evidence.training.parameters for own in by_rank.values() for shard in own
    }
    known = names_on_ranks | training_as_split(evidence).shapes.keys()
    return [f"{key} has {glob!r}" for key, glob in globs if names and not any(fnmatchcase(n, glob) for n in known)]
