"""Records the optimizers' settings, what takes no step, and what happens to gradients after clipping."""

import math
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.optim import Optimizer

from torchtitan_lite.compat.autograd import leaf_of, next_node_number, node_number
from torchtitan_lite.compat.tensors import is_dtensor, local_tensor
from torchtitan_lite.core.records import (
    ClipRecord,
    GroupSettings,
    IdleOptimizerRecord,
    SettingsRecord,
    SpareParametersRecord,
)
from torchtitan_lite.probe.context import Instrument, ProbeContext, Unreadable
from torchtitan_lite.probe.model import parameters_of
from torchtitan_lite.probe.names import named_parameters
from torchtitan_lite.probe.samples import tensors_in
from torchtitan_lite.probe.step import BackwardPass, Clipping, ModelCall, Step, Update
from torchtitan_lite.probe.tensors import has_gradient, hash_of, norms, shard_of

# These choose a kernel or are bookkeeping, and do not change the update.
_NOT_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"})


@dataclass
class _Group:
    number: int
    parameter_ids: list[int] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)


class SettingsRecorder(Instrument):
    subject, writes = "optimizer settings", (SettingsRecord, IdleOptimizerRecord)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._groups: weakref.WeakKeyDictionary[Optimizer, list[_Group]] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._changes: list[tuple[int, list[torch.Tensor] | None, dict[str, Any]]] = []
        self._stepped_ids: set[int] = set()
        self._waiting: dict[int, tuple[str, int]] = {}
        """By id, the name and the hash of each parameter that has had a gradient and no update."""
        self._idle: list[str] = []

    def before_update(self, update: Update) -> None:
        optimizer = update.optimizer
        known = self._groups.setdefault(optimizer, [])
        known += [_Group(next(self._numbers)) for _ in optimizer.param_groups[len(known) :]]
        for group, last in zip(optimizer.param_groups, known, strict=False):
            settings = {"optimizer": type(optimizer).__name__}
            settings |= {name: _plain(value) for name, value in group.items() if name not in _NOT_SETTINGS}
            changed = {name: value for name, value in settings.items() if value != last.settings.get(name)}
            trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
            ids = list(map(id, trainable))
            if changed or ids != last.parameter_ids:
                self._changes.append((last.number, None if ids == last.parameter_ids else trainable, changed))
                self._stepped_ids.update(ids)
            last.parameter_ids, last.settings = ids, settings

    def step_ended(self, step: Step) -> None:
        changes, self._changes = self._changes, []
        if changes:
            groups = [GroupSettings(number, self._names(held), changed) for number, held, changed in changes]
            self.context.write(SettingsRecord(step.number, groups))
        self._write_idle()

    def _names(self, parameters: list[torch.Tensor] | None) -> list[str] | None:
        return None if parameters is None else [part.name for part in self.context.parameters.track(parameters)]

    def _write_idle(self) -> None:
        unused = [optimizer for optimizer in self.context.parameters.optimizers if optimizer not in self._groups]
        for parameter in (parameter for optimizer in unused for parameter in parameters_of(optimizer)):
            key = id(parameter)
            if key in self._stepped_ids:
                continue
            if key in self._waiting and hash_of(parameter) != self._waiting[key][1]:
                self._stepped_ids.add(key)  # A wrapper updates it through a copy.
            elif key not in self._waiting and parameter.grad is not None:
                name = self.context.parameters.name_of(parameter) or "a tensor outside any model"
                self._waiting[key] = (name, hash_of(parameter))
        self._waiting = {key: entry for key, entry in self._waiting.items() if key not in self._stepped_ids}
        if (idle := sorted(name for name, _ in self._waiting.values())) != self._idle:
            self._idle = idle
            self.context.write(IdleOptimizerRecord(idle))


class SpareParameterRecorder(Instrument):
    """If parameters have no gradient in the first step, it watches the second for a reason."""

    subject, writes = "parameters without a gradient", (SpareParametersRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._idle: dict[int, torch.Tensor] = {}
        self._spare: dict[int, torch.Tensor] = {}

    def before_update(self, update: Update) -> None:
        if not self.context.steps_done:
            self._idle |= {id(p): p for p in update.parameters if p.requires_grad and p.grad is None}

    def before_layer(self, module: torch.nn.Module, inputs: Any, call: ModelCall | None) -> Any:
        return torch.is_grad_enabled() and next_node_number() + 1

    def after_layer(self, token: Any, output: Any, returned: bool) -> None:
        """A module that returns several tensors, as BERT does with its pooler's, lets its caller choose."""
        with self.guard():
            pending: list[Any] = [tensor.grad_fn for _, tensor in tensors_in(output) if tensor.grad_fn is not None]
            seen = set()
            pending = pending if len(pending) > 1 else []
            while pending:
                if (node := pending.pop()) is not None and node not in seen and node_number(node) >= token - 1:
                    seen.add(node)
                    pending += [following for following, _ in node.next_functions]
            self._spare |= {key: self._idle[key] for key in self._idle.keys() & {id(leaf_of(node)) for node in seen}}

    def after_backward(self, backward: BackwardPass, returned: bool) -> None:
        if self.context.steps_done == 1:  # As DINO drops its last layer's gradient in the first epoch.
            self._spare |= {key: parameter for key, parameter in self._idle.items() if has_gradient(parameter)}

    def step_ended(self, step: Step) -> None:
        if step.number == 1:  # As a moving average that is a part of the model.
            optimized = self.context.parameters.optimized_ids()
            held = (entry for model in self.context.parameters.models() for entry in named_parameters(model))
            if names := [name for name, p in held if p.requires_grad and p.grad is None and id(p) not in optimized]:
                self.context.write(SpareParametersRecord(names))
        if self._idle and step.number == 1:
            self.context.layer_watchers += (self,)
        elif self._idle:
            self.context.layer_watchers = tuple(other for other in self.context.layer_watchers if other is not self)
            names = [part.name for part in self.context.parameters.track(list(self._spare.values()))]
            self._idle, self._spare = {}, {}
            self.context.write(SpareParametersRecord(names))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value[:4]]
    if isinstance(value, torch.Tensor):
        return float(local_tensor(value).detach()) if value.numel() == 1 else None
    if isinstance(value, float):
        return float(value) if not math.isnan(value) else None
    return value if isinstance(value, bool | int | str) else None


class ClipRecorder(Instrument):
    """Measures what the gradients are divided by after clipping, so it sees hand-written loss scaling too."""

    subject, writes = "clipping", (ClipRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._samples: dict[Clipping, tuple[list[torch.Tensor], list[float]]] = {}
        """Two of the parameters, and their gradients' norms right after the clipping."""

    def after_clip(self, clipping: Clipping) -> None:
        clipped = [parameter for parameter in clipping.parameters if parameter.grad is not None]
        sample = sorted(clipped, key=lambda parameter: local_tensor(parameter).numel() or math.inf)[:2]
        self._samples[clipping] = sample, _gradient_norms(sample)

    def step_ended(self, step: Step) -> None:
        self._samples = {clip: sample for clip, sample in self._samples.items() if clip not in step.updates[-1].clips}

    def update_skipped(self) -> None:
        self._samples.clear()

    def before_update(self, update: Update) -> None:
        held = set(map(id, update.parameters)) if update.clips else ()
        for clipping in reversed(update.clips):
            sample, before = self._samples.get(clipping, ([], []))
            limit = clipping.arguments.get("max_norm", clipping.arguments.get("clip_value"))
            if limit is None or not sample or id(sample[0]) not in held:
                continue
            ratios = [then / now for then, now in zip(before, _gradient_norms(sample), strict=False) if now]
            is_common = bool(ratios) and math.isclose(min(ratios), max(ratios), rel_tol=0.02)
            norm = clipping.arguments.get("total_norm", clipping.norm)
            norm = _plain(norm) if isinstance(norm, torch.Tensor) and not is_dtensor(norm) else None
            divisor = ratios[0] * update.gradient_scale if is_common else None
            self.context.write(ClipRecord(self.context.step.number, _plain(limit), norm, divisor))
            return


def _gradient_norms(parameters: list[torch.Tensor]) -> list[float]:
    """Of this rank's values. Empty if one is missing or cannot be read."""
    gradients = [local_tensor(parameter.grad) for parameter in parameters if parameter.grad is not None]
    with suppress(Unreadable):
        if len(gradients) == len(parameters):
            return norms(gradients, list(map(shard_of, gradients))).tolist()
    return []
