"""Wraps torch's backward, clipping, loss scaler and optimizers, and tells listeners what any training loop does."""

import inspect
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchtitan_lite.compat import flat_parameters, training_loop
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.compat.precision import pin_full_precision
from torchtitan_lite.compat.tensors import (
    autograd_list,
    hidden_from_dynamo,
    holds_no_values,
    in_backward,
    is_capturing,
    local_tensor,
)
from torchtitan_lite.core.records import JoinRecord
from torchtitan_lite.probe.context import Clipping, ProbeContext
from torchtitan_lite.probe.fingerprints import dense_values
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

# ShardedGradScaler overrides both methods that are wrapped.
_SCALERS = [("torch.amp", "GradScaler"), ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler")]
SUBJECT = "steps"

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
        self.last_loss: torch.Tensor | None = None
        self.scalers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        """The loss scalers that are in use, oldest first."""
        self._context = context
        self._step_of_last_backward = 0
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
        for module, scaler in _SCALERS:
            intercept((module, f"{scaler}.scale"), self._scale)
            intercept((module, f"{scaler}.update"), self._scaler_updated)
        intercept(("torch.distributed.algorithms.join", "Join.__exit__"), self._join_ended)
        intercept(training_loop.DUMMY_STEP, self._call_muted)
        for clipper in _CLIPPERS:
            intercept(clipper, partial(self._clip, clipper[1]))
        intercept(("torch.distributed.fsdp", "FullyShardedDataParallel.clip_grad_norm_"), self._fsdp1_clip)
        for created, clips in zip(flat_parameters.ZERO_CREATED, flat_parameters.ZERO_CLIPS, strict=True):
            intercept(created, self._zero_optimizer_created)
            intercept(clips, self._zero_clip)
        intercept(flat_parameters.DEEPSPEED_CLIPS, self._deepspeed_clip)
        intercept(flat_parameters.DEEPSPEED_STEP, self._deepspeed_step)
        os.register_at_fork(after_in_child=self._mute_forked_child)

    def _is_watching(self) -> bool:
        if torch.compiler.is_compiling() or self._context.is_muted:
            return False
        if is_capturing():
            self._context.not_recorded("steps in a CUDA graph", "the probe cannot read what a replayed graph does")
            return False
        return True

    def _mute_forked_child(self) -> None:
        self._context.is_muted = True

    def _optimizer_created(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not self._context.is_muted:
            self._notify(self._context.optimizer_listeners, optimizer)

    def _backward(self, original: Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._is_watching() and not in_backward():
            self._observe_backward(tensors, grad_tensors)
        return original(tensors, grad_tensors, *args, **kwargs)

    def _backward_started(self, tensors: Any, root_gradients: Any) -> None:
        with self._context.guard(SUBJECT):
            roots = [root for root in autograd_list(tensors) if isinstance(root, torch.Tensor)]
            if not any(map(holds_no_values, roots)):
                self._announce_backward(roots, root_gradients)

    def _announce_backward(self, roots: list[torch.Tensor], root_gradients: Any) -> None:
        self.has_pending_gradients, self.last_loss = True, None
        self._step_of_last_backward = self._context.steps_done + 1
        scaled, plain = self._scaled_and_plain_loss or (None, None)
        self._scaled_and_plain_loss = None
        self._notify(self._context.backward_listeners, roots)
        if len(roots) == 1 and roots[0].numel() == 1 and all(given is None for given in autograd_list(root_gradients)):
            loss = plain if plain is not None and roots[0] is scaled else roots[0]
            self.last_loss = local_tensor(loss).detach().clone()
            self._notify(self.loss_listeners, self.last_loss)

    def _scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if isinstance(outputs, torch.Tensor) and scaler.is_enabled() and self._is_watching():
            self._scaled_and_plain_loss = (scaled, outputs)
            self.scalers[scaler] = None
        return scaled

    def _scaler_updated(self, original: Original, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            self._skip_pending_gradients()
        return original(scaler, *args, **kwargs)

    def _skip_pending_gradients(self) -> None:
        if self._is_watching() and self.has_pending_gradients:
            self.has_pending_gradients = False
            self._notify(self._context.skipped_step_listeners)

    def _join_ended(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._context.write(JoinRecord(self._context.steps_done))
        return result

    def _zero_optimizer_created(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self._context.guard(SUBJECT):
            self._context.parameters.sources.add_zero_optimizer(optimizer)

    def _deepspeed_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._skip_pending_gradients()
        return result

    def _clip(self, function: str, original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_watching() or _only_measures(*args, **kwargs):
            return original(parameters, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if any(map(holds_no_values, parameters[:1])):
            return original(parameters, *args, **kwargs)
        return self._announce_clipping(
            lambda: Clipping(function, parameters, _arguments_after_first(original, args, kwargs)),
            partial(original, parameters, *args, **kwargs),
        )

    def _fsdp1_clip(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _only_measures(*args, **kwargs):
            return original(model, *args, **kwargs)
        return self._announce_clipping(
            lambda: Clipping("clip_grad_norm_", [*model.parameters()], _arguments_after_first(original, args, kwargs)),
            partial(original, model, *args, **kwargs),
        )

    def _deepspeed_clip(self, original: Original, engine: Any) -> Any:
        return self._announce_clipping(
            lambda: Clipping("deepspeed", [*engine.module.parameters()], {"max_norm": engine.gradient_clipping()}),
            partial(original, engine),
        )

    def _zero_clip(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        def describe() -> Clipping | None:
            if optimizer.clip_grad <= 0:
                return None
            buffers = flat_parameters.zero_clipped_buffers(optimizer, *args)
            return Clipping("deepspeed", buffers, {"max_norm": optimizer.clip_grad}, float(optimizer.loss_scale))

        return self._announce_clipping(describe, partial(original, optimizer, *args, **kwargs))

    def _announce_clipping(self, describe: Callable[[], Clipping | None], clip: Callable[[], Any]) -> Any:
        clipping = None
        with self._context.guard(SUBJECT):
            clipping = describe() if self._is_watching() else None
        if clipping is None:
            return clip()
        self._notify(self._context.before_clip_listeners, clipping)
        with self._context.muted():  # One clipping function may call another.
            norm = clip()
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
        if self._step_depth > 1 or not self._is_watching():
            return None
        with self._context.guard(SUBJECT):
            if _changes_nothing(optimizer):
                return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            with self._context.guard(SUBJECT):
                if self._only_allocates_state(optimizer):
                    return None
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

    def _only_allocates_state(self, optimizer: Optimizer) -> bool:
        """A step with a zero rate and zero gradients. The first step of a warm-up has a zero rate too, but a loss."""
        had_backward = self._step_of_last_backward > self._context.steps_done
        if had_backward and self._context.steps_done:
            return False
        if learning_rates(optimizer) != [0] * len(optimizer.param_groups):
            return False
        if had_backward and (self.last_loss is None or self.last_loss.item() != 0):
            return False
        return not any(dense_values(p.grad).any() for p in parameters_of(optimizer) if p.grad is not None)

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


def learning_rates(optimizer: Optimizer) -> list[float]:
    """A rate that is a function is left out: calling it could advance the script's schedule."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [float(rate) for rate in rates if isinstance(rate, SupportsFloat)]


def _only_measures(max_norm: Any = None, *_: Any, **__: Any) -> bool:
    return isinstance(max_norm, int | float) and max_norm >= _MEASURING_NORM


def _arguments_after_first(function: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = list(inspect.signature(function).parameters.values())[1:]
    defaults = {parameter.name: parameter.default for parameter in declared if parameter.default is not parameter.empty}
    return defaults | {parameter.name: value for parameter, value in zip(declared, args, strict=False)} | kwargs


def _changes_nothing(optimizer: Optimizer) -> bool:
    """A step on fake tensors, or one that a fused optimizer will drop because the loss scaler found an overflow."""
    if any(map(holds_no_values, parameters_of(optimizer)[:1])):
        return True
    found_overflow = getattr(optimizer, "found_inf", None)
    return found_overflow is not None and bool(found_overflow)


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    pin_full_precision()
