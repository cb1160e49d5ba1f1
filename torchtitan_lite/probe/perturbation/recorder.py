"""Finds out which parts of a batch influence which outputs.

The derivative of an output is its answer to a small perturbation of every input at once. So each of the job's own
backward passes is narrowed to a few outputs, and the inputs that still get a gradient are those that influence them.
A sound model gives exactly zero elsewhere, in any precision and with dropout on. No pass is added, so every wrapper
and every collective runs as usual. A choice without a derivative, such as an expert's capacity, has no influence.

Only rank 0 asks. The other ranks' losses get no gradient, and neither does any loss in the first pass, which shows
whether the model adds gradients of its own.
"""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torchtitan_lite.compat.autograd import in_backward, next_node_number, node_number
from torchtitan_lite.compat.tensors import holds_no_values, is_being_traced, local_tensor
from torchtitan_lite.core.records import InfluenceRecord
from torchtitan_lite.core.text import words
from torchtitan_lite.probe import losses
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.losses import Edge
from torchtitan_lite.probe.model import parameters_of
from torchtitan_lite.probe.names import module_names
from torchtitan_lite.probe.perturbation.hooks import PassHooks
from torchtitan_lite.probe.perturbation.questions import Question, Source
from torchtitan_lite.probe.perturbation.structure import structure_of
from torchtitan_lite.probe.samples import tensors_in
from torchtitan_lite.probe.step import BackwardPass
from torchtitan_lite.probe.tensors import hash_of

_MOST_PASSES = 12
_CALLS_KEPT = _BATCHES_KEPT = 32


@dataclass(eq=False)
class _Call:
    """Of an outermost module that is trained."""

    names: dict[nn.Module, str]
    inputs: dict[str, Tensor]
    samples: list[str]
    """The inputs that differ from the previous call's. A fixed mask or a table of positions has no samples."""
    nodes: range
    outputs: list[tuple[Edge, tuple[int, ...]]] = field(default_factory=list)
    """Of all modules, with their shapes, in the order in which they were returned."""
    taps: list[tuple[Edge, str]] = field(default_factory=list)
    """Where a module is entered or left, with the module whose code runs next."""


class InfluenceRecorder(Instrument):
    subject, writes = "influences", (InfluenceRecord,)
    setting = "controls.perturbation"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._calls: deque[_Call] = deque(maxlen=_CALLS_KEPT)
        self._call: _Call | None = None
        self._stack: list[str] = []
        self._batches: deque[dict[str, Tensor]] = deque(maxlen=_BATCHES_KEPT)
        self._hashes: dict[tuple[int, str], int] = {}
        self._passes = 0
        self._open: PassHooks | None = None
        self._traces_next = False
        # A compiled graph hides its operators and its modules.
        wrapt.register_post_import_hook(lambda _: torch.compiler.set_stance("force_eager"), "torch._dynamo")

    def on_next_batch(self, original: Original, batches: Any) -> Any:
        batch = original(batches)
        self._batches.append(dict(tensors_in(batch)))
        return batch

    def on_embedding(self, original: Original, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A frozen table leaves nothing in the graph."""
        if not weight.requires_grad and weight.is_floating_point() and (self._call or in_backward()):
            weight = weight.detach().requires_grad_()
        return original(input, weight, *args, **kwargs)

    def on_batch_norm(self, original: Original, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        """It rightly mixes samples, so the gradient goes around it."""
        output = original(input.detach(), *args, **kwargs)
        return output + (input - input.detach()).to(output.dtype)

    def on_sync_batch_norm(self, original: Original, module: nn.Module, input: Tensor) -> Any:
        return self.on_batch_norm(partial(original, module), input)

    def on_module_call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if in_backward() or not torch.is_grad_enabled() or self._passes >= _MOST_PASSES or is_being_traced():
            return original(module, *args, **kwargs)
        is_outermost = self._call is None
        if is_outermost:
            with self.guard():
                args, kwargs = self._start_call(module, args, kwargs)
        if (call := self._call) is None:
            return original(module, *args, **kwargs)
        self._stack.append(call.names.get(module) or type(module).__name__)
        try:
            if args and type(args[0]) is Tensor and args[0].requires_grad and args[0].layout == torch.strided:
                first, view = args[0], args[0].view_as(args[0])  # It gets only this module's gradient.
                args = tuple(view if one is first else one for one in args)
                call.taps.append((_edge(view), self._stack[-1]))
            output = original(module, *args, **kwargs)
        finally:
            self._stack.pop()
            if is_outermost:
                call.nodes, self._call = range(call.nodes.start, next_node_number()), None
        returned = [tensor for _, tensor in tensors_in(output) if tensor.grad_fn and not tensor.is_nested]
        call.outputs += [(_edge(tensor), tuple(tensor.shape)) for tensor in sorted(returned, key=Tensor.numel)]
        call.taps += [(_edge(tensor), caller) for tensor in returned for caller in self._stack[-1:]]
        return output

    def _start_call(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        trained = [parameter for parameter in nn.Module.parameters(module) if parameter.requires_grad]
        if not trained or any(nn.parameter.is_lazy(p) or holds_no_values(p) for p in trained):
            return args, kwargs
        if not self._passes:
            _fill_zeros(trained)
        first_node = next_node_number()
        if any(_can_take_gradient(tensor) for _, tensor in tensors_in([*args, kwargs])):
            args, kwargs = tree_map_only(Tensor, _with_gradient, (args, kwargs))
        inputs = {name: t for name, t in tensors_in([*args, kwargs]) if t.ndim and not t.is_nested}
        hashes = {(id(module), name): hash_of(tensor) for name, tensor in inputs.items()}
        changed = [key[1] for key, found in hashes.items() if self._hashes.get(key, found) != found]
        self._hashes |= hashes
        self._call = _Call(module_names(module), inputs, changed or list(inputs)[:1], range(first_node, 0))
        self._calls.append(self._call)
        return args, kwargs

    def before_backward(self, backward: BackwardPass) -> None:
        self._passes += 1
        if self._passes > _MOST_PASSES:
            return
        roots = [root for root, _ in backward.roots]
        if self.context.rank:
            PassHooks(roots).silence()
            return
        opened = self._open = PassHooks(roots)
        calls = [call for call in self._calls if any(edge in opened.edges for edge, _ in call.outputs)]
        tokens = losses.embedded_tokens(opened.nodes)
        if self._passes == 1:
            inputs = [_edge(t) for call in calls for t in call.inputs.values() if t.grad_fn]
            opened.silence(watched=[*inputs, *((one.node, 0) for one in tokens)])
            return
        turn = self._passes // 2  # A GAN's two passes alternate.
        predictions = list(losses.predictions(opened.nodes, tokens))
        predictions = predictions or [one for call in calls for one in self._labelled(call, tokens, opened.edges)][:1]
        predictions = [one for one in predictions if one.shift in (0, 1)]
        prediction = predictions[turn % len(predictions)] if predictions else None
        if prediction:
            calls = [call for call in calls if node_number(prediction.tokens.node) in call.nodes]
        for call in calls[turn % len(calls) :] + calls if calls else ():
            question = self._question(call, tokens, prediction)
            anchor = prediction.scores if prediction else _last_output(call, question, opened.edges)
            if question.sources and anchor:
                opened.ask(question, anchor, call.taps, random.Random(self._passes), self._traces_next)
                return
        opened.silence()

    def _labelled(self, call: _Call, tokens: list[losses.Tokens], used: set[Edge]) -> Iterator[losses.Prediction]:
        """A loss in chunks or in a fused kernel hides its targets, so the batch's labels stand in for them."""
        for one in sorted(tokens, key=lambda one: -node_number(one.node)):
            outputs = [edge for edge, shape in call.outputs if edge in used and shape[:-1] == one.ids.shape]
            for name, labels in (self._loaded(one.ids) | _hints(call.inputs)).items() if outputs else ():
                if labels.shape != one.ids.shape or labels.dtype != torch.long:
                    continue
                for found in losses.alignments(outputs[-1], labels.flatten(), one):
                    if found.shift == 1:
                        yield found
                    elif found.shift == 0 and "labels" in words(name):
                        agrees = nn.functional.pad(found.agrees[:, 1:], (0, 1))
                        yield replace(found, offset=1, shift=1, agrees=agrees, is_assumed=True)

    def _loaded(self, ids: Tensor) -> dict[str, Tensor]:
        return next((_hints(batch) for batch in self._batches if _has(batch.values(), ids)), {})

    def _question(self, call: _Call, tokens: list[losses.Tokens], prediction: losses.Prediction | None) -> Question:
        samples = [call.inputs[name] for name in call.samples]
        sources = [
            Source(_edge(t), tuple(t.shape)) for t in samples if t.grad_fn and node_number(t.grad_fn) in call.nodes
        ]
        given = _hints(call.inputs)
        for one in (one for one in tokens if node_number(one.node) in call.nodes):
            is_predicted = prediction is not None and torch.equal(one.ids, prediction.tokens.ids)
            if not is_predicted and not _has(samples, one.ids):
                continue
            source = Source((one.node, 0), tuple(one.ids.shape), is_predicted=is_predicted)
            source.is_time_first = prediction is not None and prediction.is_time_first and one.ids.ndim == 2
            if is_predicted or one.ids.ndim == 2:
                ids = torch.atleast_2d(one.ids.T if source.is_time_first else one.ids)
                source.structure = structure_of(ids, given, self._loaded(one.ids))
            sources.append(source)
        if prediction:
            # Other inputs, such as a flat list of image patches, need not have one row for each sample.
            return Question([s for s in sources if s.structure], len(prediction.agrees), prediction)
        sizes = {len(tensor) for tensor in samples}
        return Question(sources, sizes.pop() if len(sizes) == 1 else None)

    def after_backward(self, backward: BackwardPass, returned: bool) -> None:
        opened, self._open = self._open, None
        for optimizer in self.context.parameters.optimizers:  # A script may divide by its gradients' norm.
            for gradient in (parameter.grad for parameter in parameters_of(optimizer)[:1]):
                if gradient is not None and gradient.layout == torch.strided:
                    local_tensor(gradient).detach().add_(1e-4)
        if opened and returned:
            record = opened.record(self.context.step.number, is_control=self._passes == 1)
            self._traces_next = bool(record.leaks) and not record.is_trace
            self.context.write(record)
        self._calls = deque((c for c in self._calls if not opened or c.taps is not opened.taps), _CALLS_KEPT)


def _last_output(call: _Call, question: Question, used: set[Edge]) -> Edge | None:
    """The last with a row for each sample. The similarities of a contrastive loss have a column for each, too."""
    for edge, shape in reversed(call.outputs) if question.rows else ():
        assert question.rows
        if edge not in used or not shape:
            continue
        compares = len(shape) == 2 and (shape[1] == shape[0] or (call.samples[1:] and not shape[1] % shape[0]))
        if shape[0] == question.rows and not compares:
            return edge
        if shape[0] % question.rows:
            return None
    return None


def _edge(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _can_take_gradient(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and tensor.is_floating_point() and tensor.ndim > 0 and not tensor.requires_grad


def _with_gradient(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_().clone() if _can_take_gradient(tensor) else tensor


def _fill_zeros(parameters: Iterable[Tensor]) -> None:
    """A layer that starts at zero would hide a leak behind it."""
    generator = torch.Generator().manual_seed(0)
    for values in (local_tensor(parameter).data for parameter in parameters):
        is_plain = type(values) is Tensor and values.is_floating_point() and values.untyped_storage().nbytes()
        if is_plain and not values.any():
            values.copy_(0.02 * torch.randn(values.shape, generator=generator, device="cpu"))


def _hints(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    plain = {name: local_tensor(tensor).detach() for name, tensor in tensors.items()}
    return {name: tensor.cpu() for name, tensor in plain.items() if tensor.layout == torch.strided}


def _has(tensors: Iterable[Tensor], ids: Tensor) -> bool:
    alike: Iterator[Tensor] = (local_tensor(t) for t in tensors if t.shape == ids.shape and not t.is_floating_point())
    return any(torch.equal(tensor.cpu().long(), ids.long()) for tensor in alike)
