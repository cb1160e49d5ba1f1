"""Records the user's lines that findings point at. No verdict needs them, so an error here only loses a line."""

import inspect
import os
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchtitan_lite.core.records import ModuleClassesRecord, Site, SiteRecord
from torchtitan_lite.core.source_files import is_users
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.names import named_modules
from torchtitan_lite.probe.step import BackwardPass, Clipping, ModelCall, Step, Update

# The first step may also hold a warm-up batch, from another line than the loop's.
_STEPS_WATCHED = 2


class SiteRecorder(Instrument):
    subject, writes = "the script's lines", (SiteRecord, ModuleClassesRecord)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._written: set[tuple[Site, str]] = set()
        self._batch_place: str | None = None

    @property
    def _is_watching(self) -> bool:
        return self.context.step.number <= _STEPS_WATCHED and not self.context.is_muted

    def _write(self, site: Site, place: str | None) -> None:
        if place and (site, place) not in self._written:
            self._written.add((site, place))
            with suppress(Exception):
                self.context.write(SiteRecord(site, place))

    def _note(self, site: Site) -> None:
        if self._is_watching:
            self._write(site, _users_line())

    def on_next_batch(self, original: Original, batches: Any) -> Any:
        if self._is_watching:
            self._batch_place = _users_line()
        return original(batches)

    def before_call(self, call: ModelCall) -> None:
        """A batch counts once it is trained on, which leaves out validation."""
        if call.model.is_trainable:
            place, self._batch_place = self._batch_place, None
            if call.has_gradients:
                self._write("batch", place)
                self._note("forward")

    def before_backward(self, backward: BackwardPass) -> None:
        self._note("backward")

    def before_clip(self, clipping: Clipping) -> None:
        self._note("clipping")

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self._note("optimizer")

    def before_update(self, update: Update) -> None:
        self._note("update")

    def on_save(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self.context.steps_done:
            self._write("save", _users_line())
        return original(*args, **kwargs)

    on_safetensors_save = on_distributed_save = on_async_save = on_save

    def on_load(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._note("load")
        return original(*args, **kwargs)

    def on_load_state_dict(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._note("load_state_dict")
        return original(*args, **kwargs)

    def step_ended(self, step: Step) -> None:
        if step.number == 1:
            with suppress(Exception):
                self._write_classes()

    def _write_classes(self) -> None:
        models = [model for reference in self.context.parameters.adopted_models if (model := reference()) is not None]
        # A wrapper has the name of the module inside it, which comes later. Of several models, the first wins.
        kinds = {prefix[:-1]: type(module) for model in reversed(models) for prefix, module in named_modules(model)}
        classes = {name: _written_class(kind).__name__ for name, kind in kinds.items()}
        forwards = {_written_class(kind).__name__: line for kind in set(kinds.values()) if (line := _forward_of(kind))}
        self.context.write(ModuleClassesRecord(classes, forwards))


def _users_line() -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and _place(frame.f_code.co_filename, frame.f_lineno)


def _place(file: str, line: int) -> str:
    with suppress(OSError):  # The working directory may be gone.
        file = os.path.abspath(file)
    return f"{file}:{line}"


def _written_class(kind: type) -> type:
    """FSDP2 gives a module a new class, such as FSDPLinear."""
    return kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind


def _forward_of(kind: type[nn.Module]) -> str | None:
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    return _place(code.co_filename, code.co_firstlineno) if code and is_users(code.co_filename) else None
