"""Keeps a journal of the files that the rank reads and writes."""

from contextlib import suppress
from typing import Any

import wrapt

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.core import file_access
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext


class FileJournal(Instrument):
    subject = "files"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._watcher = file_access.watch()
        self._watcher.write_to(context.folders.records)
        wrapt.register_post_import_hook(lambda _: never_trace(file_access.audit_hook), "torch")
        wrapt.register_post_import_hook(self._watch_safe_open, "safetensors")

    def on_native_write(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self._note("write", args[1:], kwargs)
        return original(*args, **kwargs)

    on_save = on_native_write

    def on_native_read(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self._note("read", args, kwargs)
        return original(*args, **kwargs)

    def _note(self, kind: file_access.Kind, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self.guard():
            self._watcher.note_path(kind, args[0] if args else path_keyword(kwargs))

    def _watch_safe_open(self, safetensors: Any) -> None:
        """It has to stay a class. Its `__new__` opens the file, which leaves `__init__` free."""
        with suppress(AttributeError, TypeError):
            if safetensors.safe_open.__init__ is object.__init__:
                safetensors.safe_open.__init__ = lambda _handle, *args, **kwargs: self._note("read", args, kwargs)


def path_keyword(kwargs: dict[str, Any]) -> Any:
    return next((kwargs[name] for name in ("f", "path", "filename") if name in kwargs), None)
