"""Compares the learning rates of the ranks with those that one rank chose for the same global batch."""

import math
from dataclasses import dataclass

import numpy as np

from torchtitan_lite.compare.differences import rate_error
from torchtitan_lite.core.records import TapeRecord
from torchtitan_lite.core.text import share
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.results.model import Divergence, Finding

# A warm-up's first rate and a decay's last are seldom scaled with the peak, which bends the ratio a little.
_UNSCALED_ENDS = 0.15
# What one batch more in an epoch can do to a rate.
_ROUNDED_EPOCH = 0.1


@dataclass(frozen=True)
class Schedules:
    divergence: Divergence | None = None
    finding: Finding | None = None
    """Of the divergence."""
    convention: str | None = None
    """One that explains a difference."""


def compare_schedules(ranks: Evidence, one_rank: Evidence, steps: int, tolerance: float) -> Schedules:
    pairs = list(zip(ranks.training.steps[:steps], one_rank.training.steps, strict=False))
    errors = [rate_error(ours.rates, theirs.rates) for ours, theirs in pairs]
    if (first := next((index for index, error in enumerate(errors) if error > tolerance), None)) is None:
        return Schedules()
    count = len(ranks.jobs[0].ranks)
    tape, other_tape = (side.jobs[0].records(TapeRecord)[0][0] for side in (ranks, one_rank))
    ours, theirs = (np.array([max(pair[side].rates, default=0.0) for pair in pairs]) for side in (0, 1))
    base = max(tape.base_rates) / max(other_tape.base_rates) if tape.base_rates and any(other_tape.base_rates) else None
    for factor, name in _conventions(count):
        # Twice the rate during a warm-up may be a warm-up that is twice as fast. The base rate tells the two apart.
        is_constant = base is None and np.allclose(ours, factor * theirs, rtol=1e-5, atol=0)
        is_base = base is not None and math.isclose(base, factor, rel_tol=1e-5)
        if is_constant or (is_base and np.allclose(np.diff(ours), factor * np.diff(theirs), _UNSCALED_ENDS, 0)):
            return Schedules(
                convention=f"the learning rate is {factor:.3g} times that of one rank, so it is scaled by {name}"
            )
    epoch, other_epoch, readers = _epochs(ranks, one_rank) or (0, 0, 1)
    if 0 < abs(epoch - other_epoch) <= readers and max(errors) < _ROUNDED_EPOCH:
        return Schedules(
            convention=f"the learning rate is up to {share(max(errors))} from one rank's, whose epoch length differs"
        )
    rates = [", ".join(f"{rate:.7g}" for rate in side.rates) for side in pairs[first]]
    cause = "the learning rate schedule depends on the number of ranks"
    fix = "compute the schedule's total steps from one rank's share of the data, and step it once for each update"
    error = errors[first] if math.isfinite(errors[first]) else None
    divergence = Divergence(
        step=first + 1, quantity="lr", error=error, tolerance=tolerance, pattern=cause, stage="settings"
    )
    seen = f"at step {first + 1} the learning rate is {rates[0]} on {count} ranks and {rates[1]} on one"
    finding = Finding(what=cause, evidence=[seen], fix=fix)
    if math.isfinite(most := max(errors)) and most > errors[first]:
        finding = finding.adding(f"the gap grows to {share(most)} by step {errors.index(most) + 1}")
    return Schedules(divergence, finding.adding("the global batch is the same"))


def _conventions(ranks: int) -> list[tuple[float, str]]:
    """Scripts scale the rate by the number of ranks, or by their batch size for each rank."""
    found = [(float(ranks), "the number of ranks"), (math.sqrt(ranks), "the root of the number of ranks")]
    return found + [(1 / factor, f"one over {name}") for factor, name in found]


def _epochs(ranks: Evidence, one_rank: Evidence) -> tuple[float, float, int] | None:
    """The batches in an epoch of all ranks together, those of one rank, and the number of ranks that read."""
    ours, theirs = (side.jobs[0].records(TapeRecord)[0][0].epoch_batches for side in (ranks, one_rank))
    readers = len(ranks.jobs[0].batches.grid.data_parallel[0])
    return (ours * readers, theirs, readers) if ours and theirs else None


def unsharded_epoch(ranks: Evidence, one_rank: Evidence) -> str | None:
    """The tape gives one rank whatever the ranks read, so only an epoch's length shows that each reads it all."""
    ours, theirs, readers = _epochs(ranks, one_rank) or (0, 0, 1)
    if readers == 1 or theirs <= 2 * readers or abs(ours / readers - theirs) > readers:
        return None
    what = f"an epoch has {readers} times as many samples as on one rank, so each rank reads the whole dataset"
    return f"{what}; give each its own share, as DistributedSampler does"
