"""Records each optimizer step: loss, learning rates, and fingerprints of gradients and weights.

A step ends when every optimizer has updated once. If one of them skips a step, the step ends when another
updates for the second time, and only those that updated are expected from then on.
"""

import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch.optim import Optimizer

from torchtitan_lite.compat.compiler import span_if_profiling
from torchtitan_lite.compat.tensors import hidden_from_dynamo, in_backward, is_capturing, local_tensor
from torchtitan_lite.compat.training_loop import runs_custom_code
from torchtitan_lite.core.callables import load_callable, short_name
from torchtitan_lite.core.fingerprints import Floats, pack
from torchtitan_lite.core.records import PROBE_SPAN, MetricsRecord, OptimizerRecord, ParameterTable, StepRecord
from torchtitan_lite.probe import api, liveness
from torchtitan_lite.probe.buffers import BufferRecorder
from torchtitan_lite.probe.context import Clipping, ProbeContext
from torchtitan_lite.probe.effects import EffectWatcher
from torchtitan_lite.probe.fingerprints import MASK_VALUE, Fingerprinter, Shard, checksums, dense_values, read_each
from torchtitan_lite.probe.loop_events import SUBJECT, LoopEvents, learning_rates
from torchtitan_lite.probe.parameters import ParameterRegistry, TrackedParameter, parameters_of
from torchtitan_lite.probe.skipped_steps import SkipWatcher


def record_steps(context: ProbeContext) -> None:
    fingerprinter, events = Fingerprinter(), LoopEvents(context)
    context.parameters = ParameterRegistry(context, fingerprinter)
    # First, so that other instruments' listeners find the new optimizer's models in the registry.
    context.optimizer_listeners.insert(0, context.parameters.optimizer_created)
    StepRecorder(context, events, fingerprinter).install()
    EffectWatcher(context).install()
    SkipWatcher(context, events)
    events.install()


@dataclass
class OpenStep:
    """Tables are keyed by parameter number."""

    updates: list[tuple[Optimizer, list[torch.Tensor]]] = field(default_factory=list)
    updated_ids: set[int] = field(default_factory=set)
    losses: list[torch.Tensor] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    in_backward: bool = False
    starting_weights: dict[int, Floats] = field(default_factory=dict)
    gradients: dict[int, Floats] = field(default_factory=dict)
    gradients_after_update: dict[int, Floats] = field(default_factory=dict)
    clipped_norms: dict[int, Floats] = field(default_factory=dict)
    weights: dict[int, Floats] = field(default_factory=dict)
    checksums: dict[int, Any] = field(default_factory=dict)
    checksums_before: dict[int, Any] = field(default_factory=dict)

    def loss(self) -> float | None:
        losses = [float(loss) for loss in self.losses]
        if not all(map(math.isfinite, losses)) and all(math.isfinite(row[0]) for row in self.gradients.values()):
            # The script threw away the gradients of a bad batch, and of the passes before it.
            losses = list(takewhile(math.isfinite, reversed(losses))) or losses
        return sum(losses) if losses else None


class StepRecorder:
    """Values are read under the guard, so that steps are still counted when reading fails."""

    def __init__(self, context: ProbeContext, events: LoopEvents, fingerprinter: Fingerprinter) -> None:
        self._context = context
        self._events = events
        self._fingerprinter = fingerprinter
        self._registry = context.parameters
        self._buffers = BufferRecorder(context, fingerprinter)
        self._hooks = UserHooks(context.settings.hooks)
        self._step = OpenStep()
        self._expected_ids: set[int] | None = None
        self._started: set[int] = set()
        self._checksums: dict[int, int] = {}
        """After each parameter's last update."""
        self._masks: set[int] = set()
        """The parameters that started with infinite or huge values."""
        self._described: set[type] = set()
        self._losses: list[torch.Tensor] = []
        self._unclipped: dict[int, Floats] = {}
        self._collectives_before_update: int | None = None
        self._reported: tuple[int, set[str]] = (0, set())

    def install(self) -> None:
        context, events = self._context, self._events
        context.backward_listeners.append(self.backward_started)
        events.loss_listeners.append(self.add_loss)
        context.skipped_step_listeners.append(self.discard_pending)
        # First, so that other instruments' listeners find these parameters in the registry.
        context.before_clip_listeners.insert(0, self.before_clipping)
        context.before_update_listeners.insert(0, self.before_update)
        context.after_update_listeners.insert(0, self.after_update)
        events.failed_update_listeners.append(self.abandon_update)
        events.update_done_listeners.append(self.close_step_if_complete)
        context.exit_listeners.append(self.close_step)
        api.metrics_sink = hidden_from_dynamo(self.log_metrics)

    def backward_started(self, roots: list[torch.Tensor]) -> None:
        self._unclipped.clear()

    def add_loss(self, loss: torch.Tensor) -> None:
        self._losses.append(loss)

    def discard_pending(self) -> None:
        self._losses.clear()
        self._unclipped.clear()

    def abandon_update(self) -> None:
        self._step.updates.pop()
        if not self._step.updates:
            self._step = OpenStep(starting_weights=self._step.starting_weights)

    @torch.no_grad()
    def before_clipping(self, clipping: Clipping) -> None:
        held = self._registry.held_ids()
        tracked = self._registry.track([p for p in clipping.parameters if id(p) in held and p.grad is not None])
        rows = self._gradient_rows([entry for entry in tracked if entry.number not in self._unclipped])
        self._unclipped |= {number: row / clipping.loss_scale for number, row in rows.items()}

    @torch.no_grad()
    def before_update(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        # DeepSpeed steps one optimizer several times in a step, each time with other tensors.
        is_known = any(optimizer is known for known, _ in self._step.updates)
        if is_known and not self._step.updated_ids.isdisjoint(map(id, parameters)):
            self._expected_ids = self._step.updated_ids
            self.close_step()
        step = self._step
        step.updates.append((optimizer, parameters))
        step.losses += self._losses
        step.in_backward |= in_backward()
        self._losses = []
        step.rates += learning_rates(optimizer)
        self._describe(optimizer)
        tracked = self._registry.track(parameters)
        self._record_changed_weights(tracked)
        self._record_starting_weights(tracked + self._registry.frozen)
        self._record_gradients(optimizer, tracked, step.gradients)
        self._collectives_before_update = liveness.count_collectives() if runs_custom_code(optimizer) else None

    @torch.no_grad()
    def after_update(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        self._step.updated_ids.update(map(id, parameters))
        tracked = self._registry.track(parameters)
        self._record_weights(tracked)
        before = self._collectives_before_update
        if before is not None and liveness.count_collectives() != before:
            self._record_gradients(optimizer, tracked, self._step.gradients_after_update)

    def close_step_if_complete(self, optimizer: Optimizer) -> None:
        if self._expected_ids is None:
            self._expected_ids = self._registry.held_ids()
        if self._step.updated_ids >= self._expected_ids:
            self.close_step()

    @torch.no_grad()
    def close_step(self) -> None:
        if not self._step.updated_ids:
            return
        context, step = self._context, self._step
        loss = state = buffers = None
        dtype = "<f8" if context.settings.controls.float64 else "<f4"
        with context.guard(SUBJECT):
            self._record_weights(self._registry.frozen)
            loss = step.loss()
        with context.guard("optimizer state"):
            state = self._state_checksums() if context.settings.checksum_each_step else None
        with context.guard("buffers"):
            buffers = _table(self._buffers.rows(), dtype)
        self._step = OpenStep()
        record = StepRecord(
            step=context.steps_done + 1,
            cpu_seconds=round(time.process_time() + sum(os.times()[2:4]), 4),
            loss=loss,
            rates=list(dict.fromkeys(step.rates)),
            in_backward=step.in_backward,
            starting_weights=_table(step.starting_weights, dtype),
            gradients=_table(step.gradients, dtype),
            clipped_norms=_table(step.clipped_norms, dtype),
            weights=_table(step.weights, dtype),
            checksums=_table(step.checksums, "<i4"),
            checksums_before=_table(step.checksums_before, "<i4"),
            state=state,
            buffer_values=buffers,
            gradients_after_update=_table(step.gradients_after_update, dtype),
        )
        context.write(record)
        context.finish_step()
        if context.settings.hooks:
            with span_if_profiling(PROBE_SPAN):  # After step 1, the profiler has only just started.
                self._call_hooks(step, record)

    def _call_hooks(self, step: OpenStep, record: StepRecord) -> None:
        tracked = self._registry.by_name.items()
        parameters: Any = {
            name: entry.values() if entry.original is None else entry.original for name, entry in tracked
        }
        optimizers = tuple({id(optimizer): optimizer for optimizer, _ in step.updates}.values())
        rate = step.rates[0] if step.rates else None
        self._hooks.call(api.StepInfo(record.step, self._context.rank, record.loss, rate, parameters, optimizers))

    def log_metrics(self, trainer_step: int | None, metrics: Mapping[str, SupportsFloat]) -> None:
        if self._context.is_muted or is_capturing():
            return
        done = self._context.steps_done
        last_at, last_names = self._reported
        # A metric that the finished step already has must belong to the next step.
        repeats = last_at > done or (last_at == done and not last_names.isdisjoint(metrics))
        at = done + 1 if self._events.has_pending_gradients or self._step.updates or done == 0 or repeats else done
        self._reported = (at, set(metrics) | (last_names if at == last_at else set()))
        values = {name: _number(name, value) for name, value in metrics.items()}
        self._context.write(MetricsRecord(at, trainer_step, values))

    def _read(
        self, tracked: list[TrackedParameter], read: Callable[[list[TrackedParameter]], Iterable[Any]]
    ) -> dict[int, Any]:
        found = read_each(tracked, read, lambda entry, reason: self._context.not_recorded(entry.name, reason))
        return {entry.number: result for entry, result in found}

    def _gradient_rows(self, tracked: list[TrackedParameter]) -> dict[int, Floats]:
        return self._read(tracked, lambda some: self._fingerprinter.fingerprints(_gradients(some), _shards(some)))

    def _weight_rows(self, tracked: list[TrackedParameter]) -> Iterable[tuple[Floats, int]]:
        rows, sums = self._fingerprinter.fingerprints_and_checksums([e.values() for e in tracked], _shards(tracked))
        for position in np.flatnonzero(~(rows[:, 0] < MASK_VALUE)):
            entry = tracked[position]
            if entry.number not in self._started:
                self._masks.add(entry.number)
            if entry.number in self._masks:
                row, nans, _ = self._fingerprinter.mask_fingerprint(entry.values(), entry.shard)
                rows[position] = math.nan if nans and entry.tensor.requires_grad else row
        return zip(rows, sums, strict=True)

    def _record_changed_weights(self, tracked: list[TrackedParameter]) -> None:
        """The smallest parameter stands for all, since a script that averages its weights changes each of them."""
        known = [entry for entry in tracked if entry.number in self._checksums and entry.tensor.grad is not None]
        smallest = self._read(sorted(known, key=lambda entry: entry.shard.size)[:1], self._weight_checksums)
        if any(checksum != self._checksums[number] for number, checksum in smallest.items()):
            self._step.checksums_before |= self._read(tracked, self._weight_checksums)

    def _weight_checksums(self, tracked: list[TrackedParameter]) -> Iterable[int]:
        return [checksum for _, checksum in self._weight_rows(tracked)]

    def _record_starting_weights(self, tracked: list[TrackedParameter]) -> None:
        if new := [entry for entry in tracked if entry.number not in self._started]:
            rows = self._read(new, self._weight_rows)
            self._step.starting_weights |= {number: row for number, (row, _) in rows.items()}
            self._started.update(rows)

    def _record_gradients(self, optimizer: Optimizer, tracked: list[TrackedParameter], rows: dict[int, Floats]) -> None:
        # A fused optimizer is handed gradients that the loss scaler has not unscaled.
        grad_scale = getattr(optimizer, "grad_scale", None)
        scale = float(grad_scale) if isinstance(grad_scale, torch.Tensor) else 1.0
        with_gradient = [entry for entry in tracked if entry.tensor.grad is not None]
        clipped = [entry for entry in with_gradient if entry.number in self._unclipped]
        found = self._gradient_rows([entry for entry in with_gradient if entry.number not in self._unclipped])
        found |= {entry.number: self._unclipped.pop(entry.number) for entry in clipped}
        norms = self._read(clipped, lambda some: self._fingerprinter.norms(_gradients(some), _shards(some)))
        rows |= found if scale == 1 else {number: row / scale for number, row in found.items()}
        self._step.clipped_norms |= {number: norm / scale for number, norm in norms.items()}

    def _record_weights(self, tracked: list[TrackedParameter]) -> None:
        for number, (row, checksum) in self._read(tracked, self._weight_rows).items():
            self._step.weights[number], self._step.checksums[number] = row, checksum
            self._checksums[number] = checksum

    def _state_checksums(self) -> dict[str, int]:
        total = 0
        for optimizer, parameters in self._step.updates:
            for parameter in parameters:
                for _, value in sorted(optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0])):
                    if isinstance(value, torch.Tensor) and (local := dense_values(value)).numel():
                        total = zlib.crc32(checksums(local.reshape(1, -1)).tobytes(), total)
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
        state = {"optimizer_state": total, "random_state": zlib.crc32(torch.cat(generators).numpy().tobytes())}
        if scalers := [scaler.state_dict() for scaler in self._events.scalers]:
            state["loss_scale"] = zlib.crc32(repr(scalers).encode())
        return state

    def _describe(self, optimizer: Optimizer) -> None:
        if type(optimizer) not in self._described:
            self._described.add(type(optimizer))
            fused = all(group.get("fused") for group in optimizer.param_groups)
            foreach = all(group.get("foreach") for group in optimizer.param_groups)
            self._context.write(OptimizerRecord(type(optimizer).__name__, fused, foreach))


class HookFailed(BaseException):
    """Not an `Exception`, so that a training loop's own `except Exception` does not swallow it."""


class UserHooks:
    """The suite's own hooks, called in each rank at every step."""

    def __init__(self, names: Sequence[str]) -> None:
        self._hooks = []
        for name in names:
            with _blaming_hook(name, "could not be loaded"):
                self._hooks.append((name, load_callable(name)))

    def call(self, info: api.StepInfo) -> None:
        for name, hook in self._hooks:
            with _blaming_hook(name, f"failed at step {info.step}"):
                hook(info)


@contextmanager
def _blaming_hook(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise HookFailed(f"hook {short_name(name)} {what}: {type(error).__name__}: {error}") from error


def _gradients(tracked: list[TrackedParameter]) -> list[torch.Tensor]:
    return [entry.gradient() for entry in tracked]


def _shards(tracked: list[TrackedParameter]) -> list[Shard]:
    return [entry.shard for entry in tracked]


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(local_tensor(value).detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"log_metrics: {name} must be one number, not {value!r:.80}") from None


def _table(rows: Mapping[int, Any], dtype: str) -> ParameterTable | None:
    if not rows:
        return None
    numbers = sorted(rows)
    values = np.array([rows[number] for number in numbers]).reshape(len(numbers), -1)
    listed = None if numbers[-1] == len(numbers) - 1 else numbers
    return ParameterTable(listed, values.shape[1], pack(values, dtype), dtype)
