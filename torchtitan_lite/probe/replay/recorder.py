"""Follows the training loop, adds up the twin's gradients over a step, and records them beside the real ones."""

import functools
import math
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.optim import Optimizer

from torchtitan_lite.compat import twins
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.compat.nested_calls import is_being_traced, is_compiled_function, watch_module_calls
from torchtitan_lite.compat.tensors import autograd_list, hidden_from_dynamo, holds_no_values, in_backward, is_dtensor
from torchtitan_lite.compat.training_loop import data_parallel_wrappers
from torchtitan_lite.core.records import Clip, Reason, ReplayRecord
from torchtitan_lite.probe.context import Clipping, ProbeContext
from torchtitan_lite.probe.parameters import parameters_of
from torchtitan_lite.probe.replay.calls import BackwardPass, Call, refuse_unsupported
from torchtitan_lite.probe.replay.copies import script_hooks
from torchtitan_lite.probe.replay.groups import TwinGroups, whole, wholes
from torchtitan_lite.probe.replay.open_step import (
    NO_GRADIENT,
    SOME_GRADIENT,
    GradientSum,
    OpenStep,
    gradient_state,
    reduced_dtypes,
)
from torchtitan_lite.probe.replay.traces import leaf_of
from torchtitan_lite.probe.replay.twin import CallReplay, ReplayedCall, Twin, check_memory
from torchtitan_lite.probe.replay.values import SKETCH_WIDTH, NotReplayable, norm, norm_error, sketch
from torchtitan_lite.probe.replay.writes import GradientWrites, script_line

Original = Callable[..., Any]

_MOST_CALLS = 2000


@dataclass
class OpenBackward:
    watcher: BackwardPass
    replays: list[CallReplay]
    sums: dict[int, GradientSum]
    keeps_graph: bool


class ReplayRecorder:
    def __init__(self, context: ProbeContext) -> None:
        self.is_watching = True
        self._context = context
        self._thread = threading.current_thread()
        self._fsdp = twins.FsdpParameters()
        self._groups = TwinGroups()
        self._twin = Twin(self._groups)
        self._number = 1
        self._step = OpenStep()
        self._sums: dict[int, GradientSum] = {}
        self._should_be_cleared: set[int] = set()
        self._call: Call | None = None
        self._backward: OpenBackward | None = None
        self._in_stage_backward = False
        self._lasting_doubts: list[Reason] = []
        self._wrapped: set[int] = set()
        self._writes = GradientWrites(self._or_not_checked)
        self._norm_error = 0.0
        self._wire_dtypes: set[torch.dtype] = set()
        self._begin_backward = hidden_from_dynamo(self._before_backward)
        self._end_backward = hidden_from_dynamo(self._after_backward)

    def install(self) -> None:
        watch_module_calls(self)
        watch_module_calls(self._writes)
        intercept(("torch.autograd", "backward"), self._autograd_backward)
        intercept(("torch.autograd", "grad"), self._autograd_grad)
        intercept(twins.STAGE_INPUT_BACKWARD, self._stage_input_backward)
        intercept(twins.STAGE_WEIGHT_BACKWARD, self._in_stage)
        intercept(("torch.amp", "GradScaler.unscale_"), self._unscale)
        intercept(("torch.nn.parallel", "DistributedDataParallel.register_comm_hook"), self._communication_hook)
        self._context.before_clip_listeners.append(self._before_clip)
        self._context.after_clip_listeners.append(self._after_clip)
        self._context.before_update_listeners.append(self._before_update)
        self._context.after_update_listeners.append(self._watch_writes)
        self._context.skipped_step_listeners.append(self._skip_step)
        self._context.step_listeners.append(self._end_step)

    def _is_recording(self) -> bool:
        return self.is_watching and not self._step.reason and not self._context.is_muted

    @contextmanager
    def _or_not_checked(self) -> Iterator[None]:
        """Any error ends the replay of this step, and never reaches the script."""
        try:
            yield
        except NotReplayable as error:
            self._give_up(error.reason)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            message = str(error).partition("\n")[0][:200]
            self._give_up(Reason("twin_raised", (type(error).__name__, frame.name, message)))

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._or_not_checked(), self._context.muted(), torch.no_grad(), self._groups.in_use():
            yield

    def _watch_writes(self, *_: object) -> None:
        self._writes.pause()
        with self._or_not_checked():
            self._writes.watch(self._sums.values() if self._is_recording() and not in_backward() else ())

    def _give_up(self, reason: Reason) -> None:
        self._step.reason = self._step.reason or reason
        self._step.calls, self._call = [], None
        self._twin.gathered.clear()
        self._groups.stop()

    # Forward

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.current_thread() is not self._thread or in_backward():
            return None
        if (trace := self._twin.trace) is not None:
            if id(module) not in self._twin.module_ids and module.state_dict(keep_vars=True):
                raise NotReplayable("foreign_module", type(module).__name__)
            return (trace, layer, (args, kwargs)) if (layer := trace.enter(module, (args, kwargs))) else None
        if not self._is_recording() or is_being_traced():
            return None
        with self._or_not_checked():
            self._step.settle_buffers()
            if data_parallel_wrappers([type(module)]):
                self._wrapped.update(map(id, module.parameters()))
            if self._call is None and torch.is_grad_enabled() and _is_replayed_as_a_whole(module):
                self._start_call(module, (args, kwargs))
            if self._call is not None and (layer := self._call.trace.enter(module, (args, kwargs))):
                return self._call.trace, layer, (args, kwargs)
        return None

    def after_call(self, token: Any, output: Any, returned: bool) -> None:
        trace, layer, inputs = token
        if self._twin.trace is not None:
            trace.leave(layer, inputs, output)
        elif (call := self._call) is not None and trace is call.trace:
            with self._or_not_checked():
                trace.leave(layer, inputs, output)
                if layer.caller is None:
                    self._call = None
                    if returned:
                        call.finish()
                        self._step.calls.append(call)

    def _start_call(self, module: nn.Module, inputs: Any) -> None:
        if dist.is_available() and dist.is_initialized() and dist.get_backend() == "fake":
            raise NotReplayable("fake_group")
        if len(self._step.calls) >= _MOST_CALLS:
            raise NotReplayable("too_many_calls", _MOST_CALLS)
        call = Call(module, inputs, self._fsdp.by_id())
        held = sum(earlier.held_bytes for earlier in self._step.calls) + 2 * call.held_bytes
        check_memory(held, next(iter(call.parameters.values())).device)
        self._call = call

    # Backward

    def _autograd_backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._is_recording():
            return original(*args, **kwargs)
        return self._watched(functools.partial(original, *args, **kwargs), args, kwargs)

    def _stage_input_backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self._in_stage, original, *args, **kwargs)
        return self._watched(run, args[:2], {}) if self._is_recording() else run()

    def _in_stage(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._in_stage_backward = True
        try:
            return original(*args, **kwargs)
        finally:
            self._in_stage_backward = False

    def _watched(self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._begin_backward(args, kwargs):
            return run()
        try:
            result = run()
        except BaseException:
            self._give_up(Reason("backward_raised"))
            raise
        finally:
            self._end_backward()
        return result

    def _autograd_grad(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._is_recording() and not self._in_stage_backward:
            inputs = _input_tensors(kwargs.get("inputs", args[1] if len(args) > 1 else None))
            if any(isinstance(tensor, nn.Parameter) and not holds_no_values(tensor) for tensor in inputs):
                self._step.doubts.append(Reason("autograd_grad"))
        return original(*args, **kwargs)

    def _before_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if is_being_traced():
            return False
        with self._working():
            if in_backward():
                if self._backward is not None and self._backward.watcher.call_of(twins.running_node()) is None:
                    raise NotReplayable("reentrant_model")
                return False
            if self._call is not None:
                raise NotReplayable("backward_in_forward")
            self._writes.pause()
            self._step.settle_buffers()
            self._backward = self._open_backward(*args, **kwargs)
            return True
        return False

    def _open_backward(
        self,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        grad_variables: Any = None,
        inputs: Any = None,
        **_options_of_later_torch: Any,
    ) -> OpenBackward:
        roots = autograd_list(tensors)
        given = [None] * len(roots) if grad_tensors is None else autograd_list(grad_tensors)
        pairs = [(root, gradient) for root, gradient in zip(roots, given, strict=True) if _starts_backward(root)]
        fsdp = self._fsdp.by_id()
        with torch.enable_grad():
            watcher = BackwardPass(pairs, self._step.calls, fsdp)
        try:
            replays = [CallReplay(self._twin, call, fsdp) for call in watcher.entering]
            reached: dict[int, Tensor] = {
                key: p for key, p in watcher.parameters.items() if isinstance(p, nn.Parameter)
            }
            reached |= {key: p for call in watcher.entering for key, p in call.parameters.items() if p.requires_grad}
            if inputs is not None:
                wanted = {id(twins.describe_parameter(tensor, fsdp).parameter) for tensor in _input_tensors(inputs)}
                reached = {key: parameter for key, parameter in reached.items() if key in wanted}
            sums = {key: self._sum_before_backward(parameter) for key, parameter in reached.items()}
        except Exception:
            watcher.close()
            raise
        return OpenBackward(watcher, replays, sums, bool(retain_graph or create_graph))

    def _sum_before_backward(self, parameter: Tensor) -> GradientSum:
        key, state = id(parameter), gradient_state(parameter)
        total = self._sums.get(key)
        if total is None:
            total = self._sums[key] = GradientSum(parameter)
            total.is_carried = state == SOME_GRADIENT and key in self._should_be_cleared and not self._step.doubts
            if state == SOME_GRADIENT and not total.is_carried:
                total.doubt = Reason("unseen_backward")
        elif state < total.state:
            total = self._sums[key] = GradientSum(parameter, doubt=Reason("cleared_between_passes"))
        elif total.readings:
            total.readings, total.line, total.clip, total.doubt = [], None, None, Reason("changed_between_passes")
        total.is_wrapped = key in self._wrapped or is_dtensor(parameter)
        if hook := next(script_hooks(twins.gradient_hooks(parameter).values()), None):
            total.doubt = Reason("gradient_hook", (hook,))
        return total

    def _after_backward(self) -> None:
        backward, self._backward = self._backward, None
        assert backward is not None
        backward.watcher.close()
        if not self._step.reason:
            with self._working():
                self._replay(backward)
        if self._step.has_ended:
            with self._context.guard("replay"):
                self._write_step()
        self._watch_writes()

    def _replay(self, backward: OpenBackward) -> None:
        watcher, step = backward.watcher, self._step
        for error in (watcher.error, *(call.trace.error for call in watcher.entering)):
            if error is not None:
                raise error
        for replay in backward.replays:
            if entering := watcher.entering[replay.call]:
                self._add(replay, replay.run(entering, replay.call in watcher.compiled), backward.sums)
        users = [*watcher.direct, *(key for call in watcher.entering for key in call.parameters)]
        if len(set(users)) < len(users):  # Within one pass, autograd adds in the dtype that the model computes with.
            step.sum_dtypes |= step.compute_dtypes
        for key, gradient in watcher.direct.items():
            if total := backward.sums.get(key):
                values = whole(gradient)
                total.twin += sketch(values)
                total.norms.append(norm(values))
                step.compute_dtypes.add(values.dtype)
        for total in backward.sums.values():
            total.state = gradient_state(total.parameter)
        if not backward.keeps_graph:
            step.calls = [call for call in step.calls if call not in watcher.entering]
        for call in watcher.entering.keys() - set(step.calls):
            call.snapshot, call.buffers = None, {}

    def _add(self, replay: CallReplay, result: ReplayedCall, sums: dict[int, GradientSum]) -> None:
        step = self._step
        for key in replay.call.parameters.keys() & sums.keys():
            total, gradient = sums[key], result.plain.gradients.get(key)
            total.is_replayed = True
            if gradient is not None:
                total.twin += gradient
                total.norms.append(result.plain.norms[key])
                for row, other in enumerate(result.perturbed):
                    total.noise[row] += other.gradients.get(key, 0.0) - gradient
        step.is_exact &= not result.perturbed
        step.compute_dtypes.add(result.precision)
        step.sum_dtypes |= replay.reduce_dtypes
        step.doubts += [result.doubt] if result.doubt else []
        step.replays.append((replay.call, result.layers, result.buffers))
        step.unsettled += result.buffers.values()

    # What follows the gradients

    def _unscale(self, original: Original, scaler: Any, optimizer: Optimizer) -> None:
        original(scaler, optimizer)
        if not torch.compiler.is_compiling() and self._is_recording() and scaler.is_enabled():
            with self._or_not_checked():
                for key in self._sums.keys() & map(id, parameters_of(optimizer)):
                    self._sums[key].scale(1 / scaler.get_scale())

    def _communication_hook(self, original: Original, model: nn.Module, state: Any, hook: Any) -> None:
        original(model, state, hook)
        if not getattr(hook, "__module__", "").endswith(".default_hooks"):
            name = getattr(hook, "__name__", type(hook).__name__)
            self._lasting_doubts.append(Reason("communication_hook", (name,)))

    def _before_clip(self, clipping: Clipping) -> None:
        if not self._is_recording():
            return
        self._writes.pause()
        with self._working():
            given = [parameter for parameter in clipping.parameters if parameter.grad is not None]
            sums = [self._sums.setdefault(id(parameter), GradientSum(parameter)) for parameter in given]
            self._norm_error = math.hypot(
                *(norm_error(parameter.grad) for parameter in given if parameter.grad is not None)
            )
            _read_gradients(sums)
            for total in sums:
                if "max_norm" in clipping.arguments and total.clip is None:
                    total.clip = len(self._step.clips)
                else:  # Replay does not check clipping by value, or a second clipping, so these count as edits.
                    total.line = script_line()

    def _after_clip(self, clipping: Clipping, returned: Tensor | None) -> None:
        if not self._is_recording():
            return
        with self._working():
            clips, arguments = self._step.clips, clipping.arguments
            clipped = [total for total in self._sums.values() if total.clip == len(clips)]
            largest = max(clipped, key=lambda total: total.norm, default=None)
            factor = None
            if largest and largest.norm and largest.parameter.grad is not None:
                factor = norm(whole(largest.parameter.grad)) / largest.norm
            is_euclidean = factor is not None and float(arguments.get("norm_type", 2)) == 2
            clips.append(Clip(float(arguments["max_norm"]) if is_euclidean else None, factor, self._norm_error))
        self._watch_writes()

    def _before_update(self, optimizer: Optimizer) -> None:
        self._writes.pause()
        if not self.is_watching:
            return
        step, parameters = self._step, parameters_of(optimizer)
        step.updated_ids.update(map(id, parameters))
        self._should_be_cleared |= set(map(id, parameters))
        for parameter in parameters:
            self._twin.gathered.pop(id(parameter), None)
        if step.reason:
            return
        with self._working():
            for replay in self._backward.replays if self._backward else ():
                replay.keep_weights(set(map(id, parameters)))
            sums = [self._sums.pop(id(parameter), GradientSum(parameter)) for parameter in parameters]
            sums = [total for total in sums if step.updated.setdefault(id(total.parameter), total) is total]
            for total in sums:
                total.optimizer = step.optimizers
                if total.parameter.grad is None:
                    # A script may drop a gradient to freeze a parameter. One that never arrived counts as zero.
                    total.readings = [(np.zeros(SKETCH_WIDTH), None)] if total.state == NO_GRADIENT else []
                    total.clip = None
            _read_gradients([total for total in sums if total.parameter.grad is not None])
            step.optimizers += 1

    def _skip_step(self) -> None:
        self._sums.clear()
        self._watch_writes()
        self._step = OpenStep(self._step.reason, updated=self._step.updated, updated_ids=self._step.updated_ids)

    def _end_step(self, number: int) -> None:
        if self.is_watching:
            self._step.has_ended = True
            if self._backward is None:  # Otherwise the optimizer ran inside a backward pass, which is not yet replayed.
                self._write_step()

    def _write_step(self) -> None:
        step, number = self._step, self._number
        self._step, self._number = OpenStep(), number + 1
        self._twin.gathered.clear()
        self._groups.next_step()
        self.is_watching = number < self._context.settings.controls.replay_steps and not self._groups.timed_out
        sums = [*step.updated.values(), *(total for key, total in self._sums.items() if key not in step.updated)]
        if step.reason or not self.is_watching:
            self._sums, self._should_be_cleared = {}, step.updated_ids
            self._watch_writes()
        if step.reason:
            self._context.write(ReplayRecord(number, step.reason))
        else:
            # Reading the flight recorder takes longer than a small step, and torch's wrappers keep to their dtype.
            if number <= 3 or self._lasting_doubts or not all(total.is_wrapped for total in sums):
                self._wire_dtypes = reduced_dtypes()
            step.sum_dtypes |= self._wire_dtypes
            step.doubts += self._lasting_doubts
            self._context.write(step.record(number, sums, self._context.parameters.name_of))


def _is_replayed_as_a_whole(module: nn.Module) -> bool:
    """Otherwise its children are. Lightning and Accelerate put code of their own in place of a model's `forward`."""
    refuse_unsupported(module)
    forward = vars(module).get("forward")
    if isinstance(module, nn.parallel.DistributedDataParallel) or (forward and not is_compiled_function(forward)):
        return False
    return any(parameter.requires_grad for parameter in module.parameters())


def _read_gradients(sums: list[GradientSum]) -> None:
    copies = [(t.readings, i) for t in sums for i, (value, _) in enumerate(t.readings) if isinstance(value, Tensor)]
    for position, values in wholes([readings[index][0] for readings, index in copies]):
        readings, index = copies[position]
        readings[index] = sketch(values), readings[index][1]
    gradients: list[Any] = [total.parameter.grad for total in sums]
    for position, values in wholes(gradients):
        sums[position].read(sketch(values))
        if sums[position].clip is None:
            sums[position].norm = norm(values)


def _starts_backward(root: Tensor | GradientEdge | None) -> bool:
    """A pipeline stage gives an edge, or None, for an output that it has released."""
    return isinstance(root, GradientEdge) or (root is not None and root.requires_grad)


def _input_tensors(inputs: Any) -> list[Any]:
    return [leaf_of(one.node) if isinstance(one, GradientEdge) else one for one in autograd_list(inputs)]
