"""Follows one small parameter of each optimizer from the backward passes to the update."""

import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from torchtitan_lite.compat.compiler import span_if_profiling
from torchtitan_lite.compat.tensors import has_partial_sums, hidden_from_dynamo
from torchtitan_lite.compat.training_loop import runs_custom_code
from torchtitan_lite.core.fingerprints import WIDTH, Floats
from torchtitan_lite.core.records import PROBE_SPAN, LossScaleRecord, PassesRecord, StaleGradientRecord
from torchtitan_lite.probe.context import Instrument, ProbeContext, Unreadable
from torchtitan_lite.probe.model import TrackedParameter
from torchtitan_lite.probe.step import BackwardPass, Clipping, Update
from torchtitan_lite.probe.tensors import fingerprints, has_gradient, hash_of, shard_of

# With fewer values, the gradients of two batches could point the same way.
_FEWEST_VALUES = 8
# Reading a gradient waits for the device, so only steps 2 to this one are measured.
_LAST_MEASURED_STEP = 4


@dataclass(eq=False)
class _Watched:
    """A parameter, since its last update."""

    parameter: TrackedParameter
    left_over: int | None = None
    """The hash of the gradient that the update left, until the script changes or clears that."""
    passes: list[tuple[int, Floats]] = field(default_factory=list)
    """Each pass's call site, and the fingerprint of what it added."""
    was_added_to: bool = False
    before: Floats | None = None
    arrived: Floats | None = None
    weights: set[int] = field(default_factory=set)
    norm: float = 0.0
    """The gradient's norm after the last pass, times the factor of any clipping since."""

    def gradient(self) -> Floats:
        if (gradient := self.parameter.tensor.grad) is not None and not has_partial_sums(gradient):
            with suppress(Unreadable):
                if gradient.shape == self.parameter.tensor.shape:
                    return fingerprints([self.parameter.gradient()], [self.parameter.shard])[0]
        return np.zeros(WIDTH)

    def gradient_hash(self) -> int | None:
        return None if (gradient := self.parameter.tensor.grad) is None else hash_of(gradient)

    def receive(self, gradient: Tensor | None) -> None:
        """It sees a pass's own gradient even if an engine then moves that to a buffer."""
        with suppress(Unreadable):
            if gradient is not None and self.parameter.offset is None and not has_partial_sums(gradient):
                row = fingerprints([gradient], [shard_of(gradient)])[0]
                self.arrived = row if self.arrived is None else self.arrived + row


class GradientRecorder(Instrument):
    subject, writes = "gradients between updates", (StaleGradientRecord, PassesRecord, LossScaleRecord)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._watched: weakref.WeakKeyDictionary[Optimizer, _Watched] = weakref.WeakKeyDictionary()
        self._hooks: list[Any] = []
        self._is_stale = False
        self._on_gradient = hidden_from_dynamo(self._receive)

    @property
    def _measured(self) -> list[_Watched]:
        return list(self._watched.values()) if self.context.step.number <= _LAST_MEASURED_STEP else []

    def before_backward(self, backward: BackwardPass) -> None:
        for watched in self._watched.values():
            tensor = watched.parameter.tensor
            if watched.left_over is None:
                continue
            # A script may also scale the old gradient down, as a momentum of its own.
            if not has_gradient(tensor) or (not watched.was_added_to and watched.gradient_hash() != watched.left_over):
                watched.left_over = None
        for watched in self._measured:
            tensor = watched.parameter.tensor
            watched.before, watched.arrived = watched.gradient(), None
            if tensor.requires_grad and tensor.is_leaf and watched.parameter.offset is None:
                watched.weights.add(hash_of(tensor))
                self._hooks.append(tensor.register_hook(partial(self._on_gradient, watched)))

    def _receive(self, watched: _Watched, gradient: Tensor | None) -> None:
        with self.guard(), span_if_profiling(PROBE_SPAN):
            watched.receive(gradient)

    def after_backward(self, backward: BackwardPass, returned: bool) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for watched in self._watched.values():
            if watched.left_over is not None:
                watched.was_added_to |= watched.gradient_hash() not in (None, watched.left_over)
        for watched in self._measured:
            if watched.before is not None:
                now = watched.gradient()
                added = now - watched.before if watched.arrived is None else watched.arrived
                watched.passes.append((backward.site, added))
                watched.norm = now[0]

    def before_clip(self, clipping: Clipping) -> None:
        for watched in self._measured:
            watched.norm /= watched.gradient()[0] or 1.0

    def after_clip(self, clipping: Clipping) -> None:
        for watched in self._measured:
            watched.norm *= watched.gradient()[0]

    def update_skipped(self) -> None:
        for watched in self._watched.values():
            watched.passes.clear()

    def before_update(self, update: Update) -> None:
        if (watched := self._watched.get(update.optimizer)) is None:
            return
        step, name = self.context.step.number, watched.parameter.name
        if watched.left_over is not None and watched.was_added_to and not self._is_stale:
            self._is_stale = has_gradient(watched.parameter.tensor)
            if self._is_stale:
                self.context.write(StaleGradientRecord(step, name))
        if not watched.passes:
            return
        # Passes from elsewhere, as in a GAN, and passes at other weights, as in SAM, may be meant for something else.
        added = [row[1:] for site, row in watched.passes if site == watched.passes[-1][0]]
        if len(added) > 1 and len(watched.weights) <= 1:
            self.context.write(PassesRecord(step, name, len(added), added[-1].tolist(), np.sum(added, 0).tolist()))
        scale = update.passes[-1].loss_scale if update.passes else None
        if scale and not runs_custom_code(update.optimizer) and (norm := watched.gradient()[0]) and watched.norm:
            self.context.write(LossScaleRecord(step, scale, watched.norm / norm * update.gradient_scale))

    def after_update(self, update: Update) -> None:
        if earlier := self._watched.get(update.optimizer):
            parameter = earlier.parameter
        else:
            held = self.context.parameters.track([one for one in update.parameters if one.grad is not None])
            # A bias may have no gradient but rounding, as an attention key's has.
            held.sort(
                key=lambda one: (
                    np.prod(one.shard.shape) < _FEWEST_VALUES,
                    "bias" in one.name,
                    np.prod(one.shard.shape),
                )
            )
            if (found := next((one for one in held if has_gradient(one.tensor)), None)) is None:
                return
            parameter = found
        watched = self._watched[update.optimizer] = _Watched(parameter)
        # An engine overwrites the gradient of a master copy, and need not clear it.
        if parameter.owner and parameter.original is None:
            watched.left_over = watched.gradient_hash()
