"""Writes each rank's TORCH_TRACE dump, and marks the time that the rank spends compiling."""

import hashlib
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TextIO

import wrapt

from torchtitan_lite.compat import compiler
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.core.secrets import hide, secret_values
from torchtitan_lite.probe.context import ProbeContext

_MOST_HELD_RECORDS = 1000


def install(context: ProbeContext) -> None:
    wrapt.register_post_import_hook(lambda _: compiler.add_trace_handler(_TraceFile(context)), "torch._dynamo")
    compiler.around_compiles(partial(context.in_phase, "compile"))
    intercept(compiler.ENVIRONMENT_IN_REPROS, _without_secrets)


def _without_secrets(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """torch copies its variables into a repro script, which goes into the cache and from there into later traces."""
    return hide(original(*args, **kwargs), secret_values(os.environ))


class _TraceFile(logging.Handler):
    """Fake tensors are traced too, so records are held back until one belongs to a compile."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__()
        self._context = context
        self._pid = os.getpid()
        self._held: list[str] = []
        self._file: TextIO | None = None

    def emit(self, record: Any) -> None:
        if os.getpid() != self._pid:
            return
        try:
            self._add(record)
        except OSError:
            self.handleError(record)

    def _add(self, record: Any) -> None:
        metadata = record.metadata
        if "dynamo_start" in metadata:
            metadata["dynamo_start"]["step"] = self._context.steps_done + 1
        # A cache entry that another program wrote brings that program's variables along.
        if record.payload and "os.environ[" in record.payload:
            record.payload = hide(record.payload, [])
            metadata["has_payload"] = hashlib.md5(record.payload.encode(), usedforsecurity=False).hexdigest()
        if self._file is None and ("frame_id" in metadata or "compiled_autograd_id" in metadata):
            self._file = self._open()
        if self._file is not None:
            self._file.write(self.format(record) + "\n")
            self._file.flush()
        elif "str" in metadata or len(self._held) < _MOST_HELD_RECORDS:
            self._held.append(self.format(record) + "\n")

    def _open(self) -> TextIO:
        folder = self._context.folders.compile_trace
        folder.mkdir(parents=True, exist_ok=True)
        # tlparse finds the ranks by this form of name.
        path = folder / f"dedicated_log_torch_trace_rank_{self._context.rank}_{self._pid}.log"
        file = path.open("w", encoding="utf-8", errors="backslashreplace")
        file.writelines(self._held)
        self._held.clear()
        return file
