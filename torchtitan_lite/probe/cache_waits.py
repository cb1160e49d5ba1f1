"""Times each get and put on a remote compile cache."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torchtitan_lite.compat import compiler
from torchtitan_lite.compat.interception import intercept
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
        self._local_calls = 0

    def call(self, operation: str, original: Callable[..., Any], cache: Any, *args: Any, **kwargs: Any) -> Any:
        if not compiler.is_remote(cache):
            self._local_calls += 1
            return original(cache, *args, **kwargs)
        self._remote_calls += 1
        name = type(cache).__name__
        write = partial(self._context.write, "cache_wait", cache=name, operation=operation)
        # A rank that is killed while it waits leaves only this record.
        self._context.write("cache_call", cache=name, operation=operation)
        start = time.perf_counter()
        try:
            value = original(cache, *args, **kwargs)
        except Exception as error:
            write(seconds=time.perf_counter() - start, outcome="error", error=type(error).__name__)
            raise
        seconds = time.perf_counter() - start
        if compiler.lost_connection(cache):
            write(seconds=seconds, outcome="error", error="ConnectionError")
        else:
            write(seconds=seconds, outcome="stored" if operation == "put" else "miss" if value is None else "hit")
        return value

    def write_torch_counters(self) -> None:
        # torch's counters mix in the local autotuning cache, and are absent from a build without torch.distributed.
        if self._remote_calls and not self._local_calls:
            with suppress(AttributeError, RuntimeError, ValueError):
                self._context.write("cache_counters", counters=compiler.remote_wait_counters())
