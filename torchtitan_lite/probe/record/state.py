"""For tests of a resume: records hashes around each update, and finds the step that a job was restored from."""

import contextlib
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchtitan_lite.core.live import LiveFolder
from torchtitan_lite.core.records import ResumeRecord, StateRecord
from torchtitan_lite.probe.context import Instrument, Unreadable
from torchtitan_lite.probe.hardware import generators
from torchtitan_lite.probe.step import Update
from torchtitan_lite.probe.tensors import dense_values, hash_of

RESUMED = "resumed."
"""In the live folder, before the number of the test's steps that came before a rank's first."""


class StateRecorder(Instrument):
    subject, writes = "optimizer state", (StateRecord, ResumeRecord)
    setting = "record_state"

    _steps_before: int | None = None

    def before_update(self, update: Update) -> None:
        state = self._read(update, is_after=False)
        if self._steps_before is None:
            self._steps_before = self._find_restored_step(state) if self.context.folders.run > 1 else 0
        self.context.write(replace(state, step=self._steps_before + state.step))

    def after_update(self, update: Update) -> None:
        state = self._read(update, is_after=True)
        on_cpu, *on_gpus = generators()
        used = [on_cpu, *(generator for generator in on_gpus if generator.get_offset())]  # Nobody saves the others.
        state.other["random_state"] = hash_of(torch.cat([generator.get_state() for generator in used]))
        if self.context.tracker and (scalers := [scaler.state_dict() for scaler in self.context.tracker.scalers]):
            state.other["loss_scale"] = zlib.crc32(repr(scalers).encode())
        self.context.write(replace(state, step=(self._steps_before or 0) + state.step))

    def _read(self, update: Update, is_after: bool) -> StateRecord:
        tracked, weights = self.context.parameters.track(update.parameters), 0
        for entry in tracked:
            with contextlib.suppress(Unreadable):  # The weight recorder reports it.
                weights = zlib.crc32(str(hash_of(entry.values())).encode(), weights)
        by_key: Counter[str] = Counter()
        for position, tensor in enumerate(update.parameters):
            for key, value in update.optimizer.state.get(tensor, {}).items():
                by_key[str(key)] += (2 * position + 1) * _hash_of_state(value)
        optimizer = {key: total % 2**32 for key, total in by_key.items() if total}
        return StateRecord(self.context.step.number, is_after, tracked[0].name if tracked else "", weights, optimizer)

    def _find_restored_step(self, state: StateRecord) -> int:
        """The rank has to know it, since `max_steps` counts the earlier jobs' steps too."""
        earlier = list(self._states_of_previous_job())
        same_weights = [
            old for old in earlier if (old.first_parameter, old.weights) == (state.first_parameter, state.weights)
        ]
        # A step at a learning rate of 0 leaves the weights as they were, but not the optimizer's state.
        best = max(
            same_weights,
            key=lambda old: (old.optimizer == state.optimizer, old.steps_done == 0, old.steps_done),
            default=None,
        )
        steps_before = best.steps_done if best else max((old.steps_done for old in earlier), default=0)
        with_optimizer = [old.steps_done for old in earlier if old.optimizer == state.optimizer]
        has_optimizer = bool(state.optimizer) and min(with_optimizer, default=0) > 0
        self.context.write(ResumeRecord(best.steps_done if best else None, has_optimizer))
        LiveFolder(self.context.folders).write(f"{RESUMED}{steps_before}")
        return steps_before

    def _states_of_previous_job(self) -> Iterator[StateRecord]:
        folders = self.context.folders
        path = replace(folders, run=folders.run - 1).record_file(self.context.rank)
        with contextlib.suppress(FileNotFoundError), path.open(encoding="utf-8") as lines:
            for fields in map(json.loads, lines):
                if fields.pop("kind") == StateRecord.kind:
                    del fields["time"]
                    yield StateRecord(**fields)


def _hash_of_state(value: Any) -> int:
    """0 for zeros, so that state which is allocated early equals state which is absent."""
    if isinstance(value, torch.Tensor):
        if value.dim() or value.is_complex():
            return hash_of(value)
        with contextlib.suppress(Unreadable):
            value = float(dense_values(value).detach())  # Loading may change a step counter's type.
    return zlib.crc32(repr(float(value)).encode()) if isinstance(value, int | float) and value else 0
