"""Connects the step recorder to torch, so that any training loop is seen without an edit."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchtitan_lite.compat import training_loop
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.compat.tensors import hidden_from_dynamo, holds_no_values, in_backward
from torchtitan_lite.probe import api
from torchtitan_lite.probe.context import ProbeContext
from torchtitan_lite.probe.effects import EffectWatcher
from torchtitan_lite.probe.parameters import parameters_of
from torchtitan_lite.probe.steps import StepRecorder

_CLIPPERS = [
    ("torch.nn.utils", "clip_grad_norm_"),
    ("torch.nn.utils", "clip_grad_value_"),
    ("torch.nn.utils", "clip_grads_with_norm_"),
    ("torch.nn.utils.clip_grad", "clip_grad_norm_"),
    ("torch.nn.utils.clip_grad", "clip_grad_value_"),
]

_NO_REAL_LIMIT = 1e6

Original = Callable[..., Any]


class TrainingHooks:
    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._recorder = StepRecorder(context)
        self._effects = EffectWatcher(context)
        self._depth = 0
        self._recording = False
        self._muted = False
        self._scaled: tuple[torch.Tensor, torch.Tensor] | None = None
        self._observe_backward = hidden_from_dynamo(self._backward_started)

    def install(self) -> None:
        register_optimizer_step_pre_hook(hidden_from_dynamo(self._before_step))
        register_optimizer_step_post_hook(hidden_from_dynamo(self._after_step))
        intercept(("torch.optim", "Optimizer.__init__"), self._optimizer_created)
        intercept(("torch.autograd", "backward"), self._backward)
        intercept(("torch.amp", "GradScaler.scale"), self._scale)
        intercept(("torch.amp", "GradScaler.update"), self._scaler_updated)
        intercept(training_loop.DUMMY_STEP, self._unrecorded)
        for clipper in _CLIPPERS:
            intercept(clipper, self._clip)
        self._effects.install()
        api.metrics_sink = hidden_from_dynamo(self._recorder.log_metrics)
        self._context.exit_listeners.append(self._recorder.close_step)
        os.register_at_fork(after_in_child=self._leave_child_alone)

    def _leave_child_alone(self) -> None:
        self._muted = True
        api.metrics_sink = None

    def _optimizer_created(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not self._muted:
            self._recorder.registry.optimizer_created(optimizer)

    def _backward(self, original: Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not self._muted and not in_backward():
            self._observe_backward(tensors, grad_tensors)
        return original(tensors, grad_tensors, *args, **kwargs)

    def _backward_started(self, tensors: Any, seeds: Any) -> None:
        roots = [root for root in _listed(tensors) if isinstance(root, torch.Tensor)]
        if any(map(holds_no_values, roots)):
            return
        is_loss = len(roots) == 1 and roots[0].numel() == 1 and all(seed is None for seed in _listed(seeds))
        loss = roots[0] if is_loss else None
        if self._scaled is not None and loss is self._scaled[0]:
            loss = self._scaled[1]
        self._scaled = None
        self._recorder.backward_started(loss)
        self._effects.backward_started(roots)

    def _scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if isinstance(outputs, torch.Tensor) and not torch.compiler.is_compiling():
            self._scaled = (scaled, outputs)
        return scaled

    def _scaler_updated(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._recorder.discard_pending()
        return original(*args, **kwargs)

    def _clip(self, original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not self._muted and not _only_measures(*args, **kwargs):
            parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            if not any(map(holds_no_values, parameters[:1])):
                self._recorder.before_clipping(parameters)
        return original(parameters, *args, **kwargs)

    def _unrecorded(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Checkpointing steps a fresh optimizer with zero gradients, only to create its state."""
        was_muted, self._muted = self._muted, True
        try:
            return original(*args, **kwargs)
        finally:
            self._muted = was_muted

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # An optimizer that wraps another, or calls its base class, makes one step and not two.
        if self._depth and training_loop.open_optimizer_steps() == 1:
            self._recover_from_an_exception()
        self._depth += 1
        if self._depth > 1 or self._muted or _changes_nothing(optimizer):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._gradients_ready(optimizer)
            return None

        def observed_closure() -> Any:
            # Lightning runs forward, backward and clipping in here.
            loss = closure()
            if not self._recording:
                self._gradients_ready(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed_closure}
        return (args[0], observed_closure, *args[2:]), kwargs

    def _recover_from_an_exception(self) -> None:
        """torch calls no hook after a step that raised."""
        if self._recording:
            self._recorder.abandon_update()
        self._depth, self._recording = 0, False

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        self._recording = True
        self._recorder.before_update(optimizer)

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth -= 1
        if self._depth == 0 and self._recording:
            self._recording = False
            self._recorder.after_update(optimizer)


def _only_measures(max_norm: Any = None, *_: Any, **__: Any) -> bool:
    """Scripts clip to a huge norm just to log it, also before their gradients are reduced or unscaled."""
    return isinstance(max_norm, int | float) and max_norm >= _NO_REAL_LIMIT


def _listed(value: Any) -> list[Any]:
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
