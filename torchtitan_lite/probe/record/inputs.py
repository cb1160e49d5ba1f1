"""Records the model calls behind each step: their samples, their random draws, and train or eval mode."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from torchtitan_lite.compat.tensors import BatchNorm, Dropout
from torchtitan_lite.core.records import ForwardRecord, ModesRecord, StartingBuffersRecord
from torchtitan_lite.probe.calls import CalledModel
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.names import named_buffers, named_modules
from torchtitan_lite.probe.samples import copy_input, fingerprint_input
from torchtitan_lite.probe.step import ModelCall, Step

# Attention layers keep a rate, and call the function.
DROPOUT_RATES = ("dropout", "dropout_p", "attention_dropout", "drop_prob")


class InputRecorder(Instrument):
    subject, writes = "samples", (ForwardRecord, StartingBuffersRecord)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._called: set[CalledModel] = set()
        self._numbers: weakref.WeakKeyDictionary[CalledModel, int] = weakref.WeakKeyDictionary()
        """In the order of the first training calls."""

    def before_call(self, call: ModelCall) -> None:
        if self.context.steps_done or not call.has_gradients or call.model in self._called:
            return
        self._called.add(call.model)
        model = call.model.module()
        assert model is not None
        buffers = {
            name: copy_input(buffer.unsqueeze(0))
            for name, buffer in named_buffers(model)
            if type(buffer) is torch.Tensor and buffer.layout == torch.strided and buffer.untyped_storage().nbytes()
        }
        if found := [fingerprint_input(name, [copy]) for name, copy in buffers.items() if copy]:
            self.context.write(StartingBuffersRecord(found))

    def step_ended(self, step: Step) -> None:
        self._called.clear()
        if not (calls := step.training_calls):
            return
        inputs = defaultdict(list)
        for call in calls:
            number = self._numbers.setdefault(call.model, len(self._numbers))
            for name, copy in call.samples.items():
                inputs[f"{number}{name}"].append(copy)
        found = [fingerprint_input(name, copies) for name, copies in inputs.items()]
        first = next((call for call in calls if call.draws), calls[0])
        record = ForwardRecord(step.number, found, first.random_state, first.draws, step.call_count, step.batch_count)
        self.context.write(record)


@dataclass(frozen=True)
class _Layer:
    """Dropout or batch norm."""

    name: str
    kind: str
    module: "weakref.ref[nn.Module]"
    key: int
    rate: float


class ModeRecorder(Instrument):
    subject, writes = "train and eval modes", (ModesRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._layers: weakref.WeakKeyDictionary[CalledModel, list[_Layer]] = weakref.WeakKeyDictionary()
        self._in_training: weakref.WeakKeyDictionary[ModelCall, list[_Layer]] = weakref.WeakKeyDictionary()
        self._in_eval: weakref.WeakSet[ModelCall] = weakref.WeakSet()
        self._used: set[int] = set()
        """The layers that were trained in training mode, or validated."""
        self._modes: tuple[dict[str, float], list[str], list[str]] = ({}, [], [])

    def before_call(self, call: ModelCall) -> None:
        model = call.model.module()
        assert model is not None
        if call.model not in self._layers:
            self._layers[call.model] = list(_mode_dependent_layers(model))
        layers = self._layers[call.model]
        if not call.has_gradients:
            self._used.update(layer.key for layer in layers)
        elif training := [layer for layer in layers if getattr(layer.module(), "training", False)]:
            self._in_training[call] = training
        elif layers and not any(part.training and _owns_parameters(part) for part in model.modules()):
            self._in_eval.add(call)

    def step_ended(self, step: Step) -> None:
        if not (calls := step.training_calls):
            return
        validations = set(step.calls).difference(calls)
        self._used.update(layer.key for call in validations for layer in self._layers[call.model])
        training = {layer.key: layer for call in calls for layer in self._in_training.get(call, ())}
        # A GAN may put one model in eval mode for the other's half of the step.
        in_eval = {
            layer.name: None
            for call in calls
            if call in self._in_eval and self._is_optimized(call.model.module())
            for layer in self._layers[call.model]
            if layer.key in self._used and layer.key not in training
        }
        self._used.update(training)
        dropout = {layer.name: layer.rate for layer in training.values() if layer.kind == "dropout"}
        batch_norm = [layer.name for layer in training.values() if layer.kind == "batch_norm"]
        if (modes := (dropout, batch_norm, list(in_eval))) != self._modes:
            self._modes = modes
            self.context.write(ModesRecord(step.number, *modes))

    def _is_optimized(self, model: nn.Module | None) -> bool:
        optimized = self.context.parameters.optimized_ids()
        parameters = nn.Module.parameters(model) if model is not None else ()
        return any(parameter.requires_grad and id(parameter) in optimized for parameter in parameters)


def _owns_parameters(module: nn.Module) -> bool:
    return any(True for _ in nn.Module.parameters(module, recurse=False))


def _mode_dependent_layers(model: nn.Module) -> Iterator[_Layer]:
    for prefix, module in named_modules(model):
        rates = [vars(module).get(name) for name in (*DROPOUT_RATES, *(["p"] if isinstance(module, Dropout) else []))]
        if (rate := max((rate for rate in rates if isinstance(rate, float)), default=0.0)) > 0:
            kind = "dropout"
        elif isinstance(module, BatchNorm):
            kind = "sync_batch_norm" if isinstance(module, nn.SyncBatchNorm) else "batch_norm"
        else:
            continue
        yield _Layer(prefix.removesuffix(".") or type(module).__name__, kind, weakref.ref(module), id(module), rate)
