"""Measures how far rounding has moved a test from its reference, and so how large an error each step may have.

Two correct jobs drift apart: gradients differ by rounding, the optimizer turns that into different weights, and those
give gradients that differ by more. A fault breaks that chain. It makes an update differ although the gradients
agree, or a gradient differ although the weights agree.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from torchtitan_lite.analysis.differences import UPDATE_FLOOR, StepComparison, distance, relative, weight_scales
from torchtitan_lite.analysis.evidence import Evidence
from torchtitan_lite.analysis.training import TrainedStep, global_norm
from torchtitan_lite.core.fingerprints import PROJECTIONS
from torchtitan_lite.core.records import BranchesRecord

# Upper bounds, with the margins that `benchmarks.noise` reports. A gradient's error for a unit of drift in the weights:
_GRADIENT_PER_DRIFT = 300.0
_LOSS_PER_DRIFT = 10.0
_LOSS_PER_GRADIENT = 0.2
# From one step to the next. When attention saturates at a high learning rate, the sensitivity itself grows tenfold.
_GROWTH = 5.0
_SENSITIVITY_GROWTH = 30.0
# Adam divides each element by its own size, so elements near zero magnify a gradient's error, or change their sign.
_UPDATE_PER_GRADIENT = 1000.0
_UPDATE_PER_SIGN_FLIPS = 4.0
# Those two are averages, and a small parameter has few elements. In low precision one or two of them may change sign,
# which moves each by twice its update. In float32 one may be as small as Adam's epsilon, in one parameter at a time.
_STRAY_ELEMENT_UPDATES = 6.0
_STRAY_PARAMETER = 30.0
# One flipped branch among N changes a gradient by about 1 / sqrt(N), and more for a sample with a large loss.
_GRADIENT_PER_BRANCH = 16.0
_LARGEST_FLIP = 0.5
# Covers the error of two estimates from fingerprints.
_BUFFER_PER_NOISE = 10.0
# An update in the wrong direction has an error of 2.
_LARGEST_UPDATE_ERROR = 1.5
# The error of float32 fingerprints, as a share of the weights.
_FINGERPRINT_ROUNDING = 2e-6
_FLOAT32_ROUNDING = 1e-7
# A gradient tolerance below this is float32's.
_FINE_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Allowance:
    """The relative errors that drift and flipped branches explain at one step."""

    gradient: float = 0.0
    loss: float = 0.0
    update: float = 0.0
    buffers: float = 0.0
    weights: dict[str, float] = field(default_factory=dict)
    flipped: bool = False
    """Whether a flipped branch set `gradient` or `norm`."""
    norm: float = 0.0
    """For the global norm, when flipped branches moved it and no gradient left its tolerance."""


class Drift:
    """Give it each step in order."""

    def __init__(self, evidence: Evidence, reference: Evidence, tolerances: Mapping[str, float]) -> None:
        self._branches = _Branches(evidence), _Branches(reference)
        self._shapes = reference.training.shapes
        self._loss_tolerance = tolerances["loss"]
        self._gradient_tolerance = tolerances["gradient"]
        self._norm_tolerance = tolerances["grad_norm"]
        self._norm_agreed = False
        self._buffer_shapes = reference.training.buffer_shapes
        self._noise_gap = 0.0
        self._drift = 0.0
        self._is_explained = True
        """False from the first update that differed by more than its gradient explains, as under a wrong setting."""
        self._first_error = self._last_error = 0.0
        self._sensitivity = 0.0
        """The last step's gradient error for a unit of drift."""
        self._loss_ratio: float | None = None
        self._gradient_errors: dict[str, float] = defaultdict(float)
        self._update_sizes: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def allowance(self, step: StepComparison) -> Allowance:
        drift = self._drift if self._is_explained else 0.0
        gradient = max(_GRADIENT_PER_DRIFT * drift, self._extrapolated_error() if self._is_explained else 0.0)
        loss = max(_LOSS_PER_DRIFT * drift, _LOSS_PER_GRADIENT * gradient if gradient > self._gradient_tolerance else 0)
        flip = self._flip(step, max(loss, self._loss_tolerance))
        error = step.differences["gradient"].error
        flipped = max(gradient, self._gradient_tolerance) < error <= gradient + flip
        if flipped:
            gradient, self._is_explained = gradient + flip, True
        update = self._follow_update(step, is_wide=gradient > self._gradient_tolerance)
        self._first_error = self._first_error or max(error, _FLOAT32_ROUNDING)
        self._last_error = error
        self._sensitivity = 0.0 if flipped else error / max(drift, _FLOAT32_ROUNDING)
        norm = self._norm_allowance(step, flip) if gradient <= self._gradient_tolerance else 0.0
        buffers = self._buffer_allowance(step)
        return Allowance(gradient, loss, update, buffers, dict(self._weights), flipped or norm > loss, norm)

    def _norm_allowance(self, step: StepComparison, flip: float) -> float:
        """The norm's tolerance is the finer one, so a flip can exceed it alone. A flip lasts one step, a fault more."""
        agreed_before = self._norm_agreed
        self._norm_agreed = step.differences["grad_norm"].error <= self._norm_tolerance
        return min(flip, self._gradient_tolerance) if agreed_before and not self._norm_agreed else 0.0

    def _extrapolated_error(self) -> float:
        """Once drift, and not the arithmetic of one step, sets the errors, each step tells what the next may have."""
        if self._gradient_tolerance >= _FINE_TOLERANCE:
            # Low precision's own rounding comes close to its tolerance without any drift.
            return _GROWTH * self._last_error if self._last_error > self._gradient_tolerance else 0.0
        if self._last_error <= 10 * self._first_error:
            return 0.0
        return max(_GROWTH * self._last_error, _SENSITIVITY_GROWTH * self._sensitivity * self._drift)

    def _buffer_allowance(self, step: StepComparison) -> float:
        """A bias before a batch norm has only rounding for a gradient, and the running mean follows that bias."""
        if not step.by_parameter["buffers"]:
            return 0.0
        weights, theirs = step.ours.weights, step.theirs.weights
        noisy = (
            name for name in theirs if name not in step.by_parameter["weights"] or self._gradient_errors[name] >= 1
        )
        gap = math.hypot(*(distance(weights[name], theirs[name]) for name in noisy if name in weights))
        self._noise_gap = max(self._noise_gap, gap)
        smallest = min(weight_scales(step.theirs.buffers, self._buffer_shapes).values())
        return _BUFFER_PER_NOISE * self._noise_gap / smallest if smallest else 0.0

    def _flip(self, step: StepComparison, loss_tolerance: float) -> float:
        """The gradient error that this step's flipped branches explain. A flip leaves the loss as it is."""
        ours, theirs = step.ours.loss, step.theirs.loss
        if not ours or not theirs:
            return 0.0
        # The loss that the probe saw may be summed or scaled, but always by the same factor.
        expected, self._loss_ratio = self._loss_ratio or 1.0, ours / theirs
        if relative(ours / theirs, expected) > loss_tolerance:
            return 0.0
        # In low precision some branches flip at every step, and flips in both directions leave a count as it was.
        least = int(self._gradient_tolerance >= _FINE_TOLERANCE)
        shares = _flipped_shares(self._branches[0].of(step.ours), self._branches[1].of(step.theirs), least)
        return min(_GRADIENT_PER_BRANCH * math.sqrt(sum(shares)), _LARGEST_FLIP)

    def _follow_update(self, step: StepComparison, is_wide: bool) -> float:
        """Adds this step to each parameter's allowance. Returns the allowance of the whole update."""
        gradients, their_gradients = step.ours.gradients, step.theirs.gradients
        weights, their_weights = step.ours.weights, step.theirs.weights
        scales = weight_scales(their_weights, self._shapes)
        allowed, gaps, total = {}, {}, 0.0
        for name, (our_update, their_update) in step.updates.items():
            if name in gradients and name in their_gradients and (norm := their_gradients[name][0]) > 0:
                # An optimizer remembers earlier gradients, so the largest error so far counts.
                error = distance(gradients[name], their_gradients[name]) / norm
                self._gradient_errors[name] = max(self._gradient_errors[name], error)
            size = _norm(their_update)
            self._update_sizes[name] = max(size, 0.9 * self._update_sizes[name])
            allowed[name] = _update_error(self._gradient_errors[name]) * self._update_sizes[name]
            total += size**2
            gaps[name] = max(_norm(our_update - their_update) - _FINGERPRINT_ROUNDING * scales[name], 0.0)
        stray = 0.0
        if self._gradient_tolerance < _FINE_TOLERANCE:
            over = [name for name in gaps if gaps[name] > allowed[name]]
            if len(over) == 1 and len(gaps) > 2 and gaps[over[0]] <= _STRAY_PARAMETER * allowed[over[0]]:
                allowed[over.pop()] *= _STRAY_PARAMETER
            self._is_explained &= is_wide or not over
        else:
            elements = sum(math.prod(self._shapes[name]) for name in allowed)
            stray = _STRAY_ELEMENT_UPDATES * math.sqrt(total / (elements or 1))
            self._is_explained &= is_wide or math.hypot(*gaps.values()) <= 2 * math.hypot(*allowed.values()) + stray
        for name, amount in allowed.items() if self._is_explained else ():
            self._weights[name] += (amount + stray) / scales[name] if amount and scales[name] else 0.0
        compared = [name for name in step.by_parameter["weights"] if self._gradient_errors[name] < 1 or is_wide]
        whole = global_norm(their_weights)
        self._drift = math.hypot(*(distance(weights[name], their_weights[name]) for name in compared)) / (whole or 1.0)
        trained = global_norm({name: their_weights[name] for name in allowed})
        amount = math.hypot(*allowed.values()) + _FINGERPRINT_ROUNDING * trained
        return min(amount / max(math.sqrt(total), UPDATE_FLOOR * trained, 1e-30), _LARGEST_UPDATE_ERROR)


def _update_error(gradient_error: float) -> float:
    return min(_UPDATE_PER_GRADIENT * gradient_error, _UPDATE_PER_SIGN_FLIPS * math.sqrt(gradient_error), 2.0)


def _norm(projections: np.ndarray) -> float:
    return math.hypot(*projections.tolist()) / math.sqrt(PROJECTIONS)


_Nodes = list[list[tuple[str, int, int]]]
"""By rank, the `nodes` of a `BranchesRecord`."""
_Counts = dict[tuple[str, int], list[int]]
"""By node and position: its size and its count."""


class _Branches:
    def __init__(self, evidence: Evidence) -> None:
        self._records: dict[tuple[int, int], list[BranchesRecord]] = defaultdict(list)
        for job in (job for job in evidence.jobs if job.steps):
            for record in (record for records in job.ranks.values() for record in records.all(BranchesRecord)):
                self._records[job.number, job.steps[0].number + record.step - 1].append(record)

    def of(self, step: TrainedStep) -> _Nodes:
        return [record.nodes for record in self._records[step.job, step.number]]


def _flipped_shares(ours: _Nodes, theirs: _Nodes, least: int) -> Iterator[float]:
    """For each function whose count differs, roughly the share of its branches that flipped."""
    # Ranks and microbatches repeat the model's functions. Where layouts split the model too, totals are compared.
    period = math.gcd(*(len(nodes) for nodes in (*ours, *theirs)))
    counts, their_counts = _added_up(ours, period), _added_up(theirs, period)
    if {key: size for key, (size, _) in counts.items()} != {key: size for key, (size, _) in their_counts.items()}:
        counts, their_counts = _added_up(ours, 1), _added_up(theirs, 1)
    for key, (size, count) in counts.items():
        their_size, their_count = their_counts.get(key, (0, 0))
        if size == their_size and (flips := max(abs(count - their_count), least)):
            yield (1 if "Pool" in key[0] else flips) / size


def _added_up(by_rank: _Nodes, period: int) -> _Counts:
    counts: _Counts = defaultdict(lambda: [0, 0])
    for nodes in by_rank:
        for position, (name, size, count) in enumerate(nodes):
            counts[name, position % period][0] += size
            counts[name, position % period][1] += count
    return counts
