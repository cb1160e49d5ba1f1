"""Records whether a training loop went on after its last update, because a scaler or a guard skipped every step."""

import math
import sys
import traceback
from collections import Counter
from typing import Any

from torchtitan_lite.compat.tensors import local_tensor
from torchtitan_lite.core.records import SkippedStepsRecord
from torchtitan_lite.probe.context import ProbeContext
from torchtitan_lite.probe.loop_events import LoopEvents


class SkipWatcher:
    """A pass belongs to the training loop if it has the call stack of passes that led to the last updates.

    So a backward pass after training, as for a saliency map, is not taken for a skipped step.
    """

    def __init__(self, context: ProbeContext, events: LoopEvents) -> None:
        self._context = context
        self._events = events
        self._passes: Counter[int] = Counter()
        """Since the last step, by call stack."""
        self._most_in_a_step: Counter[int] = Counter()
        self._recent_stacks: list[set[int]] = []
        self._scaler_skips = 0
        # A guard on the loss skips the backward pass too.
        context.forward_listeners.append(self.count_pass)
        context.backward_listeners.append(self.count_pass)
        context.skipped_step_listeners.append(self._scaler_skipped)
        context.step_listeners.append(self._step_finished)
        context.exit_listeners.append(self._write)

    def count_pass(self, *_: Any) -> None:
        stack = traceback.walk_stack(sys._getframe())
        self._passes[hash(tuple((id(frame.f_code), line) for frame, line in stack))] += 1

    def _scaler_skipped(self) -> None:
        self._scaler_skips += 1
        self._passes.clear()

    def _step_finished(self, step: int) -> None:
        self._recent_stacks = [*self._recent_stacks[-1:], set(self._passes)]
        self._most_in_a_step |= self._passes
        self._passes, self._scaler_skips = Counter(), 0

    def _write(self) -> None:
        in_loop = set.intersection(*self._recent_stacks) if self._recent_stacks else set()
        by_guard = max((self._passes[stack] // self._most_in_a_step[stack] for stack in in_loop), default=0)
        if self._scaler_skips or by_guard:
            loss = self._events.last_loss
            is_finite = loss is None or math.isfinite(abs(local_tensor(loss).item()))
            self._context.write(SkippedStepsRecord(self._context.steps_done, self._scaler_skips, by_guard, is_finite))
