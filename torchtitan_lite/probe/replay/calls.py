"""Records the real model's calls, and finds the gradients that enter each of them in a backward pass.

The loss function is never needed. Every edge of autograd's graph that leads from outside a call into it is watched,
so a loss may use the outputs, an attribute or a submodule's output. An edge from outside straight to a parameter, as
a weight penalty has, is not replayed: its real gradient is added to the twin's.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchtitan_lite.compat import twins
from torchtitan_lite.compat.autograd import implied_gradient, leaf_of, next_node_number, node_number
from torchtitan_lite.compat.flat_parameters import is_sharded_leaf
from torchtitan_lite.compat.tensors import finished_values, hidden_from_dynamo, holds_no_values, is_dtensor, unobserved
from torchtitan_lite.compat.training_loop import data_parallel_wrapper
from torchtitan_lite.probe.names import named_buffers
from torchtitan_lite.probe.replay.ambient import AmbientState
from torchtitan_lite.probe.replay.copies import Copier, script_hooks, snapshot_tensor
from torchtitan_lite.probe.replay.functions import is_hand_written
from torchtitan_lite.probe.replay.traces import Edge, GradientSlot, TensorKey, Trace, edges_below, on_gradient, slot_at
from torchtitan_lite.probe.replay.values import NotReplayable, Slots
from torchtitan_lite.probe.tensors import hash_of


def refuse_unsupported(module: nn.Module) -> None:
    if isinstance(module, nn.DataParallel):
        raise NotReplayable("data_parallel")


class Call:
    """One call of an outermost module, with a copy of everything that it started from except the weights."""

    def __init__(self, module: nn.Module, inputs: Any, fsdp: dict[int, twins.ShardedParameter], slots: Slots) -> None:
        self.module = module
        self.local_uses: dict[int, Tensor] = {}
        """By parameter id: the DTensors on which the model's own code called `to_local()`."""
        self.parameters: dict[int, Tensor] = {}
        """By id: the tensors that the optimizer updates, and frozen ones."""
        self.held_bytes = 0
        self.trace = Trace(module)
        for submodule in self.trace.names:
            refuse_unsupported(submodule)
        copier = Copier(partial(self._note_parameter, fsdp), self._hold, slots)
        with unobserved():
            self.snapshot = copier.copy((module, inputs))
            self.ambient = AmbientState(map(type, self.trace.names))
        self.script_hooks = [*copier.script_hooks, *script_hooks(twins.global_call_hooks())]
        self.nodes = range(next_node_number(), 0)
        self.is_random = False
        self.buffers: dict[str, Tensor] = {}
        """After the call."""
        self._hashes: list[int] = []

    def finish(self) -> None:
        self.nodes = range(self.nodes.start, next_node_number())
        with unobserved():
            self.is_random = self.ambient.torch_drew_since()
            self._hashes = list(map(hash_of, self.parameters.values()))
            # DDP overwrites the buffers with rank 0's as its call begins.
            if not any(data_parallel_wrapper(type(module)) == "ddp" for module in self.trace.names):
                self.buffers = {name: self._hold(buffer) for name, buffer in buffers_of(self.trace).items()}

    def require_same_weights(self, kept: dict[int, Tensor]) -> None:
        if self._hashes != [hash_of(kept.get(key, parameter)) for key, parameter in self.parameters.items()]:
            raise NotReplayable("weights_changed")

    def _note_parameter(self, fsdp: dict[int, twins.ShardedParameter], tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            if tensor.requires_grad:
                raise NotReplayable("lazy_module")
            return tensor
        if holds_no_values(tensor):
            raise NotReplayable("meta_weights")
        parameter = twins.describe_parameter(tensor, fsdp).parameter
        self.parameters[id(parameter)] = parameter
        return parameter

    def _hold(self, tensor: Tensor) -> Tensor:
        local = finished_values(tensor)
        self.held_bytes += local.numel() * local.element_size()
        return snapshot_tensor(tensor)


def buffers_of(trace: Trace) -> dict[str, Tensor]:
    buffers = named_buffers(next(iter(trace.names)))
    return {name: b for name, b in buffers if not is_dtensor(b) and b.layout == torch.strided and not b.is_complex()}


class PassWatcher:
    """Watches one real backward pass, from when it is created until `close`."""

    def __init__(
        self,
        roots: Sequence[tuple[Tensor | GradientEdge, Tensor | None]],
        calls: Sequence[Call],
        fsdp: dict[int, twins.ShardedParameter],
    ) -> None:
        self.entering: dict[Call, dict[TensorKey, Tensor]] = defaultdict(dict)
        """The calls that this pass reaches, with the gradients that entered them."""
        self.direct: dict[int, Tensor] = {}
        """By parameter id, the gradients that passed through no call."""
        self.parameters: dict[int, Tensor] = {}
        """Every leaf that the pass reaches."""
        self.compiled: set[Call] = set()
        self.outside_functions: set[str] = set()
        """Those with a hand-written backward pass that lie outside every call, as in a loss."""
        self.error: Exception | None = None
        self._calls, self._fsdp = calls, fsdp
        self._starts = [call.nodes.start for call in calls]
        self._handles: list[Any] = []
        starts = [root if isinstance(root, GradientEdge) else get_gradient_edge(root) for root, _ in roots]
        edges = list(edges_below(starts))
        receive = hidden_from_dynamo(self._receive)
        crossings = [(edge, sink) for edge in edges if (sink := self._sink_of_edge(edge))]
        for (root, gradient), start in zip(roots, starts, strict=True):
            if sink := self._sink(None, start.node, slot_at(start.node, start.output_nr)):
                if gradient is None:
                    gradient = torch.ones_like(root) if isinstance(root, Tensor) else implied_gradient(root)
                self._receive(*sink, gradient)
        self._handles += [on_gradient(edge, partial(receive, *sink)) for edge, sink in crossings]
        for call in self.entering:
            self._handles += call.trace.watch_input_gradients(edges)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def call_of(self, node: Any) -> Call | None:
        number = node_number(node)
        position = bisect_right(self._starts, number) - 1
        return self._calls[position] if position >= 0 and number in self._calls[position].nodes else None

    def _sink_of_edge(self, edge: Edge) -> tuple[dict[Any, Tensor], Any] | None:
        source = self.call_of(edge.source)
        if source is not None and type(edge.source).__name__ == "CompiledFunctionBackward":
            self.compiled.add(source)
        if source is None and (function := twins.function_of(edge.source)) and is_hand_written(function):
            self.outside_functions.add(function.__name__)
        if _cast_parameter(edge.source) is not None and not self._is_exit(edge.source):
            return None  # The edges into the cast have been counted.
        return self._sink(source, edge.target, edge.slot)

    def _sink(self, source: Call | None, node: Any, slot: GradientSlot) -> tuple[dict[Any, Tensor], Any] | None:
        """The table and key under which a gradient is collected. None if it stays inside a call, or outside all."""
        leaf = leaf_of(node)
        if leaf is None and not self._is_exit(node):
            leaf = _cast_parameter(node)  # Autocast shares one cast of a weight between calls.
        if leaf is not None and is_sharded_leaf(leaf):
            if source is None:
                raise NotReplayable("sharded_in_loss")
            return None
        if leaf is not None:
            parameter = twins.describe_parameter(leaf, self._fsdp).parameter
            self.parameters[id(parameter)] = parameter
            is_direct = source is None or id(parameter) not in source.parameters
            return (self.direct, id(parameter)) if is_direct and isinstance(parameter, nn.Parameter) else None
        target = self.call_of(node)
        if target is None or target is source:
            return None
        if slot not in target.trace.keys:
            raise NotReplayable("inner_tensor", type(target.module).__name__)
        return self.entering[target], target.trace.keys[slot]

    def _is_exit(self, node: Any) -> bool:
        call = self.call_of(node)
        return call is not None and (node_number(node), 0) in call.trace.keys

    def _receive(self, table: dict[Any, Tensor], key: Any, gradient: Tensor) -> None:
        try:
            with unobserved():
                gradient = snapshot_tensor(gradient).detach()
                if key in table:
                    # Autograd adds in the same dtype, except for the casts of one weight.
                    gradient = table[key] + (gradient.float() if table is self.direct else gradient)
                table[key] = gradient
        except Exception as error:
            self.error = error


def _cast_parameter(node: Any) -> Tensor | None:
    if type(node).__name__ != "ToCopyBackward0":
        return None
    leaf = leaf_of(node.next_functions[0][0])
    return leaf if isinstance(leaf, nn.Parameter) else None
