"""What replay has found during one step, and the record that it becomes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_lite.compat import c10d
from torchtitan_lite.compat.tensors import has_partial_sums, is_dtensor
from torchtitan_lite.core.fingerprints import Floats, pack
from torchtitan_lite.core.records import (
    Clip,
    Deviation,
    Reading,
    Reason,
    ReplayedLayer,
    ReplayedParameter,
    ReplayRecord,
)
from torchtitan_lite.probe.model import ParameterRegistry, TrackedParameter
from torchtitan_lite.probe.replay.calls import Call
from torchtitan_lite.probe.replay.twin import PERTURBATIONS, ReplayedBuffer
from torchtitan_lite.probe.replay.values import SKETCH_WIDTH, coarsest, dtype_name, sketch
from torchtitan_lite.probe.step import Step
from torchtitan_lite.probe.tensors import has_gradient

NO_GRADIENT, ZERO_GRADIENT, SOME_GRADIENT = range(3)
_WIRE_DTYPES = {"bfloat16": torch.bfloat16, "half": torch.float16}


@dataclass(eq=False)
class GradientSum:
    """One parameter's gradients since it was last updated. `ReplayedParameter` describes the fields."""

    parameter: Tensor
    twin: Floats = field(default_factory=lambda: np.zeros(SKETCH_WIDTH))
    noise: Floats = field(default_factory=lambda: np.zeros((len(PERTURBATIONS), SKETCH_WIDTH)))
    norms: list[float] = field(default_factory=list)
    is_replayed: bool = False
    has_stale_gradient: bool = False
    is_wrapped: bool = False
    doubt: Reason | None = None
    state: int = NO_GRADIENT
    """Of the real gradient, after the last backward pass."""
    readings: list[tuple[Any, str | None]] = field(default_factory=list)
    """Sketches, with their lines. A sharded gradient is a copy until all ranks can gather it."""
    line: str | None = None
    """Of the last write, whose result has not been read yet."""
    norm: float = 0.0
    clip: int | None = None
    optimizer: int | None = None
    slices: list[TrackedParameter] = field(default_factory=list)
    """Where the optimizer holds flat buffers or master weights. `readings` and `norm` are then of these alone."""

    def scale(self, factor: float) -> None:
        self.twin, self.noise = self.twin * factor, self.noise * factor
        self.norms = [value * factor for value in self.norms]
        self.readings = [(value * factor, line) for value, line in self.readings]

    def read(self, value: Any) -> None:
        self.readings.append((value, self.line))
        self.line = None

    def before_write(self, line: str) -> None:
        gradient: Any = self.parameter.grad
        # A gradient with partial sums is not reduced yet.
        if gradient is not None and not has_partial_sums(gradient):
            self.read(gradient.clone() if is_dtensor(gradient) else sketch(gradient))
            self.line = line


@dataclass
class Findings:
    reason: Reason | None = None
    """Why the step is not checked."""
    error: str = ""
    doubts: list[Reason] = field(default_factory=list)
    untested: list[Reason] = field(default_factory=list)
    outside_functions: set[str] = field(default_factory=set)
    calls: list[Call] = field(default_factory=list)
    """Those that a backward pass may still reach."""
    updated: dict[int, GradientSum] = field(default_factory=dict)
    clips: list[Clip] = field(default_factory=list)
    is_exact: bool = True
    compute_dtypes: set[torch.dtype] = field(default_factory=set)
    sum_dtypes: set[torch.dtype] = field(default_factory=set)
    replays: list[tuple[Call, list[ReplayedLayer], dict[str, ReplayedBuffer]]] = field(default_factory=list)
    unsettled: list[ReplayedBuffer] = field(default_factory=list)
    ended: Step | None = None
    """The step, if it ended inside a backward pass that is not yet replayed."""

    def settle_buffers(self) -> None:
        """A script may undo what recomputation did to a buffer, before the next call of the model or the update."""
        for buffer in self.unsettled:
            if buffer.deviation != buffer.if_put_back and buffer.is_put_back():
                buffer.deviation = buffer.if_put_back
        self.unsettled = []

    def record(self, number: int, sums: list[GradientSum], registry: ParameterRegistry) -> ReplayRecord:
        self.settle_buffers()
        layers, buffers = self._named_layers_and_buffers(registry)
        return ReplayRecord(
            step=number,
            doubts=list(dict.fromkeys(self.doubts)),
            is_exact=self.is_exact,
            compute_dtype=dtype_name(coarsest(self.compute_dtypes)),
            sum_dtype=dtype_name(coarsest(self.sum_dtypes)),
            clips=self.clips,
            parameters=[_describe(name, total) for total in sums if (name := _name_of(total, registry))],
            untested=list(dict.fromkeys(self.untested)),
            outside_functions=sorted(self.outside_functions),
            layers=layers,
            buffers=buffers,
        )

    def _named_layers_and_buffers(
        self, registry: ParameterRegistry
    ) -> tuple[list[ReplayedLayer], dict[str, Deviation]]:
        """Each with its largest deviations over the step's calls."""
        layers: dict[str, ReplayedLayer] = {}
        buffers: dict[str, Deviation] = {}
        for call, call_layers, call_buffers in self.replays:
            prefix, offset = registry.prefix_of(call.module) or "", len(layers)
            for layer in call_layers:
                name = f"{prefix}{layer.name}".rstrip(".")
                caller = None if layer.caller is None else f"{prefix}{layer.caller}".rstrip(".")
                kept = layers.setdefault(name, ReplayedLayer(name, caller, layer.began + offset, {}))
                _keep_largest(kept.deviations, layer.deviations.items())
            _keep_largest(buffers, ((prefix + name, found.deviation) for name, found in call_buffers.items()))
        return list(layers.values()), buffers


def gradient_state(parameter: Tensor) -> int:
    if parameter.grad is None:
        return NO_GRADIENT
    return SOME_GRADIENT if has_gradient(parameter) else ZERO_GRADIENT


def reduced_dtypes() -> set[torch.dtype]:
    """A script may round its gradients to 16 bits before it reduces them."""
    collectives = c10d.recorded_collectives() if dist.is_available() and dist.is_initialized() else []
    names = {entry.dtype for entry in collectives if "reduce" in entry.operation and entry.elements > 1}
    return {dtype for name, dtype in _WIRE_DTYPES.items() if name in names}


def _name_of(total: GradientSum, registry: ParameterRegistry) -> str | None:
    return total.slices[0].name if total.slices else registry.name_of(total.parameter)


def _describe(name: str, total: GradientSum) -> ReplayedParameter:
    found = [Reading(pack(value), line) for value, line in total.readings if not isinstance(value, Tensor)]
    return ReplayedParameter(
        name=name,
        size=total.parameter.numel(),
        twin=pack(total.twin),
        noise=pack(total.noise) if total.noise.any() else None,
        terms=len(total.norms),
        magnitude=float(np.linalg.norm(total.norms)),
        is_replayed=total.is_replayed,
        has_stale_gradient=total.has_stale_gradient,
        doubt=total.doubt,
        readings=[next(equal) for _, equal in groupby(found, lambda reading: reading.sketch)],
        dtype=dtype_name(coarsest({total.parameter.dtype})),
        is_wrapped=total.is_wrapped,
        norm=total.norm,
        clip=total.clip,
        optimizer=total.optimizer,
        slices=str([entry.shard.ranges for entry in total.slices if entry.shard.size]) if total.slices else None,
    )


def _keep_largest(kept: dict[str, Deviation], found: Iterable[tuple[str, Deviation]]) -> None:
    for key, new in found:
        old = kept.get(key, new)
        kept[key] = Deviation(float(np.maximum(old.error, new.error)), max(old.noise, new.noise))
