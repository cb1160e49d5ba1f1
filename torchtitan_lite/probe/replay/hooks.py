"""Tells a script's gradient hook that changes the gradient from one that only reads it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchtitan_lite.compat import twins
from torchtitan_lite.core.records import Reason
from torchtitan_lite.probe.replay.copies import script_hooks
from torchtitan_lite.probe.replay.findings import GradientSum
from torchtitan_lite.probe.tensors import hash_of


class _WatchedHook:
    def __init__(self, hook: Callable[..., Any], name: str, total: GradientSum) -> None:
        self.hook, self.name, self.total = hook, name, total

    def __call__(self, gradient: Tensor | None) -> Any:
        before = self._hashes(gradient)
        result = self.hook(gradient)
        if self._hashes(gradient if result is None else result) != before:
            self.total.doubt = Reason("gradient_hook", (self.name,))
        return result

    def _hashes(self, gradient: Tensor | None) -> list[int]:
        """A hook may also write to the gradient that the parameter has so far."""
        return [hash_of(tensor) for tensor in (gradient, self.total.parameter.grad) if tensor is not None]


def watch_hooks(parameter: Tensor, total: GradientSum) -> None:
    """The twin runs without hooks, so `total` gets a doubt once one of them changes anything."""
    hooks = twins.gradient_hooks(parameter)
    for key, hook in hooks.items():
        if isinstance(hook, _WatchedHook):
            hook.total = total
        elif name := next(script_hooks([hook]), None):
            hooks[key] = _WatchedHook(hook, name, total)
