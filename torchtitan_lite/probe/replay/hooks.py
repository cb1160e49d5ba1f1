"""Tells a script's hook that changes a value from one that only logs it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchtitan_lite.compat import twins
from torchtitan_lite.core.records import Reason
from torchtitan_lite.probe.replay.copies import script_hooks
from torchtitan_lite.probe.tensors import hash_of

if TYPE_CHECKING:
    from torchtitan_lite.probe.replay.findings import GradientSum


class _WatchedHook:
    def __init__(self, hook: Callable[..., Any], name: str, total: "GradientSum") -> None:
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


def watch_hooks(parameter: Tensor, total: "GradientSum") -> None:
    """The twin runs without hooks, so `total` gets a doubt once one of them changes anything."""
    hooks = twins.gradient_hooks(parameter)
    for key, hook in hooks.items():
        if isinstance(hook, _WatchedHook):
            hook.total = total
        elif name := next(script_hooks([hook]), None):
            hooks[key] = _WatchedHook(hook, name, total)


class _HookName(str):
    only_reads = False


class _WatchedModuleHook:
    """It looks like the script's hook, and its name tells whether that has run and never returned a replacement."""

    def __init__(self, hook: Callable[..., Any], name: str) -> None:
        self.hook, self.has_returned = hook, False
        self.__module__, self.__name__ = "__main__", _HookName(name)

    def __call__(self, *args: Any) -> Any:
        result = self.hook(*args)
        if not torch.compiler.is_compiling():
            self.has_returned |= result is not None and result is not args[-1]
            self.__name__.only_reads = not self.has_returned
        return result


def watch_module_hooks(module: nn.Module) -> None:
    for hooks in (vars(module)[table] for table in twins.CALL_HOOKS[:2]):
        for key, hook in hooks.items():
            if not isinstance(hook, _WatchedModuleHook) and (name := next(script_hooks([hook]), None)):
                hooks[key] = _WatchedModuleHook(hook, name)


def only_reads(name: str) -> bool:
    """For a name from `script_hooks`. Such a hook may still change the forward pass, but not the backward pass."""
    return getattr(name, "only_reads", False)
