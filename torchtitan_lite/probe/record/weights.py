"""Records each step's loss and learning rates, and the fingerprints of its gradients and weights."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from torchtitan_lite.compat.tensors import is_dtensor
from torchtitan_lite.core.fingerprints import Floats, pack
from torchtitan_lite.core.records import BuffersRecord, ParameterTable, StepRecord
from torchtitan_lite.probe import tensors
from torchtitan_lite.probe.context import Instrument, ProbeContext, Unreadable
from torchtitan_lite.probe.masters import stale_share
from torchtitan_lite.probe.model import TrackedParameter
from torchtitan_lite.probe.record.buffers import BufferReader
from torchtitan_lite.probe.step import BackwardPass, Clipping, Step, Update

Rows = dict[int, Any]
"""By parameter number."""
_DTYPES = {"checksums": "<u4", "checksums_before": "<u4", "model_weights": "<f8"}


class WeightRecorder(Instrument):
    subject, writes = "steps", (StepRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._registry = context.parameters
        self._buffers = BufferReader(context)
        self._tables: dict[str, Rows] = defaultdict(dict)
        """Of the open step, by the record's field."""
        self._unclipped: Rows = {}
        self._started: set[int] = set()
        self._last_hashes: Rows = {}
        self._masks: set[int] = set()
        """The parameters that started with infinite or huge values."""

    def before_backward(self, backward: BackwardPass) -> None:
        self._unclipped.clear()

    def update_skipped(self) -> None:
        self._unclipped.clear()

    def before_clip(self, clipping: Clipping) -> None:
        held = self._registry.held_ids()
        tracked = self._registry.track([p for p in clipping.parameters if id(p) in held and p.grad is not None])
        rows = self._read_gradients([entry for entry in tracked if entry.number not in self._unclipped])
        self._unclipped |= {number: row / clipping.loss_scale for number, row in rows.items()}

    def before_update(self, update: Update) -> None:
        tracked = self._registry.track(update.parameters)
        self._record_changed_weights(tracked)
        rows = self._read([e for e in tracked + self._registry.frozen if e.number not in self._started], self._weights)
        self._tables["starting_weights"] |= {number: row for number, (row, _) in rows.items()}
        self._started.update(rows)
        self._record_gradients("gradients", tracked, update.gradient_scale)
        is_first = update is self.context.step.updates[0]
        for entry in [*tracked, *(self._registry.without_master if is_first else ())]:
            if entry.source == "master":
                with suppress(Unreadable):  # A script may free the model's weights between passes.
                    self._tables["model_weights"][entry.number] = _model_weights(entry)

    def after_update(self, update: Update) -> None:
        tracked = self._registry.track(update.parameters)
        self._record_weights(tracked)
        if update.communicated:
            self._record_gradients("gradients_after_update", tracked, update.gradient_scale)

    def step_ended(self, step: Step) -> None:
        with self.guard():  # The step is still counted when reading fails.
            self._record_weights(self._registry.frozen)
            step.loss = self._loss(step)
        with self.context.guard("buffers", [BuffersRecord]):
            self._tables["buffer_values"] = self._buffers.rows()
        tables, self._tables = self._tables, defaultdict(dict)
        floats = "<f8" if self.context.settings.controls.float64 else "<f4"
        packed = {name: _table(rows, _DTYPES.get(name, floats)) for name, rows in tables.items() if rows}
        cpu_seconds = round(time.process_time() + sum(os.times()[2:4]), 4)
        in_backward = any(update.in_backward for update in step.updates)
        self.context.write(StepRecord(step.number, cpu_seconds, step.loss, step.rates, in_backward, **packed))

    def _loss(self, step: Step) -> float | None:
        losses, gradients = step.losses, self._tables["gradients"].values()
        if not all(map(math.isfinite, losses)) and all(math.isfinite(row[0]) for row in gradients):
            # The script threw away the gradients of a bad batch, and of the passes before it.
            losses = list(takewhile(math.isfinite, reversed(losses))) or losses
        return sum(losses) if losses else None

    def _read(self, tracked: list[TrackedParameter], read: Callable[[list[TrackedParameter]], Iterable[Any]]) -> Rows:
        def report(entry: TrackedParameter, error: Unreadable) -> None:
            self.context.not_recorded(entry.name, self.writes, error.reason, error.detail)

        return {entry.number: result for entry, result in tensors.read_each(tracked, read, report)}

    @torch.no_grad()
    def _read_gradients(
        self, tracked: list[TrackedParameter], summary: Callable[..., Floats] = tensors.fingerprints
    ) -> Rows:
        return self._read(tracked, lambda some: summary([e.gradient() for e in some], [e.shard for e in some]))

    def _weights(self, tracked: list[TrackedParameter]) -> Iterable[tuple[Floats, int]]:
        rows, hashes = tensors.fingerprints_and_hashes([e.values() for e in tracked], [e.shard for e in tracked])
        for position in np.flatnonzero(~(rows[:, 0] < tensors.MASK_VALUE)):
            entry = tracked[position]
            if entry.number not in self._started:
                self._masks.add(entry.number)
            if entry.number in self._masks:
                row, nans, _ = tensors.mask_fingerprint(entry.values(), entry.shard)
                rows[position] = math.nan if nans and entry.tensor.requires_grad else row
        return zip(rows, hashes, strict=True)

    def _record_changed_weights(self, tracked: list[TrackedParameter]) -> None:
        """The smallest parameter stands for all, since a script that averages its weights changes each of them."""
        known = [entry for entry in tracked if entry.number in self._last_hashes and entry.tensor.grad is not None]
        smallest = self._read(sorted(known, key=lambda entry: entry.shard.size)[:1], _hashes)
        if any(found != self._last_hashes[number] for number, found in smallest.items()):
            self._tables["checksums_before"] |= self._read(tracked, _hashes)

    def _record_gradients(self, table: str, tracked: list[TrackedParameter], scale: float) -> None:
        with_gradient = [entry for entry in tracked if tensors.stored_gradient(entry.tensor) is not None]
        clipped = [entry for entry in with_gradient if entry.number in self._unclipped]
        found = self._read_gradients([entry for entry in with_gradient if entry.number not in self._unclipped])
        found |= {entry.number: self._unclipped.pop(entry.number) for entry in clipped}
        norms = self._read_gradients(clipped, tensors.norms)
        self._tables[table] |= found if scale == 1 else {number: row / scale for number, row in found.items()}
        self._tables["clipped_norms"] |= {number: norm / scale for number, norm in norms.items()}

    def _record_weights(self, tracked: list[TrackedParameter]) -> None:
        for number, (row, found) in self._read(tracked, self._weights).items():
            self._tables["weights"][number] = row
            self._tables["checksums"][number] = self._last_hashes[number] = found


def _model_weights(entry: TrackedParameter) -> tuple[int, float]:
    """It is read before an update, since a script may gather the last one's result as late as the forward pass."""
    values = tensors.dense_values(entry.in_model)
    stale = stale_share(entry.values(), entry.master.of_parameter(values)) if entry.master and not entry.piece else 0.0
    return 0 if is_dtensor(entry.in_model) else tensors.hash_of(values), stale


def _hashes(tracked: list[TrackedParameter]) -> list[int]:
    return [tensors.hash_of(entry.values()) for entry in tracked]


def _table(rows: Mapping[int, Any], dtype: str) -> ParameterTable:
    numbers = sorted(rows)
    values = np.array([rows[number] for number in numbers]).reshape(len(numbers), -1)
    listed = None if numbers[-1] == len(numbers) - 1 else numbers
    return ParameterTable(listed, values.shape[1], pack(values, dtype), dtype)
