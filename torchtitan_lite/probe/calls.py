"""Adds the calls of models to the open step, with their samples and random draws."""

import sys
import threading
import weakref
import zlib
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchtitan_lite.compat.autograd import in_backward, next_node_number, node_number, node_of
from torchtitan_lite.compat.tensors import hidden_from_dynamo, is_being_traced, plain_arithmetic
from torchtitan_lite.core.records import (
    EpochRecord,
    ForwardRecord,
    LayersRecord,
    ModesRecord,
    SkippedStepsRecord,
    StartingBuffersRecord,
)
from torchtitan_lite.probe.context import Instrument, LayerWatcher, Original, ProbeContext
from torchtitan_lite.probe.hardware import random_states
from torchtitan_lite.probe.samples import copy_input, tensors_in
from torchtitan_lite.probe.step import BackwardPass, ModelCall

PLUMBING = ("torch.", "torchtitan_lite.probe.", "torchtitan_lite.compat.")
"""The modules whose frames are not the script's."""

Tokens = list[tuple[LayerWatcher, Any]]


@dataclass(eq=False)
class CalledModel:
    """A module that the script calls directly."""

    module: "weakref.ref[nn.Module]"
    has_parameters: bool
    is_trainable: bool


def call_site() -> int:
    """A hash of the script's call stack."""
    frame: FrameType | None = sys._getframe()
    site = 0
    while frame:
        if not frame.f_globals.get("__name__", "").startswith(PLUMBING):
            site = hash((site, id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return site


def calling_place() -> tuple[str, int]:
    """The innermost call that is neither torch's nor the probe's: its `file:line`, and its instruction."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((*PLUMBING, "contextlib")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}", frame.f_lasti


class CallTracker(Instrument):
    """It does not see calls inside compiled code, or on other threads."""

    subject = "model calls"
    writes = (ForwardRecord, ModesRecord, EpochRecord, LayersRecord, StartingBuffersRecord, SkippedStepsRecord)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._thread = threading.main_thread().ident
        self._depth = 0
        self._call: ModelCall | None = None
        self._models: dict[int, CalledModel] = {}
        self._new_batches = 0
        self._random_states: list[torch.Tensor] = []
        self._enter, self._leave = hidden_from_dynamo(self._before), hidden_from_dynamo(self._after)

    def on_next_batch(self, original: Original, batches: Any) -> Any:
        batch = original(batches)
        self._new_batches += 1
        return batch

    def on_module_call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Dynamo would compile any Python function that this calls, other than the hidden ones."""
        if (self._depth and not self.context.layer_watchers) or threading.get_ident() != self._thread:
            return original(module, *args, **kwargs)
        tokens = self._enter(module, args, kwargs)
        self._depth += 1
        try:
            output = original(module, *args, **kwargs)
        except BaseException as error:
            self._leave(tokens, None, error)
            raise
        self._leave(tokens, output, None)
        return output

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tokens:
        if in_backward():
            return []
        if not self._depth and not self.context.is_muted:
            with self.guard():
                self._call = None if is_being_traced() else self._start_call(module, [*args, kwargs])
        watchers = self.context.layer_watchers
        return [(one, token) for one in watchers if (token := one.before_layer(module, (args, kwargs), self._call))]

    def _after(self, tokens: Tokens, output: Any, error: BaseException | None) -> None:
        self._depth -= 1
        for watcher, token in reversed(tokens):
            watcher.after_layer(token, output, error is None)
        if not self._depth and (call := self._call):
            self._call = None
            if error is not None:
                self.context.notify(Instrument.call_raised, call, error)
            elif call.has_gradients:
                with self.guard():
                    self._end_call(call)
                self.context.notify(Instrument.after_call, call)

    def _start_call(self, module: nn.Module, arguments: list[Any]) -> ModelCall | None:
        model = self._model_of(module)
        if not model.has_parameters:
            return None
        call = ModelCall(model, torch.is_grad_enabled())
        if model.is_trainable:
            self.context.step.batch_count += self._new_batches if call.has_gradients else 0
            self._new_batches = 0
        if call.has_gradients:
            tensors = dict(tensors_in(arguments))
            call.site, self._random_states = call_site(), random_states()
            call.samples = {
                name: copy for name, t in tensors.items() if not t.requires_grad and (copy := copy_input(t))
            }
            call.takes_activations = any(tensor.grad_fn is not None for tensor in tensors.values())
            call.nodes = range(next_node_number(), 0)
        self.context.notify(Instrument.before_call, call)
        return call

    def _end_call(self, call: ModelCall) -> None:
        call.nodes = range(call.nodes.start, next_node_number())
        # Only the generators that it drew from, so that ranks on different GPUs can have the same hash.
        with plain_arithmetic():  # torchtitan's type checker is a function mode that refuses tensors without a type.
            states = zip(self._random_states, random_states(), strict=False)
            used = [old for old, new in states if not torch.equal(old, new)]
            call.random_state = zlib.crc32(b"".join(state.numpy().data for state in used or self._random_states))
        call.draws = bool(used)
        if call.nodes:
            self.context.step.call_count += 1
            self.context.step.calls.append(call)

    def _model_of(self, module: nn.Module) -> CalledModel:
        key = id(module)
        if key not in self._models:
            parameters = list(nn.Module.parameters(module))
            reference = weakref.ref(module, lambda _: self._models.pop(key, None))
            self._models[key] = CalledModel(reference, bool(parameters), any(p.requires_grad for p in parameters))
        return self._models[key]

    def before_backward(self, backward: BackwardPass) -> None:
        """Marks the calls that the pass reaches. It mostly walks just the loss's nodes."""
        unreached = [call for call in self.context.step.calls if not call.is_reached]
        pending, seen = [node_of(root) for root, _ in backward.roots], set()
        while pending and unreached:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            number = node_number(node)
            call = next((call for call in unreached if number in call.nodes), None)
            if call is not None:
                call.is_reached = True
                unreached.remove(call)
            if call is None or call.takes_activations:
                pending.extend(following for following, _ in node.next_functions)
