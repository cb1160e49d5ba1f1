"""Sets up the job's compile caches, writes the TORCH_TRACE dump, and times the remote cache."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial, partialmethod
from typing import Any, TextIO

import wrapt

from torchtitan_lite import simulated_gpu
from torchtitan_lite.compat import compiler, inductor_cache
from torchtitan_lite.core.records import CacheCallRecord, CacheCountersRecord, CacheWaitRecord
from torchtitan_lite.core.secrets import hide, secret_values
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext

_MAX_BUFFERED_RECORDS = 1000


class _TraceFile(logging.Handler):
    """torch also traces fake tensors, so records are buffered until the first one that belongs to a compile."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__()
        self._context = context
        self._pid = os.getpid()
        self._buffered: list[str] = []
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
        if self._file is None and ("frame_id" in metadata or "compiled_autograd_id" in metadata):
            self._file = self._open()
        if self._file is not None:
            self._file.write(self.format(record) + "\n")
            self._file.flush()
        elif "str" in metadata or len(self._buffered) < _MAX_BUFFERED_RECORDS:
            self._buffered.append(self.format(record) + "\n")

    def _open(self) -> TextIO:
        folder = self._context.folders.compile_trace
        folder.mkdir(parents=True, exist_ok=True)
        # tlparse finds the ranks by this form of name.
        path = folder / f"dedicated_log_torch_trace_rank_{self._context.rank}_{self._pid}.log"
        file = path.open("w", encoding="utf-8", errors="backslashreplace")
        file.writelines(self._buffered)
        self._buffered.clear()
        return file


class CompileRecorder(Instrument):
    subject, writes = "compiles", (CacheCallRecord, CacheWaitRecord, CacheCountersRecord)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        inductor_cache.adopt_environment()
        inductor_cache.repair_damaged_entries()
        inductor_cache.keep_keys_stable()
        # On GPUs a graph names its device, so ranks seldom share one.
        if context.device == "cpu" or simulated_gpu.is_on():
            inductor_cache.compile_each_graph_once()
        wrapt.register_post_import_hook(lambda _: compiler.add_trace_handler(_TraceFile(context)), "torch._dynamo")
        self._remote_calls = 0
        self._local_seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def on_compile(self, original: Original, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Around each compile of a frame or a backward graph, and each CUDA graph recording."""
        with self.context.in_phase("compile"), original(*args, **kwargs):
            yield

    def on_repro_environment(self, original: Original, *args: Any, **kwargs: Any) -> str:
        """torch copies environment variables into a repro script, which reaches the cache and then later traces."""
        return hide(original(*args, **kwargs), secret_values(os.environ))

    def _timed(self, operation: str, original: Original, cache: Any, *args: Any, **kwargs: Any) -> Any:
        if not compiler.is_remote(cache):
            start = time.perf_counter()
            try:
                return original(cache, *args, **kwargs)
            finally:
                self._local_seconds[operation].append(time.perf_counter() - start)
        self._remote_calls += 1
        name = type(cache).__name__
        write, wait = self.context.write, partial(CacheWaitRecord, name, operation)
        # A rank that is killed while it waits leaves only this record.
        write(CacheCallRecord(name, operation))
        start = time.perf_counter()
        try:
            value = original(cache, *args, **kwargs)
        except Exception as error:
            write(wait(time.perf_counter() - start, "error", type(error).__name__))
            raise
        seconds = time.perf_counter() - start
        if compiler.lost_connection(cache):
            write(wait(seconds, "error", "ConnectionError"))
        else:
            write(wait(seconds, "stored" if operation == "put" else "miss" if value is None else "hit"))
        return value

    on_cache_get, on_cache_put = partialmethod(_timed, "get"), partialmethod(_timed, "put")

    def finish(self) -> None:
        if not self._remote_calls:
            return
        with suppress(AttributeError, RuntimeError, ValueError):  # The counters need torch.distributed.
            counters = compiler.remote_wait_counters()
            for operation, counter in counters.items():  # torch also counts the local autotuning cache.
                counter["total_calls"] -= len(self._local_seconds[operation])
                counter["total_time_us"] -= round(1e6 * sum(self._local_seconds[operation]))
            self.context.write(CacheCountersRecord(counters))
