"""Finds the first wrong module: the first whose output differs, or else the first in the backward pass."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.layouts import without_numbers
from torchtitan_lite.core.records import LayerMoments, LayersRecord, ModelParallelRecord, Moments, SplitsRecord
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.results.model import LayerError

# The most that rounding moves the moments of an output between correct layouts, by precision.
MOMENT_TOLERANCES = {"float64": 1e-8, "float32": 3e-6, "tf32": 1e-3, "float16": 1e-3, "bfloat16": 2e-3, "float8": 2e-2}
# Between two tests, a module is named only if its error is this many times that of the modules before it.
_JUMP = 10


class Measured(NamedTuple):
    error: float
    tolerance: float

    @property
    def is_wrong(self) -> bool:
        return not self.error <= self.tolerance

    @property
    def excess(self) -> float:
        if not self.error:
            return 0.0
        return self.error / self.tolerance if self.tolerance and math.isfinite(self.error) else math.inf


@dataclass
class Layer:
    name: str
    """Empty for the whole model."""
    caller: str | None
    errors: dict[str, Measured] = field(default_factory=dict)
    """Those of `input`, `output`, `input_gradient` and `output_gradient` that are known."""

    def is_wrong(self, quantity: str) -> bool:
        return quantity in self.errors and self.errors[quantity].is_wrong


@dataclass(frozen=True)
class FirstWrongLayer:
    module: str | None = None
    direction: Literal["forward", "backward"] | None = None
    errors: list[LayerError] = field(default_factory=list)

    @property
    def note(self) -> str | None:
        what = "output" if self.direction == "forward" else "gradient in the backward pass"
        return f"the first wrong {what} is in module `{self.module}`" if self.module else None


def first_wrong_in_replay(
    forward: Sequence[Layer], backward: Sequence[Layer], gradients: Mapping[str, Measured]
) -> FirstWrongLayer:
    """The same layers, in the order in which they end in each pass. `gradients` are the parameters'."""
    by_name = {layer.name: layer for layer in forward}
    own = _by_owner(gradients, by_name)
    produced = {
        layer.name: max(found, key=lambda measured: measured.excess)
        for layer in backward
        if (found := [*own.get(layer.name, ()), *filter(None, [layer.errors.get("input_gradient")])])
    }
    errors = _chart(forward, produced)
    if any(layer.caller is None and layer.is_wrong("output") for layer in forward):
        first = next(layer for layer in forward if layer.is_wrong("output"))
        return FirstWrongLayer(_source(first, by_name, "input").name or first.name or None, "forward", errors)
    wrong = [by_name[name] for name, measured in produced.items() if measured.is_wrong]
    passes_agree = not any(layer.is_wrong("input_gradient") for layer in forward)
    if not wrong or (passes_agree and len(wrong) > 1 and all(measured.is_wrong for measured in gradients.values())):
        return FirstWrongLayer(errors=errors)  # The fault came after the backward pass, and hit every module alike.
    return FirstWrongLayer(
        _source(wrong[0], by_name, "output_gradient").name or wrong[0].name or None, "backward", errors
    )


def first_wrong_between(
    evidence: Evidence,
    reference: Evidence,
    step: int,
    gradients: Mapping[str, Measured],
    forward: list[Layer] | None = None,
) -> FirstWrongLayer:
    """For a test whose gradients first differ from the reference's at `step`. It names no module when in doubt."""
    forward = _compare_moments(evidence, reference) if forward is None else forward
    by_name = {layer.name: layer for layer in forward}
    own = _by_owner(gradients, by_name)
    produced = {name: max(own[name], key=lambda m: m.excess) for name in _backward_order(forward) if name in own}
    errors = _chart(forward if step == 1 else [], produced)
    outputs = {layer.name: layer.errors["output"] for layer in forward if layer.name and "output" in layer.errors}
    if step == 1 and any(measured.is_wrong for measured in outputs.values()):
        name = _first_jump(outputs)
        source = _source(by_name[name], by_name, "input") if name else None
        # Where the model's own input differs, the fault is in the data.
        is_known = source is not None and source.name and not source.is_wrong("input")
        return FirstWrongLayer(source.name if source and is_known else None, "forward", errors)
    owners = {name.rpartition(".")[0] for name, measured in gradients.items() if measured.is_wrong}
    if len(owners) == 1 and _first_jump(dict(sorted(gradients.items(), key=lambda item: item[1].is_wrong))):
        return FirstWrongLayer(owners.pop() or None, "backward", errors)
    name = _first_jump(produced)
    # If the last module's gradient is wrong as well, the fault may be in the loss or in the reduction.
    return FirstWrongLayer(name if name and name != next(iter(produced)) else None, "backward", errors)


def _source(layer: Layer, by_name: Mapping[str, Layer], received: str) -> Layer:
    """A module that received a wrong tensor is not at fault. The code that called it is."""
    seen = {layer.name}
    while layer.is_wrong(received) and layer.caller is not None and layer.caller in by_name.keys() - seen:
        layer = by_name[layer.caller]
        seen.add(layer.name)
    return layer


def _first_jump(errors: Mapping[str, Measured]) -> str | None:
    before = 0.0
    for name, measured in errors.items():
        if measured.is_wrong:
            return None if measured.error < _JUMP * before else name
        before = max(before, measured.error)
    return None


def _by_owner(gradients: Mapping[str, Measured], layers: Mapping[str, Layer]) -> dict[str, list[Measured]]:
    """By the innermost module that holds the parameter and whose call was seen."""
    owned: dict[str, list[Measured]] = {}
    for parameter, measured in gradients.items():
        owner = parameter.rpartition(".")[0]
        while owner and owner not in layers:
            owner = owner.rpartition(".")[0]
        owned.setdefault(owner, []).append(measured)
    return owned


def _backward_order(forward: Sequence[Layer]) -> list[str]:
    return [layer.name for layer in reversed(forward) if layer.name]


def _chart(forward: Iterable[Layer], backward: Mapping[str, Measured]) -> list[LayerError]:
    outputs = {layer.name: layer.errors["output"] for layer in forward if "output" in layer.errors}
    passes: list[tuple[Literal["forward", "backward"], Mapping[str, Measured]]]
    passes = [("forward", outputs), ("backward", backward)]
    return [
        LayerError(module=name, direction=direction, error=error if math.isfinite(error) else None, tolerance=tolerance)
        for direction, errors in passes
        for name, (error, tolerance) in errors.items()
        if name
    ]


def _compare_moments(evidence: Evidence, reference: Evidence) -> list[Layer]:
    """The modules whose calls both tests saw, in the order of the test with fewer ranks."""
    sides = sorted((reference, evidence), key=lambda side: side.manifest.ngpu)
    tolerance = max(MOMENT_TOLERANCES[side.training.precision] for side in sides)
    splits = reference.training.splits
    first, second = (read_moments(side, splits if side is evidence else None) for side in sides)
    layers = compare_layers(first, second, tolerance)
    return _without_partial_sums(layers) if splits and splits.parts else layers


def compare_layers(
    first: Mapping[str, LayerMoments], second: Mapping[str, LayerMoments], tolerance: float
) -> list[Layer]:
    layers = []
    for name in filter(second.__contains__, first):
        layer = Layer(name, first[name].caller)
        for quantity in ("input", "output"):
            ours, theirs = getattr(first[name], quantity), getattr(second[name], quantity)
            if ours and theirs and (error := _moment_error(ours, theirs)) is not None:
                layer.errors[quantity] = Measured(error, tolerance)
        layers.append(layer)
    return layers


def _without_partial_sums(layers: list[Layer]) -> list[Layer]:
    """Inside a module whose output is right, a rank may hold one term of a sum that the module's own code completes."""
    agreeing = {
        layer.name for layer in layers if layer.name and "output" in layer.errors and not layer.is_wrong("output")
    }
    return [layer for layer in layers if agreeing.isdisjoint(_prefixes(layer.name)[:-1])]


def _prefixes(name: str) -> list[str]:
    return list(accumulate(name.split("."), "{}.{}".format))


def _module_names(splits: SplitsRecord, rank: int, names: Sequence[str], is_pipeline: bool) -> dict[str, str | None]:
    """A rank's modules under their one-rank names. None for one whose layers lie on several stages."""
    wholes = {name: name for name in names} | {part.name: part.whole for part in splits.parts if part.rank == rank}
    found: dict[str, str | None] = {}
    for name, whole in wholes.items():
        own, theirs = _prefixes(name)[-2::-1], _prefixes(whole)[-2::-1]
        if len({without_numbers(one).split(".")[-2:][0] for one in (name, whole)}) == 1:  # Not a tied copy's name.
            found |= dict(zip(own, theirs, strict=False))
    held = set(wholes.values())
    shared = {
        prefix
        for part in splits.parts
        if is_pipeline and part.whole not in held and part.name != part.whole
        for prefix in _prefixes(part.whole)
    }
    return {name: None if whole in shared else whole for name, whole in found.items()}


def read_moments(evidence: Evidence, splits: SplitsRecord | None = None) -> dict[str, LayerMoments]:
    """Empty if the probe lost some. They only locate a difference, which stands without them."""
    found: dict[str, LayerMoments] = {}
    left_out = set()
    ranks = evidence.jobs[0].ranks
    try:
        recorded = {rank: records.all(LayersRecord) for rank, records in ranks.items()}
    except MissingEvidence:
        return {}
    is_pipeline = any(one.previous_stage is not None for own in ranks.values() for one in own.all(ModelParallelRecord))
    for rank, records in ranks.items():
        names = _module_names(splits, rank, [shard.name for shard in records.parameters], is_pipeline) if splits else {}
        for layer in (layer for record in recorded[rank] for layer in record.layers):
            holder = next((prefix for prefix in reversed(_prefixes(layer.name)) if prefix in names), "")
            if (whole := names.get(holder, "")) is None and holder == layer.name:
                left_out.add(holder)
            name = layer.name if whole is None else whole + layer.name.removeprefix(holder)
            found[name] = found[name] + layer if name in found else layer
    return {name: layer for name, layer in found.items() if name not in left_out}


def _moment_error(ours: Moments, theirs: Moments) -> float | None:
    """Relative to the root mean square. None if neither tensor is finite, as an attention mask is not."""
    means = [[total / moments.sums[0] for total in moments.sums[1:]] for moments in (ours, theirs)]
    finite = [all(map(math.isfinite, side)) for side in means]
    if not all(finite):
        return math.inf if any(finite) else None
    (our_mean, our_square, *our_weighted), (their_mean, their_square, *their_weighted) = means
    gaps = [abs(our_mean - their_mean), abs(math.sqrt(our_square) - math.sqrt(their_square))]
    if ours.width == theirs.width:  # Otherwise the last dimension is split, and the weights fall on other elements.
        gaps.append(math.dist(our_weighted, their_weighted) * math.sqrt(ours.width / len(our_weighted)))
    scale = math.sqrt(max(our_square, their_square))
    return max(gaps) / scale if scale else 0.0
