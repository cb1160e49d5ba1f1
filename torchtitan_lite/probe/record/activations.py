"""Summarizes each module's input and output in a job's first step, so that `matches` can name the first wrong one."""

import functools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan_lite.compat.tensors import (
    finished_values,
    has_partial_sums,
    holds_no_values,
    is_being_traced,
    plain_arithmetic,
)
from torchtitan_lite.core.fingerprints import Floats, projection_vectors
from torchtitan_lite.core.records import LayerMoments, LayersRecord, Moments
from torchtitan_lite.probe.calls import CalledModel
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.names import module_names
from torchtitan_lite.probe.replay.values import tensors_in
from torchtitan_lite.probe.step import ModelCall, Step

# A large tensor is read in blocks, so that its float64 copy stays out of the job's peak memory.
_MOST_AT_ONCE = 1 << 20


class ActivationRecorder(Instrument):
    subject, writes = "layers", (LayersRecord,)
    setting = "record_layers"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        context.layer_watchers += (self,)
        self._names: dict[CalledModel, dict[nn.Module, str]] = {}
        self._layers: weakref.WeakKeyDictionary[ModelCall, list[LayerMoments]] = weakref.WeakKeyDictionary()
        self._open: list[str] = []

    def before_layer(self, module: nn.Module, inputs: tuple[Any, Any], call: ModelCall | None) -> Any:
        if call is None or not call.has_gradients or self.context.is_muted or is_being_traced():
            return None
        with self.guard():
            if call.model not in self._names:
                self._names[call.model] = module_names(module)
            name, caller = self._names[call.model].get(module), self._open[-1] if self._open else None
            if name is not None and name != caller:
                kind = next(base.__name__ for base in type(module).__mro__ if ".fsdp" not in base.__module__)
                layer = LayerMoments(name, caller, _moments(inputs), None, kind)
                self._open.append(name)
                return call, layer
        return None

    def after_layer(self, token: Any, output: Any, returned: bool) -> None:
        self._open.pop()
        if returned:
            call, layer = token
            with self.guard():
                layer.output = _moments(output)
                self._layers.setdefault(call, []).append(layer)

    def step_ended(self, step: Step) -> None:
        if step.number > 1:
            return
        self.context.layer_watchers = tuple(other for other in self.context.layer_watchers if other is not self)
        names, self._names = self._names, {}
        prefixes = {model: self.context.parameters.prefix_of(next(iter(inside))) for model, inside in names.items()}
        layers: dict[str, LayerMoments] = {}
        for call in step.training_calls:
            prefix = prefixes.get(call.model)
            for layer in self._layers.get(call, ()) if prefix is not None else ():
                layer.name = f"{prefix}{layer.name}".rstrip(".")
                layer.caller = None if layer.caller is None else f"{prefix}{layer.caller}".rstrip(".")
                layers[layer.name] = layers[layer.name] + layer if layer.name in layers else layer
        self.context.write(LayersRecord(list(layers.values())))


def _moments(value: Any) -> Moments | None:
    """Of the first tensor. A scalar is left out, since a mean over a rank's samples depends on the layout."""
    tensor: Any = next(tensors_in(value, 1), None)
    if tensor is None or not tensor.ndim or tensor.is_nested or tensor.layout != torch.strided or tensor.is_complex():
        return None
    if holds_no_values(tensor) or has_partial_sums(tensor):
        return None
    with plain_arithmetic():
        values: Tensor = finished_values(tensor)
        if not values.numel() or values.is_quantized:
            return None
        width = values.size(-1) if values.ndim > 1 else 1
        rows, columns, squares = values.reshape(-1, width), np.zeros(width), 0.0
        for block in rows.split(max(1, _MOST_AT_ONCE // width)) if values.numel() > _MOST_AT_ONCE else [rows]:
            wide = block.to("cpu", torch.float64, copy=True).numpy()
            columns += np.einsum("rc->c", wide)
            squares += np.einsum("rc,rc->", wide, wide)
    with np.errstate(all="ignore"):
        sums = [values.numel(), columns.sum(), squares, *np.einsum("c,cp->p", columns, _weights(width))]
    return Moments(width, [float(f"{total:.10g}") for total in sums])


@functools.cache
def _weights(width: int) -> Floats:
    return projection_vectors((width,), [np.arange(width)])[0]
