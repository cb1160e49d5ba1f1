"""Records how a rank's model works together with other ranks in the first step, which shows a split by hand."""

import math
import time
from collections import Counter

from torch import nn

from torchtitan_lite.core.records import ModelParallelRecord
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.step import BackwardPass, ModelCall, Step


class LayoutRecorder(Instrument):
    subject, writes = "the layout", (ModelParallelRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        context.layout = self
        self.record = ModelParallelRecord([], None)
        self.first_calls: dict[int, float] = {}
        """By a module's id, the time of its first call. Pipeline stages are first called in their order."""
        self._counts: Counter[tuple[int, ...]] = Counter()

    def first_call(self, model: nn.Module) -> float:
        """A script may call the model's `forward` itself, and then only the modules inside it are seen."""
        return min(self.first_calls.get(id(module), math.inf) for module in nn.Module.modules(model))

    def before_call(self, call: ModelCall) -> None:
        if self.context.steps_done or not call.has_gradients or not self.context.collectives:
            return
        if not self.first_calls:
            self.record.previous_stage = self.context.collectives.first_sender()
        self.first_calls.setdefault(id(call.model.module()), time.time())
        self._note_groups(is_inside=False)

    def after_call(self, call: ModelCall) -> None:
        self._note_groups(is_inside=True)

    def before_backward(self, backward: BackwardPass) -> None:
        self._note_groups(is_inside=False)

    def after_backward(self, backward: BackwardPass, returned: bool) -> None:
        self._note_groups(is_inside=True)

    def _note_groups(self, is_inside: bool) -> None:
        if not self.context.steps_done and self.context.collectives:
            before, self._counts = self._counts, self.context.collectives.by_members()
            used = [list(members) for members in self._counts - before if is_inside and members[1:]]
            self.record.groups += [members for members in used if members not in self.record.groups]

    def step_ended(self, step: Step) -> None:
        if step.number == 1 and (self.record.groups or self.record.previous_stage is not None):
            self.context.write(self.record)
