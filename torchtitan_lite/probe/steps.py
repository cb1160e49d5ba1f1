"""Records each optimizer step: loss, learning rates, and fingerprints of gradients and weights.

A step ends when every optimizer has updated once. If one of them skips a step, the step ends when another
updates for the second time, and only those that updated are expected from then on.
"""

import os
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch.optim import Optimizer

from torchtitan_lite.compat.compiler import span_if_profiling
from torchtitan_lite.compat.tensors import hidden_from_dynamo, in_backward, local_tensor
from torchtitan_lite.core.callables import load_callable, short_name
from torchtitan_lite.core.fingerprints import Floats, pack
from torchtitan_lite.core.records import (
    PROBE_SPAN,
    BufferFingerprint,
    MetricsRecord,
    OptimizerRecord,
    ParameterTable,
    StepRecord,
)
from torchtitan_lite.probe import api
from torchtitan_lite.probe.context import Clipping, ProbeContext
from torchtitan_lite.probe.effects import EffectWatcher
from torchtitan_lite.probe.fingerprints import Fingerprinter, checksums, gradient_of
from torchtitan_lite.probe.loop_events import LoopEvents
from torchtitan_lite.probe.parameters import ParameterRegistry, TrackedParameter, parameters_of


def record_steps(context: ProbeContext) -> None:
    fingerprinter, events = Fingerprinter(), LoopEvents(context)
    context.parameters = ParameterRegistry(context, fingerprinter)
    # First, so that other instruments' listeners find the new optimizer's models in the registry.
    context.optimizer_listeners.insert(0, context.parameters.optimizer_created)
    StepRecorder(context, events, fingerprinter).install()
    EffectWatcher(context).install()
    events.install()


@dataclass
class OpenStep:
    """Tables are keyed by parameter number."""

    optimizers: list[Optimizer] = field(default_factory=list)
    stepped_ids: set[int] = field(default_factory=set)
    losses: list[torch.Tensor] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    in_backward: bool = False
    starting_weights: dict[int, Floats] = field(default_factory=dict)
    gradients: dict[int, Floats] = field(default_factory=dict)
    clipped_norms: dict[int, Floats] = field(default_factory=dict)
    weights: dict[int, Floats] = field(default_factory=dict)
    checksums: dict[int, Any] = field(default_factory=dict)


class StepRecorder:
    def __init__(self, context: ProbeContext, events: LoopEvents, fingerprinter: Fingerprinter) -> None:
        self._context = context
        self._events = events
        self._fingerprinter = fingerprinter
        self._registry = context.parameters
        self._hooks = UserHooks(context.settings.hooks)
        self._step = OpenStep()
        self._expected_ids: set[int] | None = None
        self._started: set[int] = set()
        self._described: set[type] = set()
        self._losses: list[torch.Tensor] = []
        self._unclipped: dict[int, Floats] = {}
        self._reported: tuple[int, set[str]] = (0, set())

    def install(self) -> None:
        context, events = self._context, self._events
        context.backward_listeners.append(self.backward_started)
        events.loss_listeners.append(self.add_loss)
        context.skipped_step_listeners.append(self.discard_pending)
        # First, so that other instruments' listeners find these parameters in the registry.
        context.before_clip_listeners.insert(0, self.before_clipping)
        context.before_update_listeners.insert(0, self.before_update)
        events.failed_update_listeners.append(self.abandon_update)
        events.update_done_listeners.append(self.after_update)
        context.exit_listeners.append(self.close_step)
        api.metrics_sink = hidden_from_dynamo(self.log_metrics)

    def backward_started(self, roots: list[torch.Tensor]) -> None:
        self._unclipped.clear()

    def add_loss(self, loss: torch.Tensor) -> None:
        self._losses.append(local_tensor(loss).detach().clone())

    def discard_pending(self) -> None:
        self._losses.clear()
        self._unclipped.clear()

    def abandon_update(self) -> None:
        self._step.optimizers.pop()
        if not self._step.optimizers:
            self._step = OpenStep(starting_weights=self._step.starting_weights)

    @torch.no_grad()
    def before_clipping(self, clipping: Clipping) -> None:
        fresh = [p for p in clipping.parameters if p.grad is not None and id(p) not in self._unclipped]
        shards = [self._fingerprinter.shard_of(parameter) for parameter in fresh]
        rows = self._fingerprinter.fingerprints(_gradients(fresh), shards)
        self._unclipped.update(zip(map(id, fresh), rows, strict=True))

    @torch.no_grad()
    def before_update(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        if any(optimizer is stepped for stepped in self._step.optimizers):
            self._expected_ids = self._step.stepped_ids
            self.close_step()
        step, tracked = self._step, self._registry.track(parameters)
        step.optimizers.append(optimizer)
        step.losses += self._losses
        step.rates += [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        step.in_backward |= in_backward()
        self._losses = []
        self._describe(optimizer)
        self._record_starting_weights(tracked + self._registry.frozen)
        # A fused optimizer is handed gradients that the loss scaler has not unscaled.
        scale = getattr(optimizer, "grad_scale", None)
        self._record_gradients(tracked, 1.0 if scale is None else float(scale))

    @torch.no_grad()
    def after_update(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        self._record_weights(self._registry.track(parameters))
        self._step.stepped_ids.update(map(id, parameters))
        if self._expected_ids is None:
            self._expected_ids = self._registry.optimized_ids()
        if self._step.stepped_ids >= self._expected_ids:
            self.close_step()

    @torch.no_grad()
    def close_step(self) -> None:
        if not self._step.weights:
            return
        self._record_weights(self._registry.frozen)
        step, self._step = self._step, OpenStep()
        loss = sum(float(loss) for loss in step.losses) if step.losses else None
        record = StepRecord(
            step=self._context.steps_done + 1,
            cpu_seconds=round(time.process_time() + sum(os.times()[2:4]), 4),
            loss=loss,
            rates=list(dict.fromkeys(step.rates)),
            in_backward=step.in_backward,
            starting_weights=_table(step.starting_weights),
            gradients=_table(step.gradients),
            clipped_norms=_table(step.clipped_norms),
            weights=_table(step.weights),
            checksums=_table(step.checksums, "<i4"),
            state=_state_checksums(step.optimizers) if self._context.settings.record_state else None,
            buffers=self._buffers() if self._context.settings.record_buffers and self._context.rank == 0 else {},
        )
        self._context.write(record)
        self._context.finish_step()
        if self._context.settings.hooks:
            parameters: Any = {name: tracked.tensor for name, tracked in self._registry.by_name.items()}
            rate = step.rates[0] if step.rates else None
            number, rank = self._context.steps_done, self._context.rank
            with span_if_profiling(PROBE_SPAN):  # After step 1, the profiler has only just started.
                self._hooks.call(api.StepInfo(number, rank, loss, rate, parameters, tuple(step.optimizers)))

    def log_metrics(self, trainer_step: int | None, metrics: Mapping[str, SupportsFloat]) -> None:
        if self._context.is_muted:
            return
        done = self._context.steps_done
        last_at, last_names = self._reported
        # A metric that the finished step already has must belong to the next step.
        repeats = last_at > done or (last_at == done and not last_names.isdisjoint(metrics))
        at = done + 1 if self._events.has_pending_gradients or self._step.optimizers or done == 0 or repeats else done
        self._reported = (at, set(metrics) | (last_names if at == last_at else set()))
        values = {name: _number(name, value) for name, value in metrics.items()}
        self._context.write(MetricsRecord(at, trainer_step, values))

    def _buffers(self) -> dict[str, BufferFingerprint]:
        buffers = self._registry.buffers()
        rows = self._fingerprinter.fingerprints(
            list(buffers.values()), [self._fingerprinter.shard_of(buffer) for buffer in buffers.values()]
        )
        return {
            name: BufferFingerprint(buffer.shape, pack(row))
            for (name, buffer), row in zip(buffers.items(), rows, strict=True)
            if np.isfinite(row).all()  # A mask may hold infinities.
        }

    def _record_starting_weights(self, tracked: Sequence[TrackedParameter]) -> None:
        new = [entry for entry in tracked if entry.number not in self._started]
        rows = self._fingerprinter.fingerprints([entry.tensor for entry in new], [entry.shard for entry in new])
        self._step.starting_weights.update(zip(_numbers(new), rows, strict=True))
        self._started.update(_numbers(new))

    def _record_gradients(self, tracked: Sequence[TrackedParameter], scale: float) -> None:
        with_gradient = [entry for entry in tracked if entry.tensor.grad is not None]
        plain = [entry for entry in with_gradient if id(entry.tensor) not in self._unclipped]
        clipped = [entry for entry in with_gradient if id(entry.tensor) in self._unclipped]
        rows = self._fingerprinter.fingerprints(_gradients([e.tensor for e in plain]), [e.shard for e in plain])
        norms = self._fingerprinter.norms(_gradients([e.tensor for e in clipped]), [e.shard for e in clipped])
        self._step.gradients.update(zip(_numbers(plain), rows / scale, strict=True))
        self._step.gradients.update({e.number: self._unclipped.pop(id(e.tensor)) / scale for e in clipped})
        self._step.clipped_norms.update(zip(_numbers(clipped), norms / scale, strict=True))

    def _record_weights(self, tracked: Sequence[TrackedParameter]) -> None:
        tensors, shards = [entry.tensor for entry in tracked], [entry.shard for entry in tracked]
        rows, sums = self._fingerprinter.fingerprints_and_checksums(tensors, shards)
        self._step.weights.update(zip(_numbers(tracked), rows, strict=True))
        self._step.checksums.update(zip(_numbers(tracked), sums, strict=True))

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


def _gradients(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [gradient for parameter in parameters if (gradient := gradient_of(parameter)) is not None]


def _numbers(tracked: Sequence[TrackedParameter]) -> list[int]:
    return [entry.number for entry in tracked]


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(local_tensor(value).detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"log_metrics: {name} must be one number, not {value!r:.80}") from None


def _table(rows: Mapping[int, Any], dtype: str = "<f4") -> ParameterTable | None:
    if not rows:
        return None
    numbers = sorted(rows)
    values = np.array([rows[number] for number in numbers]).reshape(len(numbers), -1)
    listed = None if numbers[-1] == len(numbers) - 1 else numbers
    return ParameterTable(listed, values.shape[1], pack(values, dtype))


def _state_checksums(optimizers: Sequence[Optimizer]) -> dict[str, int]:
    total = 0
    for optimizer in optimizers:
        for parameter in parameters_of(optimizer):
            for _, value in sorted(optimizer.state.get(parameter, {}).items()):
                if isinstance(value, torch.Tensor) and (local := local_tensor(value)).numel():
                    total = zlib.crc32(checksums(local.reshape(1, -1)).tobytes(), total)
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return {"optimizer_state": total, "random_state": zlib.crc32(torch.cat(generators).numpy().tobytes())}
