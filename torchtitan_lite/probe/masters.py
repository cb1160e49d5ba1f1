"""Finds the model's parameters behind master weights: the copies, slices and flat buffers that an optimizer holds.

Until its first update a master has the values of what it stands for. Equal values, as zero biases have, are told apart
by shared memory, by the gradients, and last by their order.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from torchtitan_lite.compat.tensors import is_dtensor, plain_arithmetic
from torchtitan_lite.probe.context import Unreadable
from torchtitan_lite.probe.tensors import dense_values, stored_gradient

# A value that a parameter holds more often than this does not show where a slice starts.
_MOST_PLACES = 16
_PARALLEL = 0.9999


@dataclass(frozen=True, eq=False)
class MasterSlice:
    parameter: Tensor
    offset: int
    """Where the slice starts in the flattened master."""
    elements: range
    """Of this rank's flattened values of the parameter."""

    def of_master(self, master: Tensor) -> Tensor:
        return _flat(master)[self.offset : self.offset + len(self.elements)]

    def of_parameter(self, values: Tensor) -> Tensor:
        return _flat(values)[self.elements.start : self.elements.stop]


@torch.no_grad()
@plain_arithmetic()
def find_masters(tensors: Iterable[Tensor], parameters: Iterable[Tensor]) -> dict[int, list[MasterSlice]]:
    """By the id of each tensor that stands for some of the parameters, which are in their model's order."""
    search = _Search([parameter for parameter in parameters if _is_readable(parameter)])
    masters = [tensor for tensor in tensors if _is_readable(tensor)] if search.parameters else []
    found: dict[int, list[MasterSlice]] = {}
    for master in masters:
        if slices := search.proven(master):
            found[id(master)] = search.claim(slices)
    if not found:  # A tensor outside any model, such as a learned temperature, may equal a bias by chance.
        return {}
    search.last = -1
    for master in masters:
        if slices := found.get(id(master)) or next(search.candidates(master), None):
            found[id(master)] = search.claim(slices)
    return found


@torch.no_grad()
@plain_arithmetic()
def stale_share(master: Tensor, model: Tensor) -> float:
    """The share of the model's values that are not the master's, rounded up or down."""
    limits = torch.finfo(min(master.dtype, model.dtype, key=lambda dtype: -torch.finfo(dtype).eps))
    stale = 0
    for ours, theirs in zip(_flat(master).split(1 << 20), _flat(model).split(1 << 20), strict=True):
        if not torch.equal(ours.to(theirs), theirs):
            ours, theirs = ours.double(), theirs.to(ours.device, torch.float64)
            stale += int(((ours - theirs).abs() > limits.eps * ours.abs().clamp(min=limits.tiny)).sum())
    return stale / max(master.numel(), 1)


class _Search:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.last = -1
        """The position of the parameter that was found last."""
        self._positions = {id(parameter): position for position, parameter in enumerate(parameters)}
        self._claimed: dict[int, list[range]] = defaultdict(list)
        self._by_main_param = {id(vars(p).get("main_param")): position for position, p in enumerate(parameters)}
        self._share = 0.0
        """How far into its parameter the last slice of a single parameter began."""

    def claim(self, slices: list[MasterSlice]) -> list[MasterSlice]:
        for part in slices:
            self.last = self._positions[id(part.parameter)]
            self._claimed[self.last].append(part.elements)
        if len(slices) == 1 and len(slices[0].elements) < (size := len(_flat(slices[0].parameter))):
            self._share = slices[0].elements.start / size
        return slices

    def proven(self, master: Tensor) -> list[MasterSlice] | None:
        if views := [part for parameter in self.parameters if (part := _overlap(parameter, master, parameter))]:
            return sorted(views, key=lambda part: part.offset)
        gradient, values = stored_gradient(master), _flat(master)
        is_telling, first = len(values[:4096].unique()) > 2, None
        for slices in self.candidates(master, one_shape=is_telling):
            if gradient is not None and all(_has_gradient_of(part, gradient) for part in slices):
                return slices
            first = first or slices
        return first if is_telling or id(master) in self._by_main_param else None

    def candidates(self, master: Tensor, one_shape: bool = False) -> Iterator[list[MasterSlice]]:
        """With `one_shape`, only parameters of the first match's shape follow it: layers that were cloned."""
        values, count = _flat(master), len(self.parameters)
        anchor, shape = int(values.abs().argmax()), None
        declared = self._by_main_param.get(id(master))  # Megatron's.
        for position in [(self.last + 1 + i) % count for i in range(count)] if declared is None else [declared]:
            if shape not in (None, self.parameters[position].shape):
                continue
            for start in self._starts(master, anchor, self.parameters[position]):
                if slices := self._extended(values, position, start):
                    shape = self.parameters[position].shape if one_shape else None
                    yield slices

    def _starts(self, master: Tensor, anchor: int, parameter: Tensor) -> list[int]:
        """Where the master may start, counted from the parameter's first element."""
        values, own = _flat(master), _flat(parameter)
        places = (own == values[anchor].to(own)).nonzero().flatten()
        if len(places) <= _MOST_PLACES:
            starts = [place - anchor for place in places.tolist()]
        else:
            starts = [*range(0, len(own), max(len(values), len(own) // 64)), len(own) - len(values)]
        gradients = [stored_gradient(master), stored_gradient(parameter)]
        if gradients[0] is not None and gradients[1] is not None and (view := _overlap(parameter, *gradients)):  # type: ignore[arg-type]
            return [view.elements.start - view.offset]
        is_inside = range(len(own) - len(values) + 1).__contains__
        return sorted(set(starts), key=lambda start: (not is_inside(start), abs(start - self._share * len(own))))

    def _extended(self, values: Tensor, position: int, start: int) -> list[MasterSlice] | None:
        """Follows a flat buffer from one parameter to those before and after it. Its end may be padding."""
        if (found := self._match(values, position, start)) is None:
            return None
        slices, used = [found], {position}
        while offset := slices[0].offset:
            earlier = self._neighbours(slices[0], -1, used)
            matches = (self._match(values, other, len(_flat(self.parameters[other])) - offset) for other in earlier)
            if (found := next(filter(None, matches), None)) is None:
                return None
            slices.insert(0, found)
            used.add(self._positions[id(found.parameter)])
        while (end := slices[-1].offset + len(slices[-1].elements)) < len(values):
            matches = (self._match(values, other, -end) for other in self._neighbours(slices[-1], 1, used))
            if (found := next(filter(None, matches), None)) is None:
                return None if values[end:].any() or not values.any() else slices
            slices.append(found)
            used.add(self._positions[id(found.parameter)])
        return slices

    def _neighbours(self, part: MasterSlice, direction: int, used: set[int]) -> list[int]:
        position = self._positions[id(part.parameter)]
        others = range(position + direction, len(self.parameters) if direction > 0 else -1, direction)
        return [other for other in others if other not in used]

    def _match(self, values: Tensor, position: int, start: int) -> MasterSlice | None:
        parameter = self.parameters[position]
        own = _flat(parameter)
        elements = range(max(start, 0), min(start + len(values), len(own)))
        is_taken = any(old.start < elements.stop and elements.start < old.stop for old in self._claimed[position])
        if not elements or is_taken or (is_dtensor(parameter) and len(elements) != len(own)):
            return None
        part = MasterSlice(parameter, elements.start - start, elements)
        return part if torch.equal(part.of_master(values).to(own), part.of_parameter(own)) else None


def _overlap(parameter: Tensor, outer: Tensor, inner: Tensor) -> MasterSlice | None:
    """The part of `inner`, which is the parameter or its gradient, that lies in the memory of `outer`."""
    outer, inner = dense_values(outer), dense_values(inner)
    if (outer.dtype, outer.device) != (inner.dtype, inner.device) or not (
        outer.is_contiguous() and inner.is_contiguous()
    ):
        return None
    start = (outer.data_ptr() - inner.data_ptr()) // outer.element_size()
    elements = range(max(start, 0), min(start + outer.numel(), inner.numel()))
    return MasterSlice(parameter, elements.start - start, elements) if elements else None


def _has_gradient_of(part: MasterSlice, gradient: Tensor) -> bool:
    """Up to a factor, such as a loss scale."""
    if (own := stored_gradient(part.parameter)) is None or not _is_readable(own) or not _is_readable(gradient):
        return False
    ours = part.of_master(gradient).double()
    theirs = part.of_parameter(own).to(ours)
    return len(ours) == len(theirs) > 1 and bool(ours @ theirs > _PARALLEL * ours.norm() * theirs.norm())


def _flat(tensor: Tensor) -> Tensor:
    return dense_values(tensor).detach().reshape(-1)


def _is_readable(tensor: Tensor) -> bool:
    with suppress(Unreadable):
        return tensor.layout == torch.strided and tensor.is_floating_point() and dense_values(tensor).numel() > 0
    return False
