"""Says why two runs of one test differ at a step: the stage, the module and what was seen."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np

from torchtitan_lite.compare.changes import ONE_BIT, Errors, Mismatch, StepChange
from torchtitan_lite.compare.layers import (
    MOMENT_TOLERANCES,
    FirstWrongLayer,
    Measured,
    compare_layers,
    first_wrong_between,
    read_moments,
)
from torchtitan_lite.compare.steps import Side, which_parameters
from torchtitan_lite.core.records import CollectivesRecord, StartingBuffersRecord
from torchtitan_lite.core.text import name_list, plural
from torchtitan_lite.evidence.batches import differs_beyond_rounding
from torchtitan_lite.evidence.step_tables import unequal_copies
from torchtitan_lite.results.model import Divergence, LayerError, Stage

_NOUNS = {
    "starting_weights": "starting value",
    "gradient": "gradient",
    "clipped_grad_norm": "clipped gradient",
    "weights": "updated value",
    "buffers": "value",
}
# A quantity or a tensor whose error is below this share of the step's largest only has rounding.
_MINOR = 1e-3


@dataclass(frozen=True)
class Explanation:
    divergence: Divergence
    module_class: str | None = None
    setting: str | None = None
    layers: list[LayerError] = field(default_factory=list)

    def __str__(self) -> str:
        found = self.divergence
        kind = f" ({self.module_class})" if self.module_class else ""
        where = [
            f"at step {found.step}",
            found.stage and f"in the stage {found.stage}",
            found.module and f"in module {found.module}{kind}",
        ]
        return f"{', '.join(filter(None, where))}: {found.pattern}"


def explain(step: StepChange, renames: Mapping[str, str], tolerance: float = 0.0) -> Explanation:
    """Errors up to `tolerance` are rounding."""
    beyond = (name for name, errors in step.errors.items() if errors.overall > step.rounding(name))
    quantity = next(beyond, None) or step.first_above(tolerance)
    found = list(step.mismatches)
    layers = FirstWrongLayer()
    if quantity:
        errors = step.errors[quantity]
        by_name = errors.by_name()
        tolerance = max(tolerance, _MINOR * min(errors.worst, 1.0) if errors.overall > step.rounding(quantity) else 0.0)
        name = max(by_name, key=by_name.__getitem__)
        layers = _first_wrong(step, renames, by_name, tolerance) if quantity == "gradient" else layers
        stage, cause = next(_causes(step, quantity, layers, tolerance))
        found.append(
            Mismatch(
                stage, "; ".join(filter(None, [cause, _measured(quantity, errors, name, tolerance)])), quantity, name
            )
        )
    first = min(found, key=lambda mismatch: get_args(Stage).index(mismatch.stage))
    error = step.errors[first.quantity].worst if first.quantity in step.errors else math.inf
    if first.quantity == "gradient":
        module = layers.module if first.stage in ("forward", "backward", "draws") else None
    else:
        is_common = first.quantity in step.errors and min(step.errors[first.quantity].each) > tolerance
        module = None if is_common else (first.parameter or "").rpartition(".")[0]
    known = read_moments(step.new.evidence)
    divergence = Divergence(
        step=step.number,
        quantity="weights" if first.quantity == "starting_weights" else first.quantity,
        parameter=first.parameter,
        error=error if math.isfinite(error) else None,
        pattern="; ".join(filter(None, [first.what, _other_collectives(step)])),
        module=module or None,
        stage=first.stage,
    )
    return Explanation(
        divergence, (known[module].kind or None) if module and module in known else None, first.setting, layers.errors
    )


def _measured(quantity: str, errors: Errors, name: str, tolerance: float) -> str:
    if errors.worst <= ONE_BIT:
        return "the last bits of the weights differ"
    is_copy = errors.tensors[int(errors.each.argmax())].is_copy
    amount = f"by about {errors.worst:.1e}" if math.isfinite(errors.worst) else "and is not finite on one side"
    what = f"the {'moving average or copy' if is_copy else _NOUNS[quantity]} of {name} differs {amount}"
    by_name = errors.by_name()
    differing = [name for name, error in by_name.items() if error > tolerance]
    return (
        what if quantity == "buffers" or len(differing) < 2 else f"{what}; {which_parameters(differing, list(by_name))}"
    )


def _causes(step: StepChange, quantity: str, layers: FirstWrongLayer, tolerance: float) -> Iterator[tuple[Stage, str]]:
    """The first is the earliest stage that is seen to differ."""
    new, old = step.new, step.old
    if quantity == "starting_weights":
        yield "start", ""
    elif quantity == "buffers":
        yield "state", "the parameters agree"
    elif quantity == "weights":
        ours, theirs = (name_list(sorted({own["optimizer"] for own in side.settings.values()})) for side in (new, old))
        yield (
            "update",
            f"the optimizer is {ours}, and was {theirs}"
            if ours != theirs
            else "the gradients and the optimizer's settings agree",
        )
    elif quantity == "clipped_grad_norm":
        yield "clipping", "the gradients agree before clipping"
    losses = [side.step.loss for side in (new, old)]
    loss_error = step.loss_error
    factor = _common_factor(step.errors["gradient"])
    if loss_error != 0 and factor is None:
        yield from _other_inputs(step)
    if layers.direction == "forward" and factor is None:
        yield "forward", "its output is the first that differs" if layers.module else "the forward pass differs"
    scaled = "" if factor is None else f"every gradient is {factor:.4g} times what it was"
    if (
        loss_error is not None
        and loss_error > _MINOR * tolerance
        and (loss_error > 1e-6 or not tolerance or new.evidence.training.precision == "float64")
    ):
        now, then = (f"{loss or 0:.8g}" for loss in losses)
        values = f"the loss is {now}, and was {then}" if now != then else f"a rank's loss differs by {loss_error:.1e}"
        # Modules are recorded only in the first step.
        yield (
            "loss" if scaled or (step.number == 1 and layers.errors) else "forward",
            "; ".join(filter(None, [values, scaled])),
        )
    if scaled:
        yield "reduction", scaled
    apart, before = (unequal_copies(side.step.tables, "gradients") for side in (new, old))
    if len(apart) != len(before):
        now, then = (
            ("differ between the ranks", "were equal")
            if len(apart) > len(before)
            else ("are equal on all ranks", "differed")
        )
        yield "reduction", f"the gradients of {name_list(sorted(set(apart) ^ set(before)))} {now}, and {then}"
    yield (
        ("forward", "the forward or the backward pass differs")
        if loss_error is None
        else ("backward", "the loss agrees")
    )


def _other_inputs(step: StepChange) -> Iterator[tuple[Stage, str]]:
    new, old = step.new, step.old
    if step.number == 1:
        ours, theirs = (
            {
                (rank, one.name): one
                for rank, records in side.job.ranks.items()
                for record in records.all(StartingBuffersRecord)
                for one in record.buffers
            }
            for side in (new, old)
        )
        for key in ours.keys() & theirs.keys():
            if differs_beyond_rounding(ours[key], theirs[key]):
                yield "start", f"the buffer {key[1]} starts with other values"
    rates = [name_list([f"{rate:g}" for rate in sorted(set(side.dropout.values()))]) or "0" for side in (new, old)]
    if rates[0] != rates[1]:
        yield "settings", f"the dropout rate is {rates[0]}, and was {rates[1]}"
    pairs = list(zip(new.forwards, old.forwards, strict=False))
    for now, before in pairs:
        ours_given, theirs_given = ({held.row_hash for held in record.inputs} for record in (now, before))
        # An input that only one side has, such as a mask, says nothing about the samples.
        if not (ours_given <= theirs_given or theirs_given <= ours_given):
            rows = [record.inputs[0].rows for record in (now, before)]
            yield (
                "samples",
                "the model is given other inputs"
                if rows[0] == rows[1]
                else f"a rank gives the model {rows[0]} rows, and gave {rows[1]}",
            )
    if any(
        (now.draws or before.draws) and (now.draws, now.random_state) != (before.draws, before.random_state)
        for now, before in pairs
    ):
        yield "draws", "the forward pass draws other random numbers"


def _common_factor(errors: Errors) -> float | None:
    ours, theirs = errors.new[:, 1:].ravel(), errors.old[:, 1:].ravel()
    if not np.isfinite([ours, theirs]).all() or not theirs.any():
        return None
    factor = float(ours @ theirs / (theirs @ theirs))
    return factor if np.linalg.norm(ours - factor * theirs) < 0.01 * np.linalg.norm(ours - theirs) else None


def _first_wrong(
    step: StepChange, renames: Mapping[str, str], errors: Mapping[str, float], tolerance: float
) -> FirstWrongLayer:
    """The first module that differs by more than rounding, or else the first that differs at all."""
    new, old = step.new.evidence, step.old.evidence
    ours, theirs = read_moments(new), read_moments(old)
    modules = {before.rpartition(".")[0]: now.rpartition(".")[0] for before, now in renames.items()}
    if modules:  # A module without parameters may have taken another's number.
        theirs = {
            name: one
            for name, one in theirs.items()
            if name in ours and ours[name].kind == one.kind and name not in modules
        } | {now: theirs[before] for before, now in modules.items() if before in theirs}
    gradients = {name: Measured(error, tolerance) for name, error in errors.items()}
    usual = MOMENT_TOLERANCES[new.training.precision]
    found = [
        first_wrong_between(new, old, step.number, gradients, compare_layers(ours, theirs, limit))
        for limit in (usual, min(usual, 1e-9))
    ]
    if found[0].direction == "forward":
        return found[0] if found[0].module else replace(found[0], module=found[1].module)
    # Rounding in the forward pass does not explain a far larger error in the gradients.
    largest = max((one.error or 0 for one in found[1].errors if one.direction == "forward"), default=0)
    return found[1] if largest >= _MINOR * tolerance or not tolerance else found[0]


def _other_collectives(step: StepChange) -> str | None:
    def count(side: Side) -> int | None:
        records = next(iter(side.job.ranks.values())).written(CollectivesRecord)
        return next((record.count for record in records if record.step == side.number), None)

    ours, theirs = count(step.new), count(step.old)
    return (
        f"the step has {plural(ours or 0, 'collective')}, and had {theirs}"
        if ours != theirs and None not in (ours, theirs)
        else None
    )
