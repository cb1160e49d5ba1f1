"""Tests hand-written backward passes. The twin runs the same code, so its agreement says nothing about them.

Each `autograd.Function` is compared with autograd's own derivative of its `forward`, on the inputs that it really got.

The functions of torch, torchao and DeepSpeed are trusted, and so are custom operators. A function that communicates,
or that differs on purpose as a straight-through estimator does, cannot be confirmed, so its step does not pass.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchtitan_lite.compat import twins
from torchtitan_lite.compat.autograd import autograd_nodes
from torchtitan_lite.compat.tensors import finished_values
from torchtitan_lite.core.records import Reason
from torchtitan_lite.probe.hardware import generators
from torchtitan_lite.probe.replay.groups import TwinGroups
from torchtitan_lite.probe.replay.values import LIBRARIES, NotReplayable, coarsest, norm, tensors_in

_MOST_TESTS = 16
"""For one function, each with other shapes or settings."""
_STEP_FUNCTIONS = ("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn")


def is_hand_written(function: type) -> bool:
    return not function.__module__.startswith(LIBRARIES)


class FunctionTests:
    def __init__(self, groups: TwinGroups) -> None:
        self.untested: list[Reason] = []
        """Of the functions that were applied since this was last cleared."""
        self._groups = groups
        self._results: dict[type, dict[str, Reason | None]] = {}
        self._is_testing = False

    def watching(self) -> AbstractContextManager[None]:
        return twins.watched_functions(lambda function: not self._is_testing and is_hand_written(function), self._check)

    def _check(self, function: Any, args: Sequence[Any]) -> None:
        if not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return
        results, before = self._results.setdefault(function, {}), self._groups.collectives
        case = repr([arg.shape if isinstance(arg, Tensor) else arg for arg in args if _is_plain(arg)])
        if case not in results and len(results) < _MOST_TESTS:
            self._is_testing = True
            try:
                results[case] = _test(function, args)
            finally:
                self._is_testing = False
            if self._groups.collectives != before:
                results[case] = Reason("communicating_backward", (function.__name__,))
        for reason in filter(None, results.values()):
            if reason.code == "communicating_backward":  # What is right depends on what the other ranks hold.
                raise NotReplayable(reason.code, *reason.arguments)
            self.untested += [reason] if reason not in self.untested else []


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor | bool | int | str | None)


def _test(function: Any, args: Sequence[Any]) -> Reason | None:
    untested = Reason("custom_backward", (function.__name__,))
    if any(map(callable, args)):  # As for checkpointing, the function runs a part of the model.
        return untested
    try:
        inputs, outputs = _run(function.apply, args)
        generator = torch.Generator().manual_seed(0)
        used = [position for position, output in enumerate(outputs) if output.requires_grad]
        given = [torch.randn(outputs[i].shape, generator=generator, device="cpu").to(outputs[i]) for i in used]
        by_hand = _gradients(inputs, [outputs[position] for position in used], given)
        inputs, outputs = _run(twins.differentiable_forward(function), args)
        nodes = [type(node).__name__ for node in autograd_nodes(outputs)]
        expected = _gradients(inputs, [outputs[position] for position in used], given)
    except NotReplayable:
        raise
    except Exception:  # Such as a kernel that autograd cannot follow.
        return untested
    pairs = list(zip(by_hand, expected, strict=True))
    floor = 1e-3 * math.hypot(*map(norm, expected)) or 1e-30
    error = max(norm(ours - theirs) / max(norm(theirs), floor) for ours, theirs in pairs)
    if error <= max(1e-4, 8 * torch.finfo(coarsest({tensor.dtype for tensor in (*inputs, *outputs)})).eps):
        return None
    # Gradient reversal and straight-through estimators differ on purpose.
    only_changes_gradients = any(_are_equal(one, output) for one in inputs for output in outputs)
    passes_through = any(_are_equal(ours, gradient) for ours in by_hand for gradient in given)
    has_steps = any(name.startswith(_STEP_FUNCTIONS) for name in nodes) or not all(map(norm, expected))
    if only_changes_gradients or passes_through or has_steps or not math.isfinite(error):
        return untested
    return Reason("wrong_backward", (function.__name__, error))


def _run(call: Callable[..., Any], args: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs that need gradients, and the outputs. It leaves the arguments and the random state as they were."""
    leaves = [arg.detach().requires_grad_(arg.requires_grad) if isinstance(arg, Tensor) else arg for arg in args]
    states = [(generator, generator.get_state()) for generator in generators()]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = call(*(leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves))
    finally:
        for generator, state in states:
            generator.set_state(state)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad], list(tensors_in(outputs, 0))


def _gradients(inputs: list[Tensor], outputs: list[Tensor], given: list[Tensor]) -> list[Tensor]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = torch.autograd.grad(outputs, inputs, [one.clone() for one in given], materialize_grads=True)
    return list(map(finished_values, found))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.detach(), second.detach().to(first))
