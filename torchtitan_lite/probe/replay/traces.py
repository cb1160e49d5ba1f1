"""Follows one call of the real model or of the twin through its modules, forward and backward."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle, unserializable_hook

from torchtitan_lite.compat import twins
from torchtitan_lite.compat.autograd import autograd_nodes, leaf_of, next_node_number, node_number
from torchtitan_lite.compat.tensors import finished_values, has_partial_sums, hidden_from_dynamo, unobserved
from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.probe.names import module_names
from torchtitan_lite.probe.replay.values import sketch, tensors_in

GradientSlot = tuple[int, int]
"""Where a tensor's gradient arrives: its node's number and output number, or a leaf's id and -1."""
TensorKey = tuple[Any, ...]
"""Names a tensor that a call left behind, in the same way for the real call and the twin's."""
Cut = Callable[[Tensor, tuple[int, ...]], Tensor | None]
"""Gives this rank's part of a whole tensor, from the part's shape."""


class Edge(NamedTuple):
    """The gradient number `position` of the node `source` flows to `slot` of the node `target`."""

    source: Any
    position: int
    target: Any
    slot: GradientSlot


def edges_below(starts: Iterable[GradientEdge]) -> Iterator[Edge]:
    for node in autograd_nodes(starts):
        for position, (target, output) in enumerate(node.next_functions):
            if target is not None:
                yield Edge(node, position, target, slot_at(target, output))


def slot_at(node: Any, output: int) -> GradientSlot:
    leaf = leaf_of(node)
    return (node_number(node), output) if leaf is None else (id(leaf), -1)


def slot_of(tensor: Tensor) -> GradientSlot:
    return (id(tensor), -1) if tensor.grad_fn is None else slot_at(tensor.grad_fn, tensor.output_nr)


class Sample(NamedTuple):
    shape: tuple[int, ...]
    sketch: Floats


@dataclass(eq=False)
class Layer:
    """One call of one module."""

    name: str
    occurrence: int
    caller: str | None
    first_node: int
    end_node: int = 0
    input_slot: GradientSlot | None = None
    samples: dict[str, Sample] = field(default_factory=dict)
    """Of the first floating-point `input` and `output`, and of `input_gradient` and `output_gradient`."""


class Trace:
    """A twin's trace follows the real one, so that under tensor parallel it samples the same part of each tensor."""

    def __init__(self, root: nn.Module, follows: "Trace | None" = None, cut: Cut | None = None) -> None:
        self.names = module_names(root)
        self.layers: dict[tuple[str, int], Layer] = {}
        """In the order in which the calls began."""
        self.finished: list[Layer] = []
        self.counts: Counter[str] = Counter()
        self.keys: dict[GradientSlot, TensorKey] = {}
        self.tensors: dict[TensorKey, tuple[Any, Tensor]] = {}
        """In a twin's trace: each key's gradient edge, and a tensor of its shape, dtype and device."""
        self.own_leaves: dict[int, Tensor] = {}
        """In a twin's trace, by id: the leaves that were made for the twin."""
        self.hook_tables: list[dict[int, Any]] = []
        self.dtypes: set[torch.dtype] = set()
        self.activation_bytes = 0
        self.error: Exception | None = None
        """From a hook, which must not raise into the script's backward pass."""
        self._follows, self._cut = follows, cut
        self._open: list[Layer] = []
        self._in_hook = hidden_from_dynamo(self._sample_in_hook)

    def enter(self, module: nn.Module, inputs: Any) -> Layer | None:
        name, caller = self.names.get(module), self._open[-1].name if self._open else None
        if name is None or name == caller:
            return None
        layer = self.layers[name, self.counts[name]] = Layer(name, self.counts[name], caller, next_node_number())
        self.counts[name] += 1
        self._open.append(layer)
        if (first := _first_float(inputs)) is not None:
            layer.input_slot = slot_of(first) if first.requires_grad else None
            self._sample(layer, "input", first)
        return layer

    def leave(self, layer: Layer, inputs: Any, output: Any) -> None:
        del self._open[self._open.index(layer) :]
        self.finished.append(layer)
        if (first := _first_float(output)) is not None:
            self._sample(layer, "output", first)
            self.dtypes.add(first.dtype)
            self.activation_bytes += first.numel() * first.element_size()
            if first.grad_fn is not None:
                first.register_hook(unserializable_hook(partial(self._in_hook, layer, "output_gradient")))
                self.hook_tables.append(twins.gradient_hooks(first))
        self._note(("output", layer.name, layer.occurrence), tensors_in(output))
        if not self._open:
            self._note(("input",), tensors_in(inputs))
            for module, name in self.names.items():
                for attribute in vars(module).keys() - twins.MODULE_INTERNALS:
                    self._note(("attribute", name, attribute), tensors_in(vars(module)[attribute], 1))
        layer.end_node = next_node_number()

    def watch_input_gradients(self, edges: Iterable[Edge]) -> list[RemovableHandle]:
        """A hook on the input itself would also count the gradients from its other users."""
        users = defaultdict(list)
        for edge in edges:
            users[edge.slot].append(edge)
        handles = []
        for layer in self.finished:
            layer.samples.pop("input_gradient", None)
            layer.samples.pop("output_gradient", None)
            for edge in users.get(layer.input_slot, ()) if layer.input_slot else ():
                if layer.first_node <= node_number(edge.source) < layer.end_node:
                    handles.append(on_gradient(edge, partial(self._in_hook, layer, "input_gradient")))
        return handles

    def _note(self, prefix: TensorKey, tensors: Iterable[Tensor]) -> None:
        for position, tensor in enumerate(tensors):
            # After a view is changed in place, its gradient goes straight to the base.
            for kind, held in (("itself", tensor), ("base", twins.base_of(tensor))):
                if held is not None and held.grad_fn is not None:
                    key = (*prefix, position, kind)
                    if self._follows is None:
                        self.keys[slot_of(held)] = key  # The outermost module comes last, and wins.
                    else:
                        self.tensors[key] = get_gradient_edge(held), held

    def _sample_in_hook(self, layer: Layer, quantity: str, gradient: Tensor | None) -> None:
        try:
            if gradient is not None:
                self._sample(layer, quantity, gradient)
        except Exception as error:
            self.error = error

    def _sample(self, layer: Layer, quantity: str, tensor: Tensor) -> None:
        if tensor.is_nested or has_partial_sums(tensor):
            return
        with unobserved():
            values: Tensor | None = finished_values(tensor)
            if self._follows is not None and self._cut is not None and values is not None:
                real = self._follows.layers.get((layer.name, layer.occurrence))
                like = real.samples.get(quantity) if real else None
                values = self._cut(values, like.shape) if like else None
            if values is not None:
                earlier = layer.samples.get(quantity)
                layer.samples[quantity] = Sample(tuple(values.shape), sketch(values) + (earlier[1] if earlier else 0))


def on_gradient(edge: Edge, receive: Callable[[Tensor], None]) -> RemovableHandle:
    position = edge.position  # A hook that held the edge would hold its own node, and the graph would never be freed.

    def hook(gradients: tuple[Tensor | None, ...], _: Any) -> None:
        if (gradient := gradients[position]) is not None:
            receive(gradient)

    return edge.source.register_hook(hook)


def _first_float(value: Any) -> Tensor | None:
    return next((tensor for tensor in tensors_in(value, 1) if tensor.is_floating_point()), None)
