"""Times each get and put on a remote compile cache."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torchtitan_lite.compat import compiler
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.core.records import CacheCallRecord, CacheCountersRecord, CacheWaitRecord
from torchtitan_lite.probe.context import ProbeContext


def install(context: ProbeContext) -> None:
    timer = _Timer(context)
    intercept(compiler.REMOTE_GET, partial(timer.call, "get"))
    intercept(compiler.REMOTE_PUT, partial(timer.call, "put"))
    context.exit_listeners.append(timer.write_torch_counters)


class _Timer:
    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._remote_calls = 0
        self._local_seconds: dict[str, list[float]] = defaultdict(list)

    def call(self, operation: str, original: Callable[..., Any], cache: Any, *args: Any, **kwargs: Any) -> Any:
        if not compiler.is_remote(cache):
            start = time.perf_counter()
            try:
                return original(cache, *args, **kwargs)
            finally:
                self._local_seconds[operation].append(time.perf_counter() - start)
        self._remote_calls += 1
        name = type(cache).__name__
        write, wait = self._context.write, partial(CacheWaitRecord, name, operation)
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

    def write_torch_counters(self) -> None:
        if not self._remote_calls:
            return
        with suppress(AttributeError, RuntimeError, ValueError):  # A build without torch.distributed has none.
            counters = compiler.remote_wait_counters()
            for operation, counter in counters.items():  # torch mixes in the local autotuning cache.
                counter["total_calls"] -= len(self._local_seconds[operation])
                counter["total_time_us"] -= round(1e6 * sum(self._local_seconds[operation]))
            self._context.write(CacheCountersRecord(counters))
