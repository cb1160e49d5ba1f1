"""Wraps torch's backward, clipping, loss scaler and optimizers, and tells listeners what any training loop does."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchtitan_lite.compat import training_loop
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.compat.tensors import hidden_from_dynamo, holds_no_values, in_backward
from torchtitan_lite.probe.context import Clipping, ProbeContext
from torchtitan_lite.probe.parameters import parameters_of

_CLIPPERS = [
    ("torch.nn.utils", "clip_grad_norm_"),
    ("torch.nn.utils", "clip_grad_value_"),
    ("torch.nn.utils", "clip_grads_with_norm_"),
    ("torch.nn.utils.clip_grad", "clip_grad_norm_"),
    ("torch.nn.utils.clip_grad", "clip_grad_value_"),
]
# Scripts clip to a huge norm just to log it, also before their gradients are reduced or unscaled.
_MEASURING_NORM = 1e6

Original = Callable[..., Any]


class LoopEvents:
    def __init__(self, context: ProbeContext) -> None:
        self.loss_listeners: list[Callable[[torch.Tensor], None]] = []
        """The scalar that a backward pass starts from, without the loss scale."""
        self.failed_update_listeners: list[Callable[[], None]] = []
        """An optimizer raised after its gradients were announced, and the script went on."""
        self.update_done_listeners: list[Callable[[Optimizer], None]] = []
        """Follows the context's `after_update_listeners`, so that a step ends after all of them."""
        self.has_pending_gradients = False
        """Whether a backward pass has run since the last update."""
        self._context = context
        self._notify = hidden_from_dynamo(context.notify)
        self._step_depth = 0
        self._is_updating = False
        self._scaled_and_plain_loss: tuple[torch.Tensor, torch.Tensor] | None = None
        self._observe_backward = hidden_from_dynamo(self._backward_started)

    def install(self) -> None:
        register_optimizer_step_pre_hook(hidden_from_dynamo(self._before_step))
        register_optimizer_step_post_hook(hidden_from_dynamo(self._after_step))
        intercept(("torch.optim", "Optimizer.__init__"), self._optimizer_created)
        intercept(("torch.autograd", "backward"), self._backward)
        intercept(("torch.amp", "GradScaler.scale"), self._scale)
        intercept(("torch.amp", "GradScaler.update"), self._scaler_updated)
        intercept(training_loop.DUMMY_STEP, self._call_muted)
        for clipper in _CLIPPERS:
            intercept(clipper, partial(self._clip, clipper[1]))
        os.register_at_fork(after_in_child=self._mute_forked_child)

    def _mute_forked_child(self) -> None:
        self._context.is_muted = True

    def _optimizer_created(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not self._context.is_muted:
            self._notify(self._context.optimizer_listeners, optimizer)

    def _backward(self, original: Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not self._context.is_muted and not in_backward():
            self._observe_backward(tensors, grad_tensors)
        return original(tensors, grad_tensors, *args, **kwargs)

    def _backward_started(self, tensors: Any, root_gradients: Any) -> None:
        roots = [root for root in _as_list(tensors) if isinstance(root, torch.Tensor)]
        if any(map(holds_no_values, roots)):
            return
        self.has_pending_gradients = True
        scaled, plain = self._scaled_and_plain_loss or (None, None)
        self._scaled_and_plain_loss = None
        self._notify(self._context.backward_listeners, roots)
        if len(roots) == 1 and roots[0].numel() == 1 and all(given is None for given in _as_list(root_gradients)):
            self._notify(self.loss_listeners, plain if roots[0] is scaled else roots[0])

    def _scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if isinstance(outputs, torch.Tensor) and not torch.compiler.is_compiling():
            self._scaled_and_plain_loss = (scaled, outputs)
        return scaled

    def _scaler_updated(self, original: Original, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if self.has_pending_gradients and scaler.is_enabled() and not self._context.is_muted:
            self.has_pending_gradients = False
            self._notify(self._context.skipped_step_listeners)
        return original(scaler, *args, **kwargs)

    def _clip(self, function: str, original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._context.is_muted or _only_measures(*args, **kwargs):
            return original(parameters, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if any(map(holds_no_values, parameters[:1])):
            return original(parameters, *args, **kwargs)
        clipping = Clipping(function, parameters, _arguments_after_first(original, args, kwargs))
        self._notify(self._context.before_clip_listeners, clipping)
        norm = original(parameters, *args, **kwargs)
        self._notify(self._context.after_clip_listeners, clipping, norm)
        return norm

    def _call_muted(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Checkpointing steps a new optimizer with zero gradients, only to allocate its state."""
        with self._context.muted():
            return original(*args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._step_depth and training_loop.open_optimizer_steps() == 1:
            self._recover_from_an_exception()
        # An optimizer that wraps another, or calls its base class, makes one step and not two.
        self._step_depth += 1
        if self._step_depth > 1 or self._context.is_muted or _changes_nothing(optimizer):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._start_update(optimizer)
            return None

        def observed_closure() -> Any:
            # Lightning runs forward, backward and clipping in the closure.
            loss = closure()
            if not self._is_updating:
                self._start_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed_closure}
        return (args[0], observed_closure, *args[2:]), kwargs

    def _recover_from_an_exception(self) -> None:
        """torch calls no hook after a step that raised."""
        if self._is_updating:
            self._notify(self.failed_update_listeners)
        self._step_depth, self._is_updating = 0, False

    def _start_update(self, optimizer: Optimizer) -> None:
        self._is_updating, self.has_pending_gradients = True, False
        self._notify(self._context.before_update_listeners, optimizer)

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._step_depth -= 1
        if self._step_depth == 0 and self._is_updating:
            self._is_updating = False
            self._notify(self._context.after_update_listeners, optimizer)
            self._notify(self.update_done_listeners, optimizer)


def _only_measures(max_norm: Any = None, *_: Any, **__: Any) -> bool:
    return isinstance(max_norm, int | float) and max_norm >= _MEASURING_NORM


def _arguments_after_first(function: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = list(inspect.signature(function).parameters.values())[1:]
    defaults = {parameter.name: parameter.default for parameter in declared if parameter.default is not parameter.empty}
    return defaults | {parameter.name: value for parameter, value in zip(declared, args, strict=False)} | kwargs


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _changes_nothing(optimizer: Optimizer) -> bool:
    """A step on fake tensors, or one that a fused optimizer will drop because the loss scaler found an overflow."""
    if any(map(holds_no_values, parameters_of(optimizer)[:1])):
        return True
    found_overflow = getattr(optimizer, "found_inf", None)
    return found_overflow is not None and bool(found_overflow)


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
