"""Records when a script saves and loads, and how long its epochs are, so that `try` can plan a resume."""

import os
from contextlib import suppress
from typing import Any, Literal

from torchtitan_lite.core.records import CheckpointRecord, EpochLengthRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.record.files import path_keyword
from torchtitan_lite.probe.step import ModelCall


class CheckpointRecorder(Instrument):
    subject, writes = "checkpoints", (CheckpointRecord, EpochLengthRecord)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._epoch_length: int | None = None
        self._has_trained = False

    def on_save(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self.context.steps_done:
            self._write("save", args[1] if args[1:] else _target(kwargs))
        return original(*args, **kwargs)

    on_safetensors_save = on_distributed_save = on_async_save = on_save

    def on_load(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self.context.folders.run > 1 and not self._has_trained:
            self._write("load", _target(kwargs) or (args[0] if args else None))
        return original(*args, **kwargs)

    def _write(self, action: Literal["save", "load"], target: Any) -> None:
        with self.guard():
            path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
            path = os.path.abspath(path) if isinstance(path, str | os.PathLike) else None
            is_absent = action == "load" and path and not os.path.exists(path)
            if not (self.context.is_muted or is_absent):
                self.context.write(CheckpointRecord(action, self.context.steps_done, path))

    def on_next_batch(self, original: Original, batches: Any) -> Any:
        if not self._has_trained and self.context.folders.run == 1:
            self._epoch_length = None
            with suppress(Exception):  # A stream has no length.
                self._epoch_length = len(batches)
        return original(batches)

    def before_call(self, call: ModelCall) -> None:
        if call.has_gradients and not self._has_trained:
            self._has_trained = True
            if self._epoch_length:
                self.context.write(EpochLengthRecord(self._epoch_length))


def _target(kwargs: dict[str, Any]) -> Any:
    storage = kwargs.get("storage_writer") or kwargs.get("storage_reader")
    return path_keyword(kwargs) or kwargs.get("checkpoint_id") or getattr(storage, "path", None)
