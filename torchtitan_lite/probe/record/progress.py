"""Records training that leads to no step: updates that are skipped until the end, and weights updated by hand."""

import math
from collections import Counter
from typing import Any

from torchtitan_lite.compat.autograd import autograd_nodes, leaf_of
from torchtitan_lite.core.records import SkippedStepsRecord, UnfollowedRecord
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.step import BackwardPass, ModelCall, Step
from torchtitan_lite.probe.tensors import hash_of

# Loading a checkpoint after a trial pass changes the weights too, but not again and again.
_FEWEST_HAND_UPDATES = 3


class SkipRecorder(Instrument):
    """A pass belongs to the training loop if it has the call site of passes that led to the last updates.

    So a backward pass after training, as for a saliency map, is not taken for a skipped step.
    """

    subject, writes = "skipped steps", (SkippedStepsRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._passes: Counter[tuple[str, int]] = Counter()
        """Forward and backward, since the last step, by call site."""
        self._most_in_a_step: Counter[tuple[str, int]] = Counter()
        self._recent_sites: list[set[tuple[str, int]]] = []
        self._scaler_skips = 0
        self._last_pass: BackwardPass | None = None
        self._error = ""

    def before_call(self, call: ModelCall) -> None:
        """A guard on the loss, or an exception, skips the backward pass too."""
        if call.has_gradients and call.model.is_trainable:
            self._passes["forward", call.site] += 1

    def call_raised(self, call: ModelCall, error: BaseException) -> None:
        self._error = type(error).__name__

    def before_backward(self, backward: BackwardPass) -> None:
        self._passes["backward", backward.site] += 1
        self._last_pass = backward

    def update_skipped(self) -> None:
        self._scaler_skips += 1
        self._passes.clear()

    def step_ended(self, step: Step) -> None:
        self._recent_sites = [*self._recent_sites[-1:], set(self._passes)]
        self._most_in_a_step |= self._passes
        self._passes, self._scaler_skips, self._error = Counter(), 0, ""

    def finish(self) -> None:
        in_loop = set.intersection(*self._recent_sites) if self._recent_sites else set()
        by_script = max((self._passes[site] // self._most_in_a_step[site] for site in in_loop), default=0)
        if self._scaler_skips or by_script:
            is_finite = math.isfinite((self._last_pass and self._last_pass.loss) or 0)
            done = self.context.steps_done
            self.context.write(SkippedStepsRecord(done, self._scaler_skips, by_script, is_finite, self._error))


class HandUpdateRecorder(Instrument):
    """Notices a script that updates its weights without a `torch.optim.Optimizer`, by watching the smallest one."""

    subject, writes = "updates by hand", (UnfollowedRecord,)

    _weight: Any = None
    _hash: int | None = None
    _passes = _updates = 0

    def before_backward(self, backward: BackwardPass) -> None:
        if self.context.steps_done:
            return
        if not self._passes:
            leaves = map(leaf_of, autograd_nodes(root for root, _ in backward.roots))
            self._weight = min((leaf for leaf in leaves if leaf is not None), key=lambda w: w.numel(), default=None)
        self._passes += 1
        self._count_update()
        if self._updates >= max(self.context.settings.controls.stop or 0, _FEWEST_HAND_UPDATES):
            self.context.stop()

    def _count_update(self) -> None:
        if self._weight is not None and (found := hash_of(self._weight)):  # FSDP frees a gathered weight.
            self._updates += self._hash not in (None, found)
            self._hash = found

    def step_ended(self, step: Step) -> None:
        self._weight, self._passes = None, 0

    def finish(self) -> None:
        self._count_update()
        if self._passes and (self._updates or not self.context.parameters.optimizers):
            self.context.write(UnfollowedRecord("hand_update", 1))
