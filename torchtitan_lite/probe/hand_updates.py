"""Notices a script that updates its weights without a `torch.optim.Optimizer`, whose steps the probe cannot follow."""

from contextlib import suppress
from typing import Any

from torchtitan_lite.core.records import UnfollowedRecord
from torchtitan_lite.probe.context import ProbeContext, Unreadable

# Loading a checkpoint after a trial pass changes the weights too, but not again and again.
_FEWEST_UPDATES = 3


def install(context: ProbeContext) -> None:
    _HandUpdates(context)


class _HandUpdates:
    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._weight: Any = None
        self._checksum: int | None = None
        self._passes = self._updates = 0
        context.backward_listeners.append(self._backward_started)
        context.step_listeners.append(self._forget)
        context.exit_listeners.append(self._write)

    def _backward_started(self, roots: list[Any]) -> None:
        if self._context.steps_done:
            return
        from torchtitan_lite.compat.tensors import autograd_nodes

        if not self._passes:
            leaves = [node.variable for node in autograd_nodes(roots) if hasattr(node, "variable")]
            self._weight = min(leaves, key=lambda leaf: leaf.numel(), default=None)
        self._passes += 1
        self._count_update()
        if self._updates >= max(self._context.settings.controls.stop or 0, _FEWEST_UPDATES):
            self._context.stop()

    def _count_update(self) -> None:
        from torchtitan_lite.probe.fingerprints import checksums, dense_values

        with suppress(Unreadable):
            if self._weight is not None and (values := dense_values(self._weight).detach()).numel():
                before, self._checksum = self._checksum, int(checksums(values.reshape(1, -1))[0])
                self._updates += before not in (None, self._checksum)

    def _forget(self, step: int) -> None:
        self._weight, self._passes = None, 0

    def _write(self) -> None:
        self._count_update()
        if self._passes and (self._updates or not self._context.parameters.optimizers):
            self._context.write(UnfollowedRecord("hand_update", 1))
