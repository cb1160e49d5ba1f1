"""Summarizes each module's input and output in a job's first step, so that `matches` can name the first wrong one."""

import functools
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan_lite.compat.nested_calls import finished_values, is_being_traced, unobserved, watch_module_calls
from torchtitan_lite.compat.tensors import holds_no_values, in_backward, is_dtensor
from torchtitan_lite.core.fingerprints import Floats, projection_vectors
from torchtitan_lite.core.records import LayerMoments, LayersRecord, Moments
from torchtitan_lite.probe.context import ProbeContext
from torchtitan_lite.probe.replay.names import module_names, renaming
from torchtitan_lite.probe.replay.values import tensors_in

# A large tensor is read in blocks, so that its float64 copy stays out of the job's peak memory.
_MOST_AT_ONCE = 1 << 20


class MomentRecorder:
    def __init__(self, context: ProbeContext) -> None:
        self.is_watching = True
        self._context = context
        self._thread = threading.current_thread()
        self._names: dict[nn.Module, dict[nn.Module, str]] = {}
        """By outermost module."""
        self._layers: dict[tuple[nn.Module, str], LayerMoments] = {}
        self._open: list[tuple[nn.Module, str]] = []

    def install(self) -> None:
        watch_module_calls(self)
        self._context.step_listeners.append(self._write)

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._context.is_muted or threading.current_thread() is not self._thread or in_backward():
            return None
        if is_being_traced() or not (self._open or torch.is_grad_enabled()):
            return None
        root, caller = self._open[-1] if self._open else (module, None)
        with self._context.guard("layers"):
            if root not in self._names:
                self._names[root] = module_names(root)
            name = self._names[root].get(module)
            if name is not None and name != caller:
                moments = _moments((args, kwargs))
                self._open.append((root, name))
                return caller, moments
        return None

    def after_call(self, token: Any, output: Any, returned: bool) -> None:
        key, (caller, given) = self._open.pop(), token
        if returned:
            with self._context.guard("layers"):
                new = LayerMoments(key[1], caller, given, _moments(output))
                if (layer := self._layers.setdefault(key, new)) is not new:
                    layer.input, layer.output = _sum(layer.input, new.input), _sum(layer.output, new.output)

    def _write(self, step: int) -> None:
        if self.is_watching:
            self.is_watching = False
            name_of, layers = self._context.parameters.name_of, []
            trained = (root for root, names in self._names.items() if any(map(name_of, root.parameters())))
            renamings = {root: renaming(self._names[root], name_of) for root in trained}
            for (root, _), layer in self._layers.items():
                if rename := renamings.get(root):
                    caller = None if layer.caller is None else rename(layer.caller)
                    layers.append(LayerMoments(rename(layer.name), caller, layer.input, layer.output))
            self._names, self._layers = {}, {}
            self._context.write(LayersRecord(layers))


def _moments(value: Any) -> Moments | None:
    """Of the first tensor. A scalar is left out, since a mean over a rank's samples depends on the layout."""
    tensor: Any = next(tensors_in(value, 1), None)
    if tensor is None or not tensor.ndim or tensor.is_nested or tensor.layout != torch.strided or tensor.is_complex():
        return None
    if holds_no_values(tensor) or (is_dtensor(tensor) and any(p.is_partial() for p in tensor.placements)):
        return None
    with unobserved():
        values: Tensor = finished_values(tensor)
        if not values.numel() or values.is_quantized:
            return None
        width = values.size(-1) if values.ndim > 1 else 1
        rows, columns, squares = values.reshape(-1, width), np.zeros(width), 0.0
        for block in rows.split(max(1, _MOST_AT_ONCE // width)) if values.numel() > _MOST_AT_ONCE else [rows]:
            wide = block.double().cpu().numpy()
            columns += np.einsum("rc->c", wide)
            squares += np.einsum("rc,rc->", wide, wide)
    with np.errstate(all="ignore"):
        sums = [values.numel(), columns.sum(), squares, *np.einsum("c,cp->p", columns, _weights(width))]
    return Moments(width, [float(f"{total:.10g}") for total in sums])


@functools.cache
def _weights(width: int) -> Floats:
    return projection_vectors((width,), [np.arange(width)])[0]


def _sum(first: Moments | None, second: Moments | None) -> Moments | None:
    return first + second if first and second else None
