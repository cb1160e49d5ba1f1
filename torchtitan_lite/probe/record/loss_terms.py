"""Records the terms of the loss, which tell a wrong average from a loss that is local on purpose."""

import weakref
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_lite.compat import function_modes
from torchtitan_lite.compat.autograd import in_backward
from torchtitan_lite.compat.c10d import functional_gathers
from torchtitan_lite.compat.function_modes import Handler, Handlers
from torchtitan_lite.compat.tensors import is_being_traced, plain_arithmetic
from torchtitan_lite.core.records import LossRecord, LossTerm
from torchtitan_lite.probe.calls import calling_place
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.samples import InputCopy, copy_input, fingerprint_input, tensors_in
from torchtitan_lite.probe.step import BackwardPass, Step

LOSS_FUNCTIONS = (
    *(F.cross_entropy, F.nll_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
)
_REDUCTIONS = (torch.sum, torch.mean, Tensor.sum, Tensor.mean)
_MOST_TERMS = 1024


class LossRecorder(Instrument):
    subject, writes, setting = "the loss's terms", (LossRecord,), "controls.tape"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._terms: list[LossTerm] = []
        self._targets: dict[str, list[InputCopy]] = defaultdict(list)
        self._gathered: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """By id: what came from other ranks since the last backward pass, and what was computed from it."""
        self._gathered_at: str | None = None
        handlers: dict[Any, Handler] = dict.fromkeys(_REDUCTIONS, self._reduction)
        handlers |= dict.fromkeys(functional_gathers(), self._functional_gather)
        self._mode = Handlers(handlers | dict.fromkeys(LOSS_FUNCTIONS, self._loss_function))
        function_modes.keep_on(self._mode)

    def _is_term(self, result: Any, source: Any) -> bool:
        is_scalar = type(result) is Tensor and result.requires_grad and not result.dim() and not result.is_meta
        return is_scalar and type(source) is Tensor and source.numel() > 1 and not is_being_traced()

    def _reduction(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        result = self._follow_gathered(original, *args, **kwargs)
        if args and self._is_term(result, args[0]):
            self._watch(result, args[0], None)
        return result

    def _loss_function(self, original: Original, input: Tensor, target: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._follow_gathered(original, input, target, *args, **kwargs)
        if self._is_term(result, input) and type(target) is Tensor:
            with torch.no_grad():
                elements = original(input, target, *args, **{**kwargs, "reduction": "none"})
            self._watch(result, elements, _classes(target, kwargs) if "ignore_index" in kwargs else target)
        return result

    def _watch(self, result: Tensor, elements: Tensor, targets: Tensor | None) -> None:
        """The term counts once a backward pass reaches it."""
        with self.guard():
            with plain_arithmetic():
                values = elements.detach().double()
                total, squares, value = float(values.sum()), float(values.square().sum()), float(result)
            copy = copy_input(targets) if targets is not None and not targets.requires_grad else None
            term = LossTerm(calling_place()[0], total, squares, value / total if total else 0.0)
            result.register_hook(partial(self._reached, term, copy))

    def _reached(self, term: LossTerm, targets: InputCopy | None, gradient: Tensor | None) -> None:
        if gradient is not None and len(self._terms) < _MOST_TERMS and not self.context.is_muted:
            with self.guard(), plain_arithmetic():
                self._terms.append(LossTerm(term.place, term.total, term.squares, term.weight * float(gradient)))
                self._targets[term.place] += [targets] if targets else []

    def on_gather(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._note_gathered([*args, *kwargs.values()][:1])
        return original(*args, **kwargs)

    def _functional_gather(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._note_gathered(result := original(*args, **kwargs))
        return result

    def _note_gathered(self, outputs: Any) -> None:
        """Features have rows. Sharded weights are gathered flat."""
        if not torch.compiler.is_compiling() and not in_backward():
            for _, tensor in tensors_in(outputs):
                if tensor.dim() > 1 and tensor.is_floating_point():
                    self._mode.otherwise = self._follow_gathered
                    self._follow(tensor)

    def _follow(self, tensor: Tensor) -> None:
        if tensor.grad_fn is None:
            self._gathered[id(tensor)] = tensor
        else:
            tensor.register_hook(partial(self._reached_gathered, calling_place()[0]))

    def _follow_gathered(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._gathered and any(id(tensor) in self._gathered for _, tensor in tensors_in(args)):
            for _, tensor in tensors_in(result):
                self._follow(tensor)
        return result

    def _reached_gathered(self, place: str, gradient: Tensor) -> None:
        self._gathered_at = self._gathered_at or place

    def before_backward(self, backward: BackwardPass) -> None:
        self._gathered.clear()
        self._mode.otherwise = None

    def update_skipped(self) -> None:
        self._terms, self._targets, self._gathered_at = [], defaultdict(list), None

    warm_up_discarded = update_skipped

    def step_ended(self, step: Step) -> None:
        targets = [fingerprint_input(place, copies) for place, copies in self._targets.items() if copies]
        self.context.write(LossRecord(step.number, self._terms, targets, self._gathered_at))
        self.update_skipped()


def _classes(target: Tensor, options: dict[str, Any]) -> Tensor | None:
    """As one row each. None for the positions of a contrastive loss's pairs, which depend on the batch's size."""
    if target.is_floating_point():
        return target
    with plain_arithmetic():
        flat = target.reshape(-1)
        return None if len(flat) > 1 and bool((flat.diff() == 1).all()) else flat[flat != options["ignore_index"]]
