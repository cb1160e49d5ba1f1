"""Where the user's code meets the probe: the script's `log_metrics`, and the suite's hooks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, SupportsFloat

import torch

from torchtitan_lite.compat.tensors import hidden_from_dynamo, is_capturing, local_tensor
from torchtitan_lite.core.callables import load_callable, short_name
from torchtitan_lite.core.records import MetricsRecord
from torchtitan_lite.probe import api
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.step import Step


class MetricsRecorder(Instrument):
    subject, writes = "metrics", (MetricsRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._reported: tuple[int, set[str]] = (0, set())
        api.metrics_sink = hidden_from_dynamo(self._log)

    def _log(self, trainer_step: int | None, metrics: Mapping[str, SupportsFloat]) -> None:
        if self.context.is_muted or is_capturing():
            return
        step, done = self.context.step, self.context.steps_done
        last_at, last_names = self._reported
        # A metric that the finished step already has must belong to the next step.
        repeats = last_at > done or (last_at == done and not last_names.isdisjoint(metrics))
        at = step.number if step.pending_passes or step.updates or done == 0 or repeats else done
        self._reported = (at, set(metrics) | (last_names if at == last_at else set()))
        values = {name: _number(name, value) for name, value in metrics.items()}
        self.context.write(MetricsRecord(at, trainer_step, values))


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(local_tensor(value).detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"log_metrics: {name} must be one number, not {value!r:.80}") from None


class HookFailed(BaseException):
    """Not an `Exception`, so that a training loop's own `except Exception` does not swallow it."""


class UserHooks(Instrument):
    subject = "hooks"
    setting = "hooks"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._hooks = []
        for name in context.settings.hooks:
            with _blaming_hook(name, "could not be loaded"):
                self._hooks.append((name, load_callable(name)))

    @torch.no_grad()
    def step_ended(self, step: Step) -> None:
        tracked = self.context.parameters.by_name.items()
        parameters: Any = {name: one.values() if one.original is None else one.original for name, one in tracked}
        optimizers = tuple({id(update.optimizer): update.optimizer for update in step.updates}.values())
        rate = step.rates[0] if step.rates else None
        info = api.StepInfo(step.number, self.context.rank, step.loss, rate, parameters, optimizers)
        for name, hook in self._hooks:
            with _blaming_hook(name, f"failed at step {info.step}"):
                hook(info)


@contextmanager
def _blaming_hook(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise HookFailed(f"hook {short_name(name)} {what}: {type(error).__name__}: {error}") from error
