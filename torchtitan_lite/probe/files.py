"""Keeps a journal of the files that the rank reads and writes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import wrapt

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.compat.interception import Target, intercept
from torchtitan_lite.core import file_access
from torchtitan_lite.probe.context import ProbeContext

# These open a file outside Python, which raises no audit event. Each has its path's position and keyword.
_NATIVE: dict[Target, tuple[file_access.Kind, int, str]] = {
    ("torch", "save"): ("write", 1, "f"),
    ("torch.jit", "save"): ("write", 1, "f"),
    ("torch.profiler", "profile.export_chrome_trace"): ("write", 1, "path"),
    ("safetensors.torch", "serialize_file"): ("write", 1, "filename"),
    ("safetensors.torch", "load_file"): ("read", 0, "filename"),
    ("torch.jit", "load"): ("read", 0, "f"),
}


def install(context: ProbeContext) -> None:
    watcher = file_access.watch()
    watcher.write_to(context.folders.records)
    wrapt.register_post_import_hook(lambda _: never_trace(file_access.audit_hook), "torch")

    def note(
        place: tuple[file_access.Kind, int, str], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        kind, position, keyword = place
        with context.guard("files"):
            watcher.note_path(kind, args[position] if position < len(args) else kwargs.get(keyword))
        return original(*args, **kwargs)

    for target, place in _NATIVE.items():
        intercept(target, partial(note, place))

    def note_safe_open(_handle: object, filename: object = None, *_args: Any, **_kwargs: Any) -> None:
        with context.guard("files"):
            watcher.note_path("read", filename)

    def watch_safe_open(safetensors: Any) -> None:
        """It has to stay a class. Its `__new__` opens the file, which leaves `__init__` free."""
        with suppress(AttributeError, TypeError):
            if safetensors.safe_open.__init__ is object.__init__:
                safetensors.safe_open.__init__ = note_safe_open

    wrapt.register_post_import_hook(watch_safe_open, "safetensors")
