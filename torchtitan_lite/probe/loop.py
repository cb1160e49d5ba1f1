"""The tracker follows any training loop: it builds the open step, and tells the instruments what happens.

A step ends when every optimizer has updated once. If one of them skips a step, the step ends when another
updates for the second time, and only those that updated are expected from then on.

These count as no step: an update that a loss scaler or the script skips, and one with a zero rate and zero gradients
that only allocates the optimizer's state. A warm-up batch before the loop, whose gradients are cleared, is left out of
step 1. Gradients that are clipped by hand, other than by Megatron's function, are recorded after clipping.
"""

import inspect
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchtitan_lite.compat import flat_parameters, training_loop
from torchtitan_lite.compat.autograd import EngineRun, in_backward, node_outputs
from torchtitan_lite.compat.tensors import hidden_from_dynamo, holds_no_values, is_capturing, local_tensor, unobserved
from torchtitan_lite.core.records import JoinRecord, StepRecord
from torchtitan_lite.probe.calls import call_site
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.model import parameters_of
from torchtitan_lite.probe.step import BackwardPass, Clipping, Step, Update
from torchtitan_lite.probe.tensors import dense_values, has_gradient

# Scripts clip to a huge norm just to log it, also before their gradients are reduced or unscaled.
_MEASURING_NORM = 1e6


class Tracker(Instrument):
    subject = "training loop"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        context.tracker = self
        self.scalers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        """The loss scalers that are in use, oldest first."""
        self._scaled_and_plain_loss: tuple[Tensor, Tensor] | None = None
        self._with_gradients: list[Tensor] = []
        """Before the first update: the parameters that had a gradient after the last backward pass."""
        self._in_stage_backward = False
        self._expected_ids: set[int] | None = None
        self._optimizer_depth = 0
        self._update: Update | None = None
        self._collectives_before_update: int | None = None
        self._notify = hidden_from_dynamo(context.notify)
        self._begin_run = hidden_from_dynamo(self._before_engine_run)
        self._end_pass = hidden_from_dynamo(self._after_backward)
        register_optimizer_step_pre_hook(hidden_from_dynamo(self._before_optimizer_step))
        register_optimizer_step_post_hook(hidden_from_dynamo(self._after_optimizer_step))
        os.register_at_fork(after_in_child=lambda: setattr(context, "is_muted", True))

    def _is_watching(self) -> bool:
        if torch.compiler.is_compiling() or self.context.is_muted:
            return False
        if is_capturing():
            self.context.not_recorded("steps in a CUDA graph", [StepRecord], "cuda_graph")
            return False
        return True

    # Backward passes

    def on_engine_run(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """`backward()` and `autograd.grad` end here, and Megatron calls the engine itself."""
        backward, returned = self._begin_run(args, kwargs), False
        try:
            result = original(*args, **kwargs)
            returned = True
            return result
        finally:
            if backward:
                self._end_pass(backward, returned)

    def on_stage_input_backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Zero-bubble schedules split a backward pass in two, and use `autograd.grad` for both halves."""
        run = partial(self.on_stage_weight_backward, original, *args, **kwargs)
        return self.on_engine_run(lambda *_: run(), *args[:2])

    def on_stage_weight_backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._in_stage_backward = True
        try:
            return original(*args, **kwargs)
        finally:
            self._in_stage_backward = False

    def _before_engine_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BackwardPass | None:
        with self.guard():
            if not self._is_watching() or self._in_stage_backward:
                return None
            run = EngineRun.of(*args, **kwargs)
            if any(isinstance(root, Tensor) and holds_no_values(root) for root, _ in run.roots):
                return None
            if not run.accumulates:
                self.context.notify(Instrument.gradients_taken, run.inputs)
            elif in_backward():
                self.context.notify(Instrument.nested_backward)
            else:
                return self._start_pass(run)
        return None

    def _start_pass(self, run: EngineRun) -> BackwardPass:
        backward = BackwardPass(run.roots, run.keeps_graph, run.inputs, call_site())
        scaled, plain = self._scaled_and_plain_loss or (None, None)
        self._scaled_and_plain_loss = None
        root, gradient = run.roots[0] if len(run.roots) == 1 else (None, None)
        if isinstance(root, Tensor) and _is_loss(root) and (gradient is None or gradient.numel() == 1):
            with unobserved():
                loss = local_tensor(plain if plain is not None and root is scaled else root).detach().clone()
                backward.scalar = loss, None if gradient is None else local_tensor(gradient).detach()
                backward.scaled = local_tensor(root).detach() if root is scaled else None
        if self._follows_a_warm_up(backward):
            self._discard_warm_up()
        self.context.step.pending_passes.append(backward)
        self.context.notify(Instrument.before_backward, backward)
        return backward

    def _after_backward(self, backward: BackwardPass, returned: bool) -> None:
        step = self.context.step
        self.context.notify(Instrument.after_backward, backward, returned)
        backward.roots = []  # They would keep the graph alive.
        if step.number == 1 and step.pending_passes and not step.updates:
            with self.guard():
                models = [
                    model for call in step.calls if call.is_reached and (model := call.model.module()) is not None
                ]
                parameters = [p for model in dict.fromkeys(models) for p in torch.nn.Module.parameters(model)]
                self._with_gradients = [parameter for parameter in parameters if parameter.grad is not None]

    def _follows_a_warm_up(self, backward: BackwardPass) -> bool:
        """Whether the earlier passes came from another place in the script, and their gradients are gone.

        A loop that clears gradients between passes from one place may be adding them up in buffers of its own.
        """
        held, self._with_gradients = self._with_gradients, []
        earlier = self.context.step.pending_passes
        return bool(held) and all(one.site != backward.site for one in earlier) and not any(map(has_gradient, held))

    def _discard_warm_up(self) -> None:
        step = self.context.step
        for call in [call for call in step.calls if call.is_reached]:
            step.calls.remove(call)
        step.call_count, step.pending_passes, step.clips = len(step.calls), [], []
        self.context.notify(Instrument.warm_up_discarded)

    # The loss scale

    def on_scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if isinstance(outputs, Tensor) and scaler.is_enabled() and self._is_watching():
            self._scaled_and_plain_loss = (scaled, outputs)
            self.scalers[scaler] = None
        return scaled

    def on_scaler_update(self, original: Original, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            self._skip_pending_passes()
        return original(scaler, *args, **kwargs)

    def on_deepspeed_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._skip_pending_passes()
        return result

    def _skip_pending_passes(self) -> None:
        step = self.context.step
        if self._is_watching() and step.pending_passes:
            step.calls.clear()
            step.pending_passes, step.clips, self._with_gradients = [], [], []
            self._notify(Instrument.update_skipped)

    # Clipping

    def on_clip(self, original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_watching() or _only_measures(*args, **kwargs):
            return original(parameters, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if any(map(holds_no_values, parameters[:1])):
            return original(parameters, *args, **kwargs)
        return self._clip(
            lambda: Clipping(parameters, _arguments_after_first(original, args, kwargs)),
            partial(original, parameters, *args, **kwargs),
        )

    def on_fsdp1_clip(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _only_measures(*args, **kwargs):
            return original(model, *args, **kwargs)
        return self._clip(
            lambda: Clipping([*model.parameters()], _arguments_after_first(original, args, kwargs)),
            partial(original, model, *args, **kwargs),
        )

    def on_deepspeed_clip(self, original: Original, engine: Any) -> Any:
        return self._clip(
            lambda: Clipping([*engine.module.parameters()], {"max_norm": engine.gradient_clipping()}),
            partial(original, engine),
        )

    def on_zero_clip(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        def describe() -> Clipping | None:
            if optimizer.clip_grad <= 0:
                return None
            buffers = flat_parameters.zero_clipped_buffers(optimizer, *args)
            return Clipping(buffers, {"max_norm": optimizer.clip_grad}, float(optimizer.loss_scale))

        return self._clip(describe, partial(original, optimizer, *args, **kwargs))

    def _clip(self, describe: Callable[[], Clipping | None], clip: Callable[[], Any]) -> Any:
        clipping = None
        with self.guard():
            clipping = describe() if self._is_watching() else None
        if clipping is None:
            return clip()
        self._notify(Instrument.before_clip, clipping)
        with self.context.muted():  # One clipping function may call another.
            clipping.norm = clip()
        self.context.step.clips.append(clipping)
        self._notify(Instrument.after_clip, clipping)
        return clipping.norm

    # Updates

    def on_new_optimizer(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not self.context.is_muted:
            self._notify(Instrument.optimizer_created, optimizer)

    def on_state_allocation(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Checkpointing steps a new optimizer with zero gradients, only to allocate its state."""
        with self.context.muted():
            return original(*args, **kwargs)

    def on_join_exit(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self.context.write(JoinRecord(self.context.steps_done))
        return result

    def _before_optimizer_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._optimizer_depth and training_loop.open_optimizer_steps() == 1:
            self._forget_failed_update()
        # An optimizer that wraps another, or calls its base class, makes one update and not two.
        self._optimizer_depth += 1
        if self._optimizer_depth > 1 or not self._is_watching():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        with self.guard():
            if _changes_nothing(optimizer) or (not callable(closure) and self._only_allocates_state(optimizer)):
                return None
        if not callable(closure):
            self._start_update(optimizer)
            return None

        def observed_closure() -> Any:
            # Lightning runs forward, backward and clipping in the closure.
            loss = closure()
            if not self._update:
                start_update(optimizer)
            return loss

        start_update = hidden_from_dynamo(self._start_update)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed_closure}
        return (args[0], observed_closure, *args[2:]), kwargs

    def _only_allocates_state(self, optimizer: Optimizer) -> bool:
        """A step with a zero rate and zero gradients. The first step of a warm-up has a zero rate too, but a loss."""
        step = self.context.step
        passes = step.pending_passes or [one for update in step.updates for one in update.passes]
        if (passes and step.number > 1) or _learning_rates(optimizer) != [0] * len(optimizer.param_groups):
            return False
        if passes and passes[-1].loss != 0:
            return False
        return not any(dense_values(p.grad).any() for p in parameters_of(optimizer) if p.grad is not None)

    def _forget_failed_update(self) -> None:
        """torch calls no hook after a step that raised."""
        if self._update in self.context.step.updates:
            self.context.step.updates.pop()
        self._optimizer_depth, self._update = 0, None

    def _start_update(self, optimizer: Optimizer) -> None:
        context, parameters = self.context, parameters_of(optimizer)
        # DeepSpeed steps one optimizer several times in a step, each time with other tensors.
        is_known = any(optimizer is update.optimizer for update in context.step.updates)
        if is_known and not context.step.updated_ids.isdisjoint(map(id, parameters)):
            self._expected_ids = context.step.updated_ids
            self.end_step()
        step, self._with_gradients = context.step, []
        with self.guard():
            scale = getattr(optimizer, "grad_scale", None)
            scale = float(scale) if isinstance(scale, Tensor) else 1.0
            passes, step.pending_passes = step.pending_passes, []
            update = Update(
                optimizer, parameters, _learning_rates(optimizer), in_backward(), passes, [*step.clips], scale
            )
            self._update = update
            step.updates.append(update)
            context.notify(Instrument.before_update, update)
            is_custom = training_loop.runs_custom_code(optimizer)
            self._collectives_before_update = context.collectives.total() if is_custom and context.collectives else None

    def _after_optimizer_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._optimizer_depth -= 1
        if self._optimizer_depth or not (update := self._update):
            return
        context, step, self._update = self.context, self.context.step, None
        with self.guard():
            step.updated_ids.update(map(id, update.parameters))
            step.pending_passes = []  # An optimizer such as L-BFGS calls its closure again.
            for call in step.calls:
                call.is_pending = False
            if self._collectives_before_update is not None and context.collectives:
                update.communicated = context.collectives.total() != self._collectives_before_update
            context.notify(Instrument.after_update, update)
            if self._expected_ids is None:
                self._expected_ids = context.parameters.held_ids()
            if step.updated_ids >= self._expected_ids:
                self.end_step()

    def end_step(self) -> None:
        step = self.context.step
        if not step.updated_ids:
            return
        following = step.following() if self.context.is_recording else Step(step.number)
        try:
            if self.context.is_recording:
                self.context.notify(Instrument.step_ended, step)
        finally:
            self.context.step = following


def _is_loss(root: Tensor) -> bool:
    """Megatron's pipelines free an output by giving it one element that was never written."""
    shapes = [shape for shape, _ in node_outputs(root.grad_fn)] if root.grad_fn and root.shape == (1,) else []
    return root.numel() == 1 and (not shapes or shapes[root.output_nr] == (1,))


def _learning_rates(optimizer: Optimizer) -> list[float]:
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
