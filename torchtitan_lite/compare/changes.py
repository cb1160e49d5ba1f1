"""Compares two runs of one test, rank by rank, and finds the first step at which they differ.

The two have the same ranks and seeds, so nothing is estimated from other layouts, and any sharding will do.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from torchtitan_lite.compare.differences import GRADIENT_FLOOR, relative
from torchtitan_lite.compare.layers import read_moments
from torchtitan_lite.compare.pairing import Paired, Tensor, has_same_layout, pair
from torchtitan_lite.compare.steps import Side
from torchtitan_lite.compare.tolerances import DEFAULTS
from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.core.text import name_list
from torchtitan_lite.evidence.load import Evidence, JobEvidence
from torchtitan_lite.evidence.settings import Settings, settings_by_step
from torchtitan_lite.results.model import Stage

# Causes come before their effects.
TABLES = {
    "starting_weights": "starting_weights",
    "gradient": "gradients",
    "clipped_grad_norm": "clipped_norms",
    "weights": "weights",
    "buffers": "buffer_values",
}
ONE_BIT = 1e-12
"""The error of values whose bits differ, or may differ, while their fingerprints are equal."""
_SAME_SETTING = 1e-6


@dataclass(frozen=True)
class Mismatch:
    """A difference that no rounding explains."""

    stage: Stage
    what: str
    quantity: str
    parameter: str | None = None
    setting: str | None = None


@dataclass(frozen=True)
class Errors:
    """One table of one step."""

    tensors: list[Tensor]
    new: Floats
    old: Floats
    floor: float = 0.0

    @cached_property
    def _gaps(self) -> Floats:
        with np.errstate(invalid="ignore"):
            gaps = np.where((self.new == self.old) | (np.isnan(self.new) & np.isnan(self.old)), 0, self.new - self.old)
        projections = np.sqrt(np.mean(gaps[:, 1:] ** 2, axis=1)) if gaps.shape[1] > 1 else 0
        return np.nan_to_num(np.maximum(np.abs(gaps[:, 0]), projections), nan=math.inf, posinf=math.inf)

    @cached_property
    def _norms(self) -> Floats:
        return np.nan_to_num(np.maximum(self.new[:, 0], self.old[:, 0]), posinf=0.0)

    @cached_property
    def each(self) -> Floats:
        """Each tensor's relative error."""
        scale = np.maximum(self._norms, max(GRADIENT_FLOOR * float(np.linalg.norm(self._norms)), 1e-100))
        return np.maximum(self._gaps / scale, self.floor)

    @property
    def worst(self) -> float:
        return float(self.each.max(initial=0.0))

    @property
    def overall(self) -> float:
        """Of all tensors as one, which a small tensor's rounding hardly moves."""
        return float(np.linalg.norm(self._gaps) / max(float(np.linalg.norm(self._norms)), 1e-100))

    def by_name(self) -> dict[str, float]:
        """The largest over the ranks."""
        found: dict[str, float] = defaultdict(float)
        for tensor, error in zip(self.tensors, self.each.tolist(), strict=True):
            found[tensor.name] = max(found[tensor.name], error)
        return found


@dataclass(frozen=True)
class StepChange:
    new: Side
    old: Side
    parameters: Paired
    errors: dict[str, Errors]
    """By quantity."""
    mismatches: list[Mismatch]

    @property
    def number(self) -> int:
        return self.new.step.number

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.new, self.old

    @property
    def worst(self) -> float:
        return math.inf if self.mismatches else max((errors.worst for errors in self.errors.values()), default=0.0)

    def first_above(self, tolerance: float) -> str | None:
        return next((quantity for quantity, errors in self.errors.items() if errors.worst > tolerance), None)

    @property
    def loss_error(self) -> float | None:
        """The largest of any rank. None where the probe saw no loss."""
        ours, theirs = (side.step.tables.records for side in self.sides)
        losses = ((ours[rank].loss, theirs[rank].loss) for rank in ours.keys() & theirs.keys())
        return max((relative(now, then) for now, then in losses if now is not None and then is not None), default=None)

    @property
    def has_same_forward(self) -> bool:
        """A loss can keep its bits by chance, so the first step's outputs count too."""
        layers = (read_moments(side.evidence).values() for side in self.sides)
        ours, theirs = ([layer.output for layer in side if layer.caller is None] for side in layers)
        return self.loss_error == 0 and (self.number > 1 or ours == theirs)

    def rounding(self, quantity: str) -> float:
        """The most that rounding moves a quantity's `overall` error, in a step from equal weights."""
        precision = max((side.evidence.training.precision for side in self.sides), key=list(DEFAULTS).index)
        return DEFAULTS[precision]["gradient" if quantity in ("gradient", "clipped_grad_norm") else "weights"]

    @property
    def is_beyond_rounding(self) -> bool:
        quantity = self.first_above(0.0)
        return bool(self.mismatches or (quantity and self.errors[quantity].overall > self.rounding(quantity)))


@dataclass
class Changes:
    """It keeps only the first step that differs, since a test can have thousands."""

    first: StepChange | None = None
    worst: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    """By quantity and step, as is `overall`."""
    overall: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    renames: dict[str, str] = field(default_factory=dict)
    """The new name of each parameter that has another, by its old one."""

    def largest(self, last_step: float = math.inf) -> float:
        return max(
            (error for steps in self.worst.values() for step, error in steps.items() if step <= last_step), default=0.0
        )


Condition = Callable[[StepChange, Changes], bool]


def find_changes(new: Evidence, old: Evidence, differs: Condition = lambda step, _: step.worst > 0) -> Changes:
    """`differs` says which step is the first. It also gets the errors of the steps before."""
    found = Changes()
    for step in _compare_steps(new, old):
        if step.new.step.is_first_of_job:
            found.renames |= {b.name: a.name for a, b in step.parameters.pairs if a.name != b.name}
        if found.first is None and differs(step, found):
            found.first = step
        for quantity, errors in step.errors.items():
            found.worst[quantity][step.number], found.overall[quantity][step.number] = errors.worst, errors.overall
    return found


def _compare_steps(new: Evidence, old: Evidence) -> Iterator[StepChange]:
    for ours, theirs in zip(new.jobs, old.jobs, strict=False):
        if not ours.steps or not theirs.steps:
            continue
        by_rank = has_same_layout(ours, theirs)
        parameters, buffers = (pair(ours, theirs, are_buffers, by_rank) for are_buffers in (False, True))
        settings = [_JobSettings(job) for job in (ours, theirs)]
        for index, steps in enumerate(zip(ours.steps, theirs.steps, strict=False), 1):
            sides = Side(new, steps[0]), Side(old, steps[1])
            errors = _errors(*sides, parameters, buffers, by_rank)
            mismatches = list(_other_model(parameters, buffers)) if index == 1 else []
            mismatches += _other_settings(parameters, *(one.advance() for one in settings))
            mismatches += _other_clipping(*sides)
            if index == 1 and new.training.precision != old.training.precision and errors["gradient"].worst:
                what = f"it computes in {new.training.precision}, and did in {old.training.precision}"
                mismatches.append(Mismatch("settings", what, "precision", setting="precision"))
            yield StepChange(*sides, parameters, errors, mismatches)


def other_step_count(new: Evidence, old: Evidence) -> tuple[int, str] | None:
    """The first step that only one side took, and what to say of it."""
    counts = [[len(job.steps) for job in side.jobs] for side in (new, old)]
    if counts[0] == counts[1]:
        return None
    ours, theirs = (" + ".join(map(str, side)) for side in counts)
    return min(len(side.training.steps) for side in (new, old)) + 1, f"it takes {ours} steps, and took {theirs}"


def _errors(new: Side, old: Side, parameters: Paired, buffers: Paired, by_rank: bool) -> dict[str, Errors]:
    errors = {}
    for quantity, table in TABLES.items():
        paired = buffers if quantity == "buffers" else parameters
        errors[quantity] = Errors([tensor for tensor, _ in paired.pairs], *paired.matrices(new.step, old.step, table))
    gradient, clipped, weights = (errors[name] for name in ("gradient", "clipped_grad_norm", "weights"))
    is_clipped = [side.any() for side in (clipped.new, clipped.old)]
    given = [
        np.where(after > 0, after, before[:, :1])
        for after, before in [(clipped.new, gradient.new), (clipped.old, gradient.old)]
    ]
    errors["clipped_grad_norm"] = Errors(clipped.tensors, given[0], given[1])
    if is_clipped[0] != is_clipped[1]:  # Gradients that are clipped by hand are recorded only afterwards.
        scaled = [
            rows * norms / np.maximum(rows[:, :1], 1e-100)
            for rows, norms in zip((gradient.new, gradient.old), given, strict=True)
        ]
        errors["gradient"] = min(gradient, Errors(gradient.tensors, scaled[0], scaled[1]), key=lambda one: one.overall)
    if not by_rank or not np.array_equal(*parameters.matrices(new.step, old.step, "checksums")):
        errors["weights"] = weights if weights.worst else Errors(weights.tensors, weights.new, weights.old, ONE_BIT)
    return errors


def _other_model(parameters: Paired, buffers: Paired) -> Iterator[Mismatch]:
    """A buffer that never changes, such as a mask, may come and go."""
    for paired, noun in [(parameters, "parameter"), (buffers, "buffer or moving average")]:
        stage: Stage = "start" if paired is parameters else "state"
        added, gone = (
            {one.name: one for one in paired.unpaired(is_new, paired is buffers)} for is_new in (True, False)
        )
        for name in [name for name in added if name in gone]:
            yield Mismatch(
                stage,
                f"{name} has the shape {list(added[name].shape)}, and had {list(gone[name].shape)}",
                "parameters",
                name,
            )
        for names, verb in [(list(added), "has a new"), (list(gone), "has lost a")]:
            if names:
                yield Mismatch(stage, f"the model {verb} {noun}: {name_list(names)}", "parameters", names[0])
        changes = paired.new.signatures[0][paired.new_rows] != paired.new.signatures[1][paired.new_rows]
        for (ours, theirs), is_changing in zip(paired.pairs, changes.any(1), strict=True):
            if ours.dtype != theirs.dtype and (is_changing or paired is parameters):
                yield Mismatch(
                    stage,
                    f"{ours.name} is kept in {ours.dtype}, and was in {theirs.dtype}",
                    "precision",
                    ours.name,
                    "dtype",
                )
                break


class _JobSettings:
    """Each rank's own, since ranks may hold other parameters."""

    def __init__(self, job: JobEvidence) -> None:
        self._by_rank: dict[int | None, Iterator[Settings]] = {
            rank: settings_by_step({rank: job.ranks[rank]}) for rank in job.ranks
        }
        self._by_rank[None] = settings_by_step(job.ranks)

    def advance(self) -> dict[int | None, Settings]:
        return {rank: next(steps) for rank, steps in self._by_rank.items()}


def _other_settings(
    parameters: Paired, new: dict[int | None, Settings], old: dict[int | None, Settings]
) -> Iterator[Mismatch]:
    """Text is a label, or the optimizer's class, and shows in the weights if it matters. So does a new key."""
    names: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    differences: dict[tuple[int, int], list[tuple[str, str, str]]] = {}
    for ours, theirs in parameters.pairs:
        now, before = new[ours.rank].get(ours.name), old[theirs.rank].get(theirs.name)
        if now and before:
            if (groups := (id(now), id(before))) not in differences:
                differing = (key for key in now if key in before and not _is_same_setting(now[key], before[key]))
                differences[groups] = [(key, _shown(now[key]), _shown(before[key])) for key in differing]
            for difference in differences[groups]:
                names[difference][ours.name] = None
    everything = {tensor.name for tensor, _ in parameters.pairs}
    for (key, value, earlier), held in names.items():
        which = "every parameter" if held.keys() == everything else name_list(list(held))
        what = f"the optimizer's {key} is {value} for {which}, and was {earlier}"
        yield Mismatch(
            "settings",
            what,
            "lr" if key == "lr" else "settings",
            None if held.keys() == everything else next(iter(held)),
            key,
        )


def _is_same_setting(value: Any, other: Any) -> bool:
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(map(_is_same_setting, value, other))
    if isinstance(value, int | float) and isinstance(other, int | float):
        return math.isclose(value, other, rel_tol=_SAME_SETTING)
    return True


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _other_clipping(new: Side, old: Side) -> Iterator[Mismatch]:
    """A limit that these few steps do not reach is reached in a longer job."""
    ours, theirs = ([clip.limit for clip in side.clips.values()][:1] for side in (new, old))
    if ours and theirs and not _is_same_setting(ours, theirs):
        what = f"gradients are clipped to {_shown(ours[0])}, and were to {_shown(theirs[0])}"
        yield Mismatch("clipping", what, "settings", setting="max_norm")
