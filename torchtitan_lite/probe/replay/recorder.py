"""Follows the training loop, adds up the twin's gradients over a step, and records them beside the real ones."""

import math
import sys
import traceback
from collections.abc import Iterator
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
from torchtitan_lite.compat.autograd import in_backward, leaf_of, running_node
from torchtitan_lite.compat.tensors import holds_no_values, is_being_traced, is_compiled_function, is_dtensor
from torchtitan_lite.compat.training_loop import data_parallel_wrapper
from torchtitan_lite.core.records import Clip, Reason, ReplayRecord
from torchtitan_lite.probe.calls import PLUMBING
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.model import parameters_of
from torchtitan_lite.probe.replay.calls import Call, PassWatcher, refuse_unsupported
from torchtitan_lite.probe.replay.findings import (
    NO_GRADIENT,
    SOME_GRADIENT,
    Findings,
    GradientSum,
    gradient_state,
    reduced_dtypes,
)
from torchtitan_lite.probe.replay.flat import FlatParameters, read_slices
from torchtitan_lite.probe.replay.groups import TwinGroups, full_tensor, full_tensors
from torchtitan_lite.probe.replay.hooks import watch_hooks, watch_module_hooks
from torchtitan_lite.probe.replay.twin import CallReplay, ReplayedCall, Twin, check_memory
from torchtitan_lite.probe.replay.values import SKETCH_WIDTH, NotReplayable, norm, norm_error, sketch
from torchtitan_lite.probe.replay.writes import GradientWrites, script_line
from torchtitan_lite.probe.samples import tensors_in
from torchtitan_lite.probe.step import BackwardPass, Clipping, ModelCall, Step, Update

_MOST_CALLS = 2000


@dataclass
class OpenBackward:
    watcher: PassWatcher
    replays: list[CallReplay]
    sums: dict[int, GradientSum]
    keeps_graph: bool


class ReplayRecorder(Instrument):
    subject, writes = "replay", (ReplayRecord,)
    setting = "controls.replay_steps"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        context.layer_watchers += (self,)
        # Calls are told apart by the numbers of their autograd nodes, and a GPU's backward thread counts by itself.
        torch.autograd.set_multithreading_enabled(False)
        self._is_on = True
        self._groups = TwinGroups()
        self._twin = Twin(self._groups)
        self._flat = FlatParameters(context.parameters)
        self._found = Findings()
        self._sums: dict[int, GradientSum] = {}
        self._should_be_cleared: set[int] = set()
        self._call: Call | None = None
        self._backward: OpenBackward | None = None
        self._lasting_doubts: list[Reason] = []
        self._wrapped: set[int] = set()
        self._writes = GradientWrites(self._or_not_checked)
        self._norm_error = 0.0
        self._wire_dtypes: set[torch.dtype] = set()

    def _fsdp_parameters(self) -> dict[int, twins.ShardedParameter]:
        return twins.fsdp_parameters(self.context.parameters.placements.fsdp_groups)

    def _is_recording(self) -> bool:
        return self._is_on and not self._found.reason and not self.context.is_muted

    @contextmanager
    def _or_not_checked(self) -> Iterator[None]:
        """Any error ends the replay of this step, and never reaches the script."""
        try:
            yield
        except NotReplayable as error:
            self._give_up(error.reason)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if not self._found.reason:
                self._found.error = f"{frame.name}: " + str(error).partition("\n")[0][:200]
            self._give_up(Reason("twin_raised", (type(error).__name__,)))

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._or_not_checked(), self.context.muted(), torch.no_grad(), self._groups.in_use():
            yield

    def _watch_writes(self) -> None:
        self._writes.pause()
        with self._or_not_checked():
            self._writes.watch(self._sums.values() if self._is_recording() and not in_backward() else ())

    def _give_up(self, reason: Reason) -> None:
        self._found.reason = self._found.reason or reason
        self._found.calls, self._call = [], None
        self._twin.gathered.clear()
        self._groups.stop()

    # Forward

    def before_layer(self, module: nn.Module, inputs: tuple[Any, Any], call: ModelCall | None) -> Any:
        return self._writes.pause(), self._enter(module, inputs)

    def after_layer(self, token: Any, output: Any, returned: bool) -> None:
        watched_writes, entered = token
        if entered:
            self._leave(entered, output, returned)
        self._writes.resume(watched_writes)

    def on_device_mode_exit(self, original: Original, *args: Any) -> Any:
        """It asserts that no mode lies below its own."""
        watched_writes = self._writes.pause()
        try:
            return original(*args)
        finally:
            self._writes.resume(watched_writes)

    def on_to_local(self, original: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._call is not None and isinstance(tensor, nn.Parameter):
            caller = sys._getframe(2).f_globals.get("__name__", "")
            if not caller.startswith(PLUMBING):
                parameter = twins.describe_parameter(tensor, self._fsdp_parameters()).parameter
                self._call.local_uses[id(parameter)] = tensor
        return original(tensor, *args, **kwargs)

    def _enter(self, module: nn.Module, inputs: tuple[Any, Any]) -> Any:
        if (trace := self._twin.trace) is not None:
            if id(module) not in self._twin.module_ids and module.state_dict(keep_vars=True):
                raise NotReplayable("foreign_module", type(module).__name__)
            return (trace, layer, inputs) if (layer := trace.enter(module, inputs)) else None
        if not self._is_recording() or is_being_traced():
            return None
        with self._or_not_checked():
            self._found.settle_buffers()
            for part in module.modules() if self._call is None else ():
                watch_module_hooks(part)
            if data_parallel_wrapper(type(module)):
                self._wrapped.update(map(id, module.parameters()))
            if self._call is None and torch.is_grad_enabled() and self._is_replayed_as_a_whole(module):
                self._start_call(module, inputs)
            if self._call is not None and (layer := self._call.trace.enter(module, inputs)):
                return self._call.trace, layer, inputs
        return None

    def _leave(self, token: Any, output: Any, returned: bool) -> None:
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
                        self._found.calls.append(call)

    def _is_replayed_as_a_whole(self, module: nn.Module) -> bool:
        """Otherwise its children are. Lightning and Accelerate put code of their own in place of a model's `forward`.

        So does torchtitan's tensor parallel, in every module, and the twin does without it.
        """
        refuse_unsupported(module)
        if (
            isinstance(module, nn.parallel.DistributedDataParallel)
            or data_parallel_wrapper(type(module)) == "deepspeed"
        ):
            return False
        if (forward := vars(module).get("forward")) and not is_compiled_function(forward):
            fsdp, leaves = self._fsdp_parameters(), [inner for inner in module.modules() if not any(inner.children())]
            own = (p for inner in leaves if "forward" in vars(inner) for p in inner.parameters())
            if not any(twins.describe_parameter(parameter, fsdp).split_over is not None for parameter in own):
                return False
        return any(parameter.requires_grad for parameter in module.parameters())

    def _start_call(self, module: nn.Module, inputs: Any) -> None:
        if (tensors := dict(tensors_in(inputs))) and all(map(holds_no_values, tensors.values())):
            return  # A copy of the model on the meta device, which counts FLOPs.
        if dist.is_available() and dist.is_initialized() and dist.get_backend() == "fake":
            raise NotReplayable("fake_group")
        if len(self._found.calls) >= _MOST_CALLS:
            raise NotReplayable("too_many_calls", _MOST_CALLS)
        with self.context.muted(), torch.no_grad(), self._groups.in_use():
            slots = self._flat.slots(module)
        call = Call(module, inputs, self._fsdp_parameters(), slots)
        held = sum(earlier.held_bytes for earlier in self._found.calls) + 2 * call.held_bytes
        check_memory(held, next(iter(call.parameters.values())).device)
        self._call = call

    # Backward

    def gradients_taken(self, inputs: list[Any]) -> None:
        tensors = _input_tensors(inputs) if self._is_recording() else []
        if any(isinstance(tensor, nn.Parameter) and not holds_no_values(tensor) for tensor in tensors):
            self._found.doubts.append(Reason("autograd_grad"))

    def nested_backward(self) -> None:
        if self._is_recording() and self._backward and self._backward.watcher.call_of(running_node()) is None:
            self._give_up(Reason("reentrant_model"))

    def warm_up_discarded(self) -> None:
        self._sums.clear()

    def before_backward(self, backward: BackwardPass) -> None:
        if not self._is_recording() or is_being_traced():
            return
        self._writes.pause()
        with self._working():
            if self._call is not None:
                raise NotReplayable("backward_in_forward")
            self._found.settle_buffers()
            self._backward = self._open_backward(backward)

    def _open_backward(self, backward: BackwardPass) -> OpenBackward:
        fsdp = self._fsdp_parameters()
        with torch.enable_grad():
            watcher = PassWatcher(backward.roots, self._found.calls, fsdp)
        try:
            replays = [CallReplay(self._twin, call, fsdp) for call in watcher.entering]
            reached: dict[int, Tensor] = {
                key: p for key, p in watcher.parameters.items() if isinstance(p, nn.Parameter)
            }
            reached |= {key: p for call in watcher.entering for key, p in call.parameters.items() if p.requires_grad}
            if inputs := backward.inputs:
                wanted = {id(twins.describe_parameter(tensor, fsdp).parameter) for tensor in _input_tensors(inputs)}
                reached = {key: parameter for key, parameter in reached.items() if key in wanted}
            sums = {key: self._sum_before_backward(parameter) for key, parameter in reached.items()}
        except Exception:
            watcher.close()
            raise
        return OpenBackward(watcher, replays, sums, backward.keeps_graph)

    def _sum_before_backward(self, parameter: Tensor) -> GradientSum:
        key, state = id(parameter), gradient_state(parameter)
        total = self._sums.get(key)
        if total is None:
            total = self._sums[key] = GradientSum(parameter)
            total.has_stale_gradient = (
                state == SOME_GRADIENT and key in self._should_be_cleared and not self._found.doubts
            )
            if state == SOME_GRADIENT and not total.has_stale_gradient:
                total.doubt = Reason("unseen_backward")
        elif state < total.state and key in self.context.parameters.held_ids():  # ZeRO moves each pass's gradients.
            total = self._sums[key] = GradientSum(parameter, doubt=Reason("cleared_between_passes"))
        elif total.readings:
            total.readings, total.line, total.clip, total.doubt = [], None, None, Reason("changed_between_passes")
        is_local = any(key in call.local_uses for call in self._found.calls) and key not in self._wrapped
        total.is_wrapped = key in self._wrapped or (is_dtensor(parameter) and not is_local)
        watch_hooks(parameter, total)
        return total

    def after_backward(self, backward: BackwardPass, returned: bool) -> None:
        opened, self._backward = self._backward, None
        if opened is None:
            return
        opened.watcher.close()
        if not returned:
            self._give_up(Reason("backward_raised"))
        if not self._found.reason:
            with self._working():
                self._replay(opened)
                self._flat.note_gradients()
        if self._found.ended:
            self._write_step(self._found.ended)
        self._watch_writes()

    def _replay(self, backward: OpenBackward) -> None:
        watcher, found = backward.watcher, self._found
        for error in (watcher.error, *(call.trace.error for call in watcher.entering)):
            if error is not None:
                raise error
        for replay in backward.replays:
            if entering := watcher.entering[replay.call]:
                self._add(replay, replay.run(entering, replay.call in watcher.compiled), backward.sums)
        found.outside_functions |= watcher.outside_functions
        found.untested += self._twin.functions.untested
        self._twin.functions.untested = []
        users = [*watcher.direct, *(key for call in watcher.entering for key in call.parameters)]
        if len(set(users)) < len(users):  # Within one pass, autograd adds in the dtype that the model computes with.
            found.sum_dtypes |= found.compute_dtypes
        for key, gradient in watcher.direct.items():
            if total := backward.sums.get(key):
                values = full_tensor(gradient)
                total.twin += sketch(values)
                total.norms.append(norm(values))
                found.compute_dtypes.add(values.dtype)
        for total in backward.sums.values():
            total.state = gradient_state(total.parameter)
        if not backward.keeps_graph:
            found.calls = [call for call in found.calls if call not in watcher.entering]
        for call in watcher.entering.keys() - set(found.calls):
            call.snapshot, call.buffers = None, {}

    def _add(self, replay: CallReplay, result: ReplayedCall, sums: dict[int, GradientSum]) -> None:
        found = self._found
        for key in replay.call.parameters.keys() & sums.keys():
            total, gradient = sums[key], result.plain.gradients.get(key)
            total.is_replayed = True
            if gradient is not None:
                total.twin += gradient
                total.norms.append(result.plain.norms[key])
                for row, other in enumerate(result.perturbed):
                    total.noise[row] += other.gradients.get(key, 0.0) - gradient
        found.is_exact &= not result.perturbed
        found.compute_dtypes.add(result.precision)
        found.sum_dtypes |= replay.reduce_dtypes | self._flat.reduce_dtypes
        found.doubts += [result.doubt] if result.doubt else []
        found.replays.append((replay.call, result.layers, result.buffers))
        found.unsettled += result.buffers.values()

    # What follows the gradients

    def on_unscale(self, original: Original, scaler: Any, optimizer: Optimizer) -> None:
        original(scaler, optimizer)
        if not torch.compiler.is_compiling() and self._is_recording() and scaler.is_enabled():
            with self._or_not_checked():
                plain, sliced = self._flat.by_parameter(parameters_of(optimizer))
                for key in self._sums.keys() & map(id, [*plain, *(parameter for parameter, _ in sliced)]):
                    self._sums[key].scale(1 / scaler.get_scale())
                self._flat.note_gradients()

    def on_communication_hook(self, original: Original, model: nn.Module, state: Any, hook: Any) -> None:
        original(model, state, hook)
        if not getattr(hook, "__module__", "").endswith(".default_hooks"):
            name = getattr(hook, "__name__", type(hook).__name__)
            self._lasting_doubts.append(Reason("communication_hook", (name,)))

    def before_clip(self, clipping: Clipping) -> None:
        if not self._is_recording():
            return
        self._writes.pause()
        with self._working():
            plain, sliced = self._flat.by_parameter(clipping.parameters)
            for parameter, slices in sliced:
                total = self._sums.setdefault(id(parameter), GradientSum(parameter))
                self._found.doubts += self._flat.read(total, slices)
                total.scale(1 / clipping.loss_scale)
                total.clip = len(self._found.clips) if slices[0].source == "fsdp1" else None
            given = [parameter for parameter in plain if parameter.grad is not None]
            sums = [self._sums.setdefault(id(parameter), GradientSum(parameter)) for parameter in given]
            self._norm_error = math.hypot(
                *(norm_error(parameter.grad) for parameter in given if parameter.grad is not None)
            )
            _read_gradients(sums)
            for total in sums:
                if "max_norm" in clipping.arguments and total.clip is None:
                    total.clip = len(self._found.clips)
                else:  # Replay does not check clipping by value, or a second clipping, so these count as edits.
                    total.line = script_line()

    def after_clip(self, clipping: Clipping) -> None:
        if not self._is_recording():
            return
        with self._working():
            clips, arguments = self._found.clips, clipping.arguments
            clipped = [total for total in self._sums.values() if total.clip == len(clips)]
            largest = max(clipped, key=lambda total: total.norm, default=None)
            factor = None
            if largest and largest.norm and largest.slices:
                factor = read_slices(largest.slices, largest.parameter.numel())[1] / largest.norm
            elif largest and largest.norm and largest.parameter.grad is not None:
                factor = norm(full_tensor(largest.parameter.grad)) / largest.norm
            is_euclidean = factor is not None and float(arguments.get("norm_type", 2)) == 2
            clips.append(Clip(float(arguments["max_norm"]) if is_euclidean else None, factor, self._norm_error))
        self._watch_writes()

    def before_update(self, update: Update) -> None:
        self._writes.pause()
        if not self._is_on:
            return
        found, parameters = self._found, update.parameters
        self._should_be_cleared |= set(map(id, parameters))
        for parameter in parameters:
            self._twin.gathered.pop(id(parameter), None)
        self._flat.forget_values()
        if found.reason:
            return
        with self._working():
            for replay in self._backward.replays if self._backward else ():
                replay.keep_weights(set(map(id, parameters)))
            parameters, sliced = self._flat.by_parameter(parameters)
            for parameter, slices in sliced:
                total = found.updated.setdefault(id(parameter), self._sums.pop(id(parameter), GradientSum(parameter)))
                total.optimizer = 0  # DeepSpeed steps its one optimizer for each buffer.
                self._should_be_cleared.add(id(parameter))
                found.doubts += self._flat.read(total, slices)
            sums = [self._sums.pop(id(parameter), GradientSum(parameter)) for parameter in parameters]
            sums = [total for total in sums if found.updated.setdefault(id(total.parameter), total) is total]
            for total in sums:
                total.optimizer = len(self.context.step.updates) - 1
                if total.parameter.grad is None:
                    # A script may drop a gradient to freeze a parameter. One that never arrived counts as zero.
                    total.readings = [(np.zeros(SKETCH_WIDTH), None)] if total.state == NO_GRADIENT else []
                    total.clip = None
            _read_gradients([total for total in sums if total.parameter.grad is not None])

    def after_update(self, update: Update) -> None:
        self._watch_writes()

    def update_skipped(self) -> None:
        self._sums.clear()
        self._watch_writes()
        self._found = Findings(self._found.reason, self._found.error, updated=self._found.updated)

    def step_ended(self, step: Step) -> None:
        if self._backward is not None:
            self._found.ended = step
        elif self._is_on:
            self._write_step(step)

    def _write_step(self, ended: Step) -> None:
        found, number, self._found = self._found, ended.number, Findings()
        self._twin.gathered.clear()
        self._groups.next_step()
        if number >= self.context.settings.controls.replay_steps or self._groups.timed_out:
            self._is_on = False
            self.context.layer_watchers = tuple(other for other in self.context.layer_watchers if other is not self)
        sums = [*found.updated.values(), *(total for key, total in self._sums.items() if key not in found.updated)]
        if found.reason or not self._is_on:
            self._sums, self._should_be_cleared = {}, set(ended.updated_ids)
            self._watch_writes()
        if found.reason:
            self.context.write(ReplayRecord(number, found.reason, error=found.error))
        else:
            # Reading the flight recorder takes longer than a small step, and torch's wrappers keep to their dtype.
            if number <= 3 or self._lasting_doubts or not all(total.is_wrapped for total in sums):
                self._wire_dtypes = reduced_dtypes()
            found.sum_dtypes |= self._wire_dtypes
            found.doubts += self._lasting_doubts
            self.context.write(found.record(number, sums, self.context.parameters))


def _read_gradients(sums: list[GradientSum]) -> None:
    copies = [(t.readings, i) for t in sums for i, (value, _) in enumerate(t.readings) if isinstance(value, Tensor)]
    for position, values in full_tensors([readings[index][0] for readings, index in copies]):
        readings, index = copies[position]
        readings[index] = sketch(values), readings[index][1]
    gradients: list[Any] = [total.parameter.grad for total in sums]
    for position, values in full_tensors(gradients):
        sums[position].read(sketch(values))
        if sums[position].clip is None:
            sums[position].norm = norm(values)


def _input_tensors(inputs: list[Any]) -> list[Any]:
    return [leaf_of(one.node) if isinstance(one, GradientEdge) else one for one in inputs]
