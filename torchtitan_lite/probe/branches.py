"""Counts which way ReLUs and similar functions branched, so that a branch flipped by rounding can be told from a fault.

Their gradient jumps where an input crosses a threshold. Two correct layouts can round that input to either side.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchtitan_lite.core.records import BranchesRecord
from torchtitan_lite.probe.context import ProbeContext

if TYPE_CHECKING:
    import torch


def _positive(_node: Any, values: torch.Tensor) -> torch.Tensor:
    return (values > 0).count_nonzero()


def _between_bounds(node: Any, values: torch.Tensor) -> torch.Tensor:
    return ((values > node._saved_min_val) & (values < node._saved_max_val)).count_nonzero()


def _sum_of_indices(_node: Any, indices: torch.Tensor) -> torch.Tensor:
    return indices.sum()


# By autograd node: the saved tensor that decides its branch, and a count that adds up over samples.
_BRANCHING: dict[str, tuple[str, Callable[[Any, torch.Tensor], torch.Tensor]]] = {
    "ReluBackward0": ("result", _positive),
    "LeakyReluBackward0": ("self", _positive),
    "LeakyReluBackward1": ("result", _positive),
    "AbsBackward0": ("self", _positive),
    "HardtanhBackward0": ("self", _between_bounds),
    "MaxPool2DWithIndicesBackward0": ("result1", _sum_of_indices),
    "MaxPool3DWithIndicesBackward0": ("result1", _sum_of_indices),
}


def install(context: ProbeContext) -> None:
    if context.settings.record_branches:
        _BranchCounter(context)


class _BranchCounter:
    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._counts: list[tuple[str, int, torch.Tensor]] = []
        self._model_branches = False
        context.backward_listeners.append(self._backward_started)
        context.skipped_step_listeners.append(self._counts.clear)
        context.step_listeners.append(self._write)

    def _backward_started(self, roots: list[torch.Tensor]) -> None:
        from torchtitan_lite.compat.tensors import autograd_nodes, plain_saved_tensor

        if self._context.steps_done and not self._model_branches:
            return
        for node in autograd_nodes(roots):
            if (name := type(node).__name__) in _BRANCHING:
                saved, count = _BRANCHING[name]
                if (values := plain_saved_tensor(node, saved)) is not None:
                    self._counts.append((name, values.numel(), count(node, values)))
                    self._model_branches = True

    def _write(self, step: int) -> None:
        if self._counts:
            self._context.write(BranchesRecord(step, [(name, size, int(count)) for name, size, count in self._counts]))
            self._counts.clear()
