"""Records the optimizers' settings, optimizers that never step, and what happens to gradients after clipping."""

import math
import weakref
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.optim import Optimizer

from torchtitan_lite.compat.tensors import holds_no_values, is_dtensor, local_tensor
from torchtitan_lite.core.records import ClipRecord, GroupSettings, IdleOptimizerRecord, SettingsRecord
from torchtitan_lite.probe.context import Clipping, ProbeContext
from torchtitan_lite.probe.parameters import parameters_of

# These choose a kernel or are bookkeeping, and do not change the update.
_NOT_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"})
_VALUES_READ = 1024


@dataclass
class _Group:
    number: int
    parameter_ids: list[int] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)


class SettingsWatcher:
    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._groups: weakref.WeakKeyDictionary[Optimizer, list[_Group]] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._changes: list[tuple[int, list[torch.Tensor] | None, dict[str, Any]]] = []
        self._stepped_ids: set[int] = set()
        self._waiting: dict[int, tuple[str, float]] = {}
        """By id, the name and the magnitude of each parameter that has had a gradient and no update."""
        self._idle: list[str] = []
        context.before_update_listeners.append(self._read_settings)
        context.step_listeners.append(self._write)

    def _read_settings(self, optimizer: Optimizer) -> None:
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

    def _write(self, step: int) -> None:
        changes, self._changes = self._changes, []
        if changes:
            groups = [GroupSettings(number, self._names(held), changed) for number, held, changed in changes]
            self._context.write(SettingsRecord(step, groups))
        self._write_idle()

    def _names(self, parameters: list[torch.Tensor] | None) -> list[str] | None:
        return None if parameters is None else [part.name for part in self._context.parameters.track(parameters)]

    def _write_idle(self) -> None:
        unused = [optimizer for optimizer in self._context.parameters.optimizers if optimizer not in self._groups]
        for parameter in (parameter for optimizer in unused for parameter in parameters_of(optimizer)):
            key = id(parameter)
            if key in self._stepped_ids:
                continue
            if key in self._waiting and _magnitude(parameter) != self._waiting[key][1]:
                self._stepped_ids.add(key)  # A wrapper updates it through a copy.
            elif key not in self._waiting and parameter.grad is not None:
                name = self._context.parameters.name_of(parameter) or "a tensor outside any model"
                self._waiting[key] = (name, _magnitude(parameter))
        self._waiting = {key: entry for key, entry in self._waiting.items() if key not in self._stepped_ids}
        if (idle := sorted(name for name, _ in self._waiting.values())) != self._idle:
            self._idle = idle
            self._context.write(IdleOptimizerRecord(idle))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value[:4]]
    if isinstance(value, torch.Tensor):
        return float(local_tensor(value).detach()) if value.numel() == 1 else None
    if isinstance(value, float):
        return float(value) if not math.isnan(value) else None
    return value if isinstance(value, bool | int | str) else None


@dataclass
class _Clip:
    limit: float
    norm: torch.Tensor | None
    magnitudes: list[tuple[torch.Tensor, float]]
    """Of the first and the last parameter's gradient, right after the clipping."""


class ClipWatcher:
    """Measures what the gradients are divided by after clipping, so it sees hand-written loss scaling too."""

    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._clips: dict[int, _Clip] = {}
        context.after_clip_listeners.append(self._clipped)
        context.before_update_listeners.append(self._write)
        context.skipped_step_listeners.append(self._forget)
        context.step_listeners.append(self._forget)

    def _forget(self, step: int = 0) -> None:
        self._clips.clear()

    def _clipped(self, clipping: Clipping, norm: torch.Tensor | None) -> None:
        limit = clipping.arguments.get("max_norm", clipping.arguments.get("clip_value"))
        norm = clipping.arguments.get("total_norm", norm)
        clipped = [parameter for parameter in clipping.parameters if parameter.grad is not None]
        if clipped and limit is not None:
            magnitudes = [(parameter, _magnitude(parameter.grad)) for parameter in (clipped[0], clipped[-1])]
            is_plain = isinstance(norm, torch.Tensor) and not is_dtensor(norm)
            self._clips[id(clipped[0])] = _Clip(_plain(limit), norm if is_plain else None, magnitudes)

    def _write(self, optimizer: Optimizer) -> None:
        # A fused optimizer divides by the loss scale itself.
        scale = getattr(optimizer, "grad_scale", None)
        for parameter in parameters_of(optimizer) if self._clips else ():
            if clip := self._clips.pop(id(parameter), None):
                ratios = [then / now for held, then in clip.magnitudes if (now := _magnitude(held.grad))]
                is_common = bool(ratios) and math.isclose(min(ratios), max(ratios), rel_tol=0.02)
                divisor = ratios[0] * (1.0 if scale is None else float(scale)) if is_common else None
                self._context.write(ClipRecord(self._context.steps_done + 1, clip.limit, _plain(clip.norm), divisor))
                return


def _magnitude(tensor: torch.Tensor | None) -> float:
    """The norm of a tensor's first values, or 0 if it has none to read."""
    if tensor is None:
        return 0.0
    local = local_tensor(tensor).detach()
    if local.layout != torch.strided or holds_no_values(local) or not local.untyped_storage().nbytes():
        return 0.0
    first = local.view(-1)[:_VALUES_READ] if local.is_contiguous() else local[:1]
    return float(first.abs().double().norm())
