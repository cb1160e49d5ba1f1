"""Lets one process compile a graph while the others that need it wait, and then find it in the cache.

torch does this for each C++ kernel, but lowers and schedules the whole graph in every rank.
"""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torchtitan_lite.compat.interception import Target, intercept

COMPILE_GRAPH: Target = ("torch._inductor.compile_fx", "_compile_fx_inner")
LOAD_GRAPH: Target = ("torch._inductor.codecache", "FxGraphCache.load_with_key")

# The lock only saves work, so a holder that is stuck, or that needs its peers, delays them by this and no more.
_PATIENCE_SECONDS = 120

_compiling = threading.local()


def compile_each_graph_once() -> None:
    intercept(COMPILE_GRAPH, _compile_graph)
    intercept(LOAD_GRAPH, _load_graph)


def _compile_graph(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outer = getattr(_compiling, "locks", None)
    with ExitStack() as _compiling.locks:
        try:
            return original(*args, **kwargs)
        finally:
            _compiling.locks = outer


def _load_graph(original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
    from filelock import FileLock
    from torch._inductor import codecache, config

    locks = getattr(_compiling, "locks", None)
    if locks is not None and config.fx_graph_cache:
        lock = FileLock(os.path.join(codecache.get_lock_dir(), f"{key}.graph.lock"), timeout=_PATIENCE_SECONDS)
        with suppress(OSError):  # A timeout is one.
            lock.acquire()
            locks.callback(lock.release)
            if os.listdir(codecache.FxGraphCache._get_tmp_dir_for_key(key)):
                lock.release()  # All can load it at once.
    return original(key, *args, **kwargs)
