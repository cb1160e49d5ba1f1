"""What replay has found during one step, and the record that it becomes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_lite.compat import c10d
from torchtitan_lite.compat.nested_calls import (
    finished_values,
)
from torchtitan_lite.core.fingerprints import Floats, pack
from torchtitan_lite.core.records import Clip, Deviation, ReplayedLayer, ReplayedParameter, ReplayRecord
from torchtitan_lite.probe.replay.calls import Call
from torchtitan_lite.probe.replay.names import renaming
from torchtitan_lite.probe.replay.twin import PERTURBATIONS
from torchtitan_lite.probe.replay.values import SKETCH_WIDTH, coarsest, dtype_name

NameOf = Callable[[Tensor], str | None]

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
    is_carried: bool = False
    doubt: str = ""
    state: int = NO_GRADIENT
    """Of the real gradient, after the last backward pass."""
    gradient: Floats | None = None
    norm: float = 0.0
    clip: int | None = None
    clip_factor: float | None = None
    """What clipping multiplied the gradient by. None if it did something else."""
    optimizer: int | None = None

    def scale(self, factor: float) -> None:
        self.twin, self.noise = self.twin * factor, self.noise * factor
        self.norms = [value * factor for value in self.norms]
        self.gradient = None if self.gradient is None else self.gradient * factor


@dataclass
class OpenStep:
    reason: str = ""
    """Why the step is not checked."""
    doubts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    """Those that a backward pass may still reach."""
    updated: dict[int, GradientSum] = field(default_factory=dict)
    updated_ids: set[int] = field(default_factory=set)
    """Also in a step that is not checked."""
    clips: list[Clip] = field(default_factory=list)
    optimizers: int = 0
    is_exact: bool = True
    compute_dtypes: set[torch.dtype] = field(default_factory=set)
    sum_dtypes: set[torch.dtype] = field(default_factory=set)
    replays: list[tuple[Call, list[ReplayedLayer], dict[str, Deviation]]] = field(default_factory=list)
    has_ended: bool = False

    def record(self, number: int, sums: list[GradientSum], name_of: NameOf) -> ReplayRecord:
        layers, buffers = self._named_layers_and_buffers(name_of)
        return ReplayRecord(
            step=number,
            doubts=list(dict.fromkeys(self.doubts)),
            is_exact=self.is_exact,
            compute_dtype=dtype_name(coarsest(self.compute_dtypes)),
            sum_dtype=dtype_name(coarsest(self.sum_dtypes | _reduced_dtypes())),
            clips=self.clips,
            parameters=[_describe(name, total) for total in sums if (name := name_of(total.parameter))],
            layers=layers,
            buffers=buffers,
        )

    def _named_layers_and_buffers(self, name_of: NameOf) -> tuple[list[ReplayedLayer], dict[str, Deviation]]:
        """Each with its largest deviations over the step's calls."""
        layers: dict[str, ReplayedLayer] = {}
        buffers: dict[str, Deviation] = {}
        for call, call_layers, call_buffers in self.replays:
            rename, offset = renaming(call.trace.names, name_of), len(layers)
            for layer in call_layers:
                name, caller = rename(layer.name), None if layer.caller is None else rename(layer.caller)
                kept = layers.setdefault(name, ReplayedLayer(name, caller, layer.began + offset, {}))
                _keep_largest(kept.deviations, layer.deviations.items())
            _keep_largest(buffers, ((rename(name), found) for name, found in call_buffers.items()))
        return list(layers.values()), buffers


def gradient_state(parameter: Tensor) -> int:
    if parameter.grad is None:
        return NO_GRADIENT
    values = finished_values(parameter.grad)
    return SOME_GRADIENT if (values.to_dense() if values.is_sparse else values).any() else ZERO_GRADIENT


def _reduced_dtypes() -> set[torch.dtype]:
    """A script may round its gradients to 16 bits before it reduces them."""
    collectives = c10d.recorded_collectives() if dist.is_available() and dist.is_initialized() else []
    names = {entry.dtype for entry in collectives if "reduce" in entry.operation and entry.elements > 1}
    return {dtype for name, dtype in _WIRE_DTYPES.items() if name in names}


def _describe(name: str, total: GradientSum) -> ReplayedParameter:
    return ReplayedParameter(
        name=name,
        size=total.parameter.numel(),
        twin=pack(total.twin),
        noise=pack(total.noise) if total.noise.any() else None,
        terms=len(total.norms),
        magnitude=float(np.linalg.norm(total.norms)),
        is_replayed=total.is_replayed,
        is_carried=total.is_carried,
        doubt=total.doubt,
        gradient=None if total.gradient is None else pack(total.gradient),
        norm=total.norm,
        clip=total.clip,
        optimizer=total.optimizer,
    )


def _keep_largest(kept: dict[str, Deviation], found: Iterable[tuple[str, Deviation]]) -> None:
    for key, new in found:
        old = kept.get(key, new)
        kept[key] = Deviation(float(np.maximum(old.error, new.error)), max(old.noise, new.noise))
