"""Narrows one backward pass to the outputs of a question, and reads what reaches the inputs."""

import random
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_lite.compat.autograd import autograd_nodes, node_of
from torchtitan_lite.compat.tensors import finished_values, local_tensor
from torchtitan_lite.core.records import InfluenceRecord, Leak, LeakRule
from torchtitan_lite.probe.losses import Edge
from torchtitan_lite.probe.perturbation.questions import Question, breaks_rule, reaches


class PassHooks:
    def __init__(self, roots: list[Any]) -> None:
        self.nodes = dict.fromkeys(autograd_nodes(roots))
        self.edges = {edge for node in self.nodes for edge in node.next_functions}
        self.taps: list[tuple[Edge, str]] = []
        self._roots = [node for root in roots if (node := node_of(root)) is not None]
        self._question = Question([], None)
        self._gradients: dict[Edge, Tensor] = {}
        self._modules: dict[LeakRule, dict[int, str]] = defaultdict(dict)
        self._is_trace = False
        self._handles: list[Any] = []

    def silence(self, watched: Iterable[Edge] = (), but: Iterable[Any] = ()) -> None:
        self._handles += [root.register_prehook(_zeros) for root in set(self._roots).difference(but)]
        for edge in watched:
            self._hook(edge, partial(self._keep, edge))

    def ask(
        self, question: Question, anchor: Edge, taps: list[tuple[Edge, str]], rng: random.Random, traces: bool
    ) -> None:
        """With `traces`, a leak is removed wherever it shows, so that each module that leaks shows by itself."""
        self._question, self.taps, self._is_trace = question, taps, traces
        head = self._nodes_above(anchor[0])
        for node in head:
            leaves_head = [edge[0] not in head and edge != anchor for edge in node.next_functions]
            if any(leaves_head):  # As a router's loss does.
                self._handles.append(node.register_hook(partial(_zero_some, leaves_head)))
        self._hook(anchor, partial(self._narrow, rng))
        for order, (edge, module) in reversed(list(enumerate(taps))):
            if edge[0] not in head:
                self._hook(edge, partial(self._trace, order, module))
        self.silence([source.edge for source in question.sources], but=[*head, anchor[0]])

    def _nodes_above(self, target: Any) -> set[Any]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for following, _ in node.next_functions:
                consumers[following].append(node)
        found: set[Any] = set()
        pending = [target]
        while pending:
            new = set(consumers[pending.pop()]) - found
            found |= new
            pending += new
        return found

    def _hook(self, edge: Edge, change: Any) -> None:
        """`change` gets this rank's part of a copy of the edge's gradient, and may write to it."""

        def hook(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
            slot = edge[1]
            if gradients[slot] is None or gradients[slot].layout != torch.strided:
                return None
            copy = gradients[slot].clone(memory_format=torch.contiguous_format)
            change(finished_values(copy), local_tensor(copy).shape[:2] == copy.shape[:2])
            return *gradients[:slot], copy, *gradients[slot + 1 :]

        self._handles.append(edge[0].register_prehook(hook))

    def _narrow(self, rng: random.Random, gradient: Tensor, has_all_rows: bool) -> None:
        if has_all_rows:
            self._question.narrow(gradient, rng)

    def _keep(self, edge: Edge, gradient: Tensor, has_all_rows: bool) -> None:
        if has_all_rows and gradient.isfinite().all():
            self._gradients[edge] = gradient.clone()

    def _trace(self, order: int, module: str, gradient: Tensor, has_all_rows: bool) -> None:
        for region in [region for region in self._question.regions if has_all_rows and reaches(gradient, region)]:
            self._modules[region.rule][order] = module
            if self._is_trace:
                gradient[region.mask.to(gradient.device)] = 0

    def record(self, step: int, is_control: bool) -> InfluenceRecord:
        for handle in self._handles:
            handle.remove()
        question, gradients = self._question, self._gradients
        record = InfluenceRecord(step, is_control, self._is_trace, any(bool(g.any()) for g in gradients.values()))
        for region in question.regions:
            if (gradient := gradients.get(region.source.edge)) is not None and record.has_gradient:
                record.rules = sorted({*record.rules, region.rule})
                if not self._is_trace and breaks_rule(gradient, region):
                    record.leaks.append(Leak(region.rule, region.is_declared))
        # Without a trace, only the last module that leaks can be told from those that pass its leak on.
        record.modules = {rule: at[min(at) if self._is_trace else max(at)] for rule, at in self._modules.items()}
        record.padding_reaches_loss = question.padding_reaches_loss
        if question.prediction and (earlier := question.earlier) and earlier.source.edge in gradients:
            record.shift = question.prediction.shift
            record.reads_earlier_tokens = reaches(gradients[earlier.source.edge], earlier)
        return record


def _zeros(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return _zero_some([True] * len(gradients), gradients)


def _zero_some(which: list[bool], gradients: tuple[Any, ...], _outputs: Any = None) -> tuple[Any, ...]:
    pairs = zip(which, gradients, strict=True)
    return tuple(torch.zeros_like(one) if is_zeroed and one is not None else one for is_zeroed, one in pairs)
