"""Says why two runs of one test differ at a step: the stage, the module and what was seen."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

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
from torchtitan_lite.core.records import CollectivesRecord, InputFingerprint, StartingBuffersRecord
from torchtitan_lite.core.text import name_list, plural, sentences, share, times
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
_FLOAT32_LOSS = 1e-6


@dataclass(frozen=True)
class Explanation:
    divergence: Divergence
    module_class: str | None = None
    setting: str | None = None
    layers: list[LayerError] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    """What was seen beside the cause, which is the divergence's `pattern`."""

    def __str__(self) -> str:
        found = self.divergence
        kind = f" ({self.module_class})" if self.module_class else ""
        where = [
            f"at step {found.step}",
            found.stage and f"in the stage {found.stage}",
            found.module and f"in module `{found.module}`{kind}",
        ]
        return f"{', '.join(filter(None, where))}: {found.pattern}"

    @property
    def in_full(self) -> str:
        return sentences(str(self), *self.evidence)


def explain(step: StepChange, renames: Mapping[str, str], tolerance: float = 0.0) -> Explanation:
    """Errors up to `tolerance` are rounding."""
    found, layers = [(mismatch, list[str]()) for mismatch in step.mismatches], FirstWrongLayer()
    large = next((name for name, errors in step.errors.items() if errors.overall > step.rounding(name)), None)
    if quantity := large or step.first_above(tolerance):
        errors = step.errors[quantity]
        by_name = errors.by_name()
        name = max(by_name, key=by_name.__getitem__)
        tolerance = max(tolerance, _MINOR * min(errors.worst, 1.0) if large else 0.0)
        if quantity == "gradient":
            layers = _first_wrong(step, renames, by_name, tolerance)
        stage, cause, seen = (
            next(_gradient_causes(step, layers, tolerance)) if quantity == "gradient" else _cause(step, quantity)
        )
        what, *evidence = filter(None, [cause, *_measured(quantity, errors, name, tolerance), seen])
        found.append((Mismatch(stage, what, quantity, name), evidence))
    first, evidence = min(found, key=lambda one: get_args(Stage).index(one[0].stage))
    measured = step.errors.get(first.quantity)
    if first.quantity == "gradient":
        module = layers.module if first.stage in ("forward", "backward", "draws") else None
    elif measured and measured.each.min() > tolerance:  # It is the same in every module.
        module = None
    else:
        module = (first.parameter or "").rpartition(".")[0] or None
    divergence = Divergence(
        step=step.number,
        quantity="weights" if first.quantity == "starting_weights" else first.quantity,
        parameter=first.parameter,
        error=measured.worst if measured and math.isfinite(measured.worst) else None,
        pattern=first.what,
        module=module,
        stage=first.stage,
    )
    layer = read_moments(step.new.evidence).get(module) if module else None
    evidence += filter(None, [_other_collectives(step)])
    return Explanation(divergence, layer.kind if layer and layer.kind else None, first.setting, layers.errors, evidence)


def _measured(quantity: str, errors: Errors, name: str, tolerance: float) -> Iterator[str]:
    if errors.worst <= ONE_BIT:
        yield "the last bits of the weights differ"
        return
    noun = "moving average or copy" if errors.tensors[int(errors.each.argmax())].is_copy else _NOUNS[quantity]
    amount = f"by about {share(errors.worst)}" if math.isfinite(errors.worst) else "and is not finite on one side"
    yield f"the {noun} of {name} differs {amount}"
    by_name = errors.by_name()
    differing = [name for name, error in by_name.items() if error > tolerance]
    if quantity != "buffers" and len(differing) > 1:
        yield which_parameters(differing, list(by_name))


class _Cause(NamedTuple):
    stage: Stage
    what: str | None = None
    """None where no more is known than the quantity that differs."""
    evidence: str | None = None


def _cause(step: StepChange, quantity: str) -> _Cause:
    if quantity == "starting_weights":
        return _Cause("start")
    if quantity == "clipped_grad_norm":
        return _Cause("clipping", "the gradients are clipped differently", "the gradients agree before clipping")
    if quantity == "buffers":
        return _Cause("state", evidence="the parameters agree")
    now, then = (name_list(sorted({own["optimizer"] for own in side.settings.values()})) for side in step.sides)
    if now != then:
        return _Cause("update", f"the optimizer is {now}, and was {then}")
    return _Cause("update", evidence="the gradients and the optimizer's settings agree")


def _gradient_causes(step: StepChange, layers: FirstWrongLayer, tolerance: float) -> Iterator[_Cause]:
    """The first is the earliest stage that is seen to differ."""
    loss_error, factor = step.loss_error, _common_factor(step.errors["gradient"])
    scaled = None if factor is None else f"every gradient is {times(factor)} what it was"
    if loss_error != 0 and not scaled:
        yield from (_Cause(*cause) for cause in _other_inputs(step))
    if layers.direction == "forward" and not scaled:
        module = layers.module
        yield _Cause(
            "forward", f"the forward pass first differs in module `{module}`" if module else "the forward pass differs"
        )
    # Where a larger difference is to be explained, the last bits of a float32 loss are not its cause.
    rounding = _FLOAT32_LOSS if tolerance and step.new.evidence.training.precision != "float64" else _MINOR * tolerance
    if loss_error is not None and loss_error > rounding:
        now, then = (f"{side.step.loss or 0:.8g}" for side in step.sides)
        values = (
            f"the loss is {now}, and was {then}" if now != then else f"a rank's loss differs by {share(loss_error)}"
        )
        outputs_agree = step.number == 1 and layers.errors  # Modules are recorded only in the first step.
        yield _Cause("loss" if scaled or outputs_agree else "forward", values, scaled)
    if scaled:
        yield _Cause("reduction", scaled)
    apart, before = (unequal_copies(side.step.tables, "gradients") for side in step.sides)
    if len(apart) != len(before):
        how = "now differ between the ranks" if len(apart) > len(before) else "are now equal on all ranks"
        yield _Cause("reduction", f"the gradients of {name_list(sorted(set(apart) ^ set(before)))} {how}")
    if loss_error is None:
        yield _Cause("forward", evidence="no loss was seen, so the backward pass may be the cause too")
    yield _Cause("backward", evidence="the loss agrees")


def _other_inputs(step: StepChange) -> Iterator[tuple[Stage, str]]:
    ours, theirs = map(_starting_buffers, step.sides)
    for key in ours if step.number == 1 else ():
        if key in theirs and differs_beyond_rounding(ours[key], theirs[key]):
            yield "start", f"the buffer {key[1]} starts with other values"
    rates = [name_list([f"{rate:g}" for rate in sorted(set(side.dropout.values()))]) or "0" for side in step.sides]
    if rates[0] != rates[1]:
        yield "settings", f"the dropout rate is {rates[0]}, and was {rates[1]}"
    pairs = list(zip(step.new.forwards, step.old.forwards, strict=False))
    for now, then in pairs:
        given, were_given = ({held.row_hash for held in record.inputs} for record in (now, then))
        # An input that only one side has, such as a mask, says nothing about the samples.
        if not (given <= were_given or were_given <= given):
            if (rows := now.inputs[0].rows) != then.inputs[0].rows:
                yield "samples", f"a rank gives the model {rows} rows, and gave {then.inputs[0].rows}"
            yield "samples", "the model is given other inputs"
    for now, then in pairs:
        if now.draws != then.draws or (now.draws and now.random_state != then.random_state):
            yield "draws", "the forward pass draws other random numbers"


def _starting_buffers(side: Side) -> dict[tuple[int, str], InputFingerprint]:
    records = ((rank, record) for rank, own in side.job.ranks.items() for record in own.all(StartingBuffersRecord))
    return {(rank, buffer.name): buffer for rank, record in records for buffer in record.buffers}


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
