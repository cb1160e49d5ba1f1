"""Records the model calls behind each step: their samples, their random draws, and train or eval mode."""

import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.compat.module_calls import (
    NEXT_BATCH,
    is_tracing,
    next_node_number,
    node_number,
    watch_outermost_calls,
)
from torchtitan_lite.compat.tensors import hidden_from_dynamo, in_backward
from torchtitan_lite.core.records import ForwardRecord, ModesRecord, StartingBuffersRecord
from torchtitan_lite.probe.context import ProbeContext
from torchtitan_lite.probe.lints import SUBJECT
from torchtitan_lite.probe.lints.samples import InputCopy, copy_input, fingerprint_input, tensors_in
from torchtitan_lite.probe.parameters import named_modules

# A loop that calls the model with gradients on, and never steps, must not fill the memory.
_MAX_CALLS = 1024
_DROPOUT_RATES = ("dropout", "dropout_p", "attention_dropout", "drop_prob")


@dataclass(eq=False)
class _Layer:
    """Dropout or batch norm."""

    name: str
    kind: str
    module: "weakref.ref[nn.Module]"
    rate: float


@dataclass(eq=False)
class _Model:
    """A module that the script calls directly."""

    module: "weakref.ref[nn.Module]"
    has_parameters: bool
    is_trainable: bool
    layers: list[_Layer]
    weighted: "list[weakref.ref[nn.Module]]"
    """The submodules that own parameters, other than `layers`."""
    was_called: bool = False
    number: int | None = None
    """In the order of the first training calls."""


@dataclass(eq=False)
class _Call:
    model: _Model
    inputs: dict[str, InputCopy]
    takes_activations: bool
    random_state: int
    training_layers: list[_Layer]
    is_in_eval: bool
    first_node: int
    nodes: range = field(default=range(0))
    draws: bool = False
    reached: bool = False
    """Whether a backward pass went through it."""


class ForwardWatcher:
    def __init__(self, context: ProbeContext) -> None:
        self.call_listeners: list[Callable[[bool], None]] = []
        """A trainable model is called, with gradients on or off."""
        self._context = context
        self._models: dict[int, _Model] = {}
        self._calls: deque[_Call] = deque(maxlen=_MAX_CALLS)
        self._unreached: deque[_Call] = deque(maxlen=_MAX_CALLS)
        self._used_layers: set[int] = set()
        """The ids of the layers that were trained in training mode, or validated."""
        self._modes: tuple[dict[str, float], list[str], list[str]] = ({}, [], [])
        self._call_count = self._batch_count = self._new_batches = 0
        intercept(NEXT_BATCH, self._next_batch)
        watch_outermost_calls(hidden_from_dynamo(self._before_call), hidden_from_dynamo(self._after_call))
        context.backward_listeners.append(self._mark_reached)
        context.skipped_step_listeners.append(self._forget_calls)
        context.step_listeners.append(self._write)

    def called_models(self) -> list[nn.Module]:
        return [module for model in list(self._models.values()) if (module := model.module()) is not None]

    def _next_batch(self, original: Callable[..., Any], batches: Any) -> Any:
        batch = original(batches)
        self._new_batches += 1
        return batch

    def _before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        if self._context.is_muted:
            return None
        with self._context.guard(SUBJECT):
            if not in_backward() and not is_tracing() and not self._is_capturing():
                return self._start_call(self._model_of(module), [*args, kwargs])
        return None

    def _is_capturing(self) -> bool:
        return self._uses_cuda() and torch.cuda.is_current_stream_capturing()

    def _uses_cuda(self) -> bool:
        return self._context.device == "cuda" and torch.cuda.is_initialized()

    def _start_call(self, model: _Model, arguments: list[Any]) -> _Call | None:
        if not model.has_parameters:
            return None
        if model.is_trainable:
            self._batch_count += self._new_batches if torch.is_grad_enabled() else 0
            self._new_batches = 0
            for listener in self.call_listeners:
                listener(torch.is_grad_enabled())
            if torch.is_grad_enabled():
                self._context.notify(self._context.forward_listeners)
        if not torch.is_grad_enabled():
            self._used_layers.update(id(layer.module()) for layer in model.layers)
            return None
        if not self._context.steps_done and not model.was_called:
            model.was_called = True
            self._write_buffers(model.module())
        tensors = dict(tensors_in(arguments, ""))
        copies = {name: copy_input(tensor) for name, tensor in tensors.items() if not tensor.requires_grad}
        training_layers = [layer for layer in model.layers if _is_training(layer.module)]
        return _Call(
            model=model,
            inputs={name: copy for name, copy in copies.items() if copy is not None},
            takes_activations=any(tensor.grad_fn is not None for tensor in tensors.values()),
            random_state=self._random_state(),
            training_layers=training_layers,
            is_in_eval=bool(model.layers) and not training_layers and not any(map(_is_training, model.weighted)),
            first_node=next_node_number(),
        )

    def _write_buffers(self, model: Any) -> None:
        copies = {
            prefix + name: copy_input(buffer.unsqueeze(0))
            for prefix, module in named_modules(model)
            for name, buffer in nn.Module.named_buffers(module, recurse=False)
            if type(buffer) is torch.Tensor and buffer.layout == torch.strided and buffer.untyped_storage().nbytes()
        }
        if buffers := [fingerprint_input(name, [copy]) for name, copy in copies.items() if copy]:
            self._context.write(StartingBuffersRecord(buffers))

    def _after_call(self, call: _Call) -> None:
        with self._context.guard(SUBJECT):
            call.nodes = range(call.first_node, next_node_number())
            call.draws = self._random_state() != call.random_state
            if call.nodes:
                self._call_count += 1
                self._calls.append(call)
                self._unreached.append(call)

    def _model_of(self, module: nn.Module) -> _Model:
        key = id(module)
        if key not in self._models:
            layers = list(_mode_dependent_layers(module))
            special = {id(layer.module()) for layer in layers}
            owners = [part for part in module.modules() if any(True for _ in nn.Module.parameters(part, recurse=False))]
            self._models[key] = _Model(
                module=weakref.ref(module, lambda _: self._models.pop(key, None)),
                has_parameters=bool(owners),
                is_trainable=any(parameter.requires_grad for parameter in nn.Module.parameters(module)),
                layers=layers,
                weighted=[weakref.ref(part) for part in owners if id(part) not in special],
            )
        return self._models[key]

    def _random_state(self) -> int:
        state = torch.cuda.get_rng_state() if self._uses_cuda() else torch.default_generator.get_state()
        return zlib.crc32(state.numpy().data)

    def _mark_reached(self, roots: list[torch.Tensor]) -> None:
        """Tells training calls from a validation that leaves gradients on. It mostly walks just the loss's nodes."""
        pending, seen = [root.grad_fn for root in roots], set()
        while pending and self._unreached:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            number = node_number(node)
            if number < self._unreached[0].first_node:
                continue
            call = next((call for call in self._unreached if number in call.nodes), None)
            if call is not None:
                call.reached = True
                self._unreached.remove(call)
            if call is None or call.takes_activations:
                pending.extend(following for following, _ in node.next_functions)

    def _forget_calls(self) -> None:
        self._calls.clear()
        self._unreached.clear()

    def _write(self, step: int) -> None:
        # `torch.autograd.grad` announces no backward pass, so with none seen every call counts.
        calls = [call for call in self._calls if call.reached] or list(self._calls)
        validations = set(self._calls).difference(calls)
        counts, self._call_count, self._batch_count = (self._call_count, self._batch_count), 0, 0
        self._forget_calls()
        if not calls:
            return
        inputs = defaultdict(list)
        for call in calls:
            if call.model.number is None:
                call.model.number = sum(model.number is not None for model in self._models.values())
            for name, copy in call.inputs.items():
                inputs[f"{call.model.number}{name}"].append(copy)
        fingerprints = [fingerprint_input(name, copies) for name, copies in inputs.items()]
        draws = any(call.draws for call in calls)
        self._context.write(ForwardRecord(step, fingerprints, calls[0].random_state, draws, *counts))
        self._used_layers.update(id(layer.module()) for call in validations for layer in call.model.layers)
        self._write_modes(step, calls)

    def _write_modes(self, step: int, calls: list[_Call]) -> None:
        training = {id(layer.module()): layer for call in calls for layer in call.training_layers}
        # A GAN may put one model in eval mode for the other's half of the step.
        in_eval = {
            layer.name: None
            for call in calls
            if call.is_in_eval and self._is_optimized(call.model)
            for layer in call.model.layers
            if id(layer.module()) in self._used_layers and id(layer.module()) not in training
        }
        self._used_layers.update(training)
        dropout = {layer.name: layer.rate for layer in training.values() if layer.kind == "dropout"}
        batch_norm = [layer.name for layer in training.values() if layer.kind == "batch_norm"]
        if (modes := (dropout, batch_norm, list(in_eval))) != self._modes:
            self._modes = modes
            self._context.write(ModesRecord(step, *modes))

    def _is_optimized(self, model: _Model) -> bool:
        module, optimized = model.module(), self._context.parameters.optimized_ids()
        parameters = nn.Module.parameters(module) if module is not None else ()
        return any(parameter.requires_grad and id(parameter) in optimized for parameter in parameters)


def _is_training(reference: "weakref.ref[nn.Module]") -> bool:
    return getattr(reference(), "training", False)


def _mode_dependent_layers(model: nn.Module) -> Iterator[_Layer]:
    for prefix, module in named_modules(model):
        kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
        rates = [vars(module).get(name) for name in (*_DROPOUT_RATES, *(["p"] if "Dropout" in kinds else []))]
        if (rate := max((rate for rate in rates if isinstance(rate, float)), default=0.0)) > 0:
            kind = "dropout"
        elif "_BatchNorm" in kinds:
            kind = "sync_batch_norm" if "SyncBatchNorm" in kinds else "batch_norm"
        else:
            continue
        yield _Layer(prefix.removesuffix(".") or type(module).__name__, kind, weakref.ref(module), rate)
