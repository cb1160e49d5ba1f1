"""Private parts of torch's compiler: where the probe watches it, and the state that it keeps in a process."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

LOCAL_CACHE_BACKENDS = {"LocalCacheBackend", "_LocalAutotuneCacheBackend"}  # The second is torch 2.11's.


def never_trace(function: Callable[..., Any], trace_callees: bool = False) -> None:
    """Dynamo skips the function's frame. Unlike `torch.compiler.disable`, this costs nothing per call."""
    import torch

    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    callees = frames._FrameAction.DEFAULT if trace_callees else skip
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))


def add_trace_handler(handler: logging.Handler) -> None:
    """Send the handler what `TORCH_TRACE` would write. torch reads that variable only at import."""
    from torch._logging import _internal

    forget_traced_strings()
    handler.setFormatter(_internal.TorchLogsFormatter(trace=True))
    # torch's own handler removes itself while logging iterates over the list, so a later handler would miss a record.
    _internal.trace_log.handlers.insert(0, handler)


def forget_traced_strings() -> None:
    """A trace writes each file name only once, and a forked process inherits the table of names already written."""
    from torch._logging import structured

    structured.INTERN_TABLE.clear()
    structured.DUMPED_FILES.clear()


def is_remote(cache: Any) -> bool:
    """Local caches share the remote ones' base class."""
    return type(cache.backend).__name__ not in LOCAL_CACHE_BACKENDS


def lost_connection(cache: Any) -> bool:
    """torch swallows a connection error, drops its client, and reports a miss or a successful put from then on."""
    return getattr(cache.backend, "_redis", True) is None


def remote_wait_counters() -> dict[str, dict[str, int]]:
    """torch's own count and time of remote gets and puts, over all kinds of cache."""
    import json

    import torch

    c10d = torch._C._distributed_c10d

    class Request(c10d._Request):  # type: ignore[name-defined]
        def body(self) -> bytes:
            return b""

        def params(self) -> dict[str, str]:
            return {}

    class Response(c10d._Response):  # type: ignore[name-defined]
        content: str | bytes = "{}"

        def set_content(self, content: str | bytes, content_type: str) -> None:
            self.content = content

        def set_status(self, status: int) -> None:
            pass

    response = Response()
    c10d._get_handler("wait_counter_values")(Request(), response)  # type: ignore[attr-defined]
    counters = json.loads(response.content)
    prefix = "pytorch.remote_cache."
    return {name.removeprefix(prefix): value for name, value in counters.items() if name.startswith(prefix)}


def profiler_is_on() -> bool:
    return bool(getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False))


def span_if_profiling(name: str) -> AbstractContextManager[Any]:
    """`record_function(name)` while a profiler runs. At other times it would only cost time."""
    if not profiler_is_on():
        return nullcontext()
    from torch.profiler import record_function

    return record_function(name)


def find_backend(name: str) -> Callable[..., Any]:
    from torch._dynamo import lookup_backend

    return lookup_backend(name)


# The modules that torch imports only at the first compile, or when it first hashes a graph.
_LATE_MODULES = (
    "networkx",
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.cpp",
    "torch._inductor.codegen.wrapper",
    "torch._inductor.scheduler",
    "torch._functorch._aot_autograd.autograd_cache",
    "torch._dynamo.repro.after_aot",
    "torch._dynamo.repro.after_dynamo",
)


def load_compiler() -> None:
    from torch._inductor.codecache import torch_key

    for name in _LATE_MODULES:
        import_module(name)
    torch_key()


@contextmanager
def throwaway_compiles() -> Iterator[None]:
    """Compile with no worker threads and no remote cache, then forget frames, compile ids and counters."""
    import torch
    from torch._dynamo import utils
    from torch._functorch import config as autograd_config
    from torch._inductor import config, metrics, remote_cache

    try:
        with (
            config.patch(compile_threads=1, fx_graph_remote_cache=False),
            autograd_config.patch(enable_remote_autograd_cache=False),
        ):
            yield
    finally:
        torch.compiler.reset()
        utils.counters.clear()
        utils.clear_compilation_metrics()
        metrics.reset()
        remote_cache.cache_stats._stats.clear()
        forget_traced_strings()


def count_instructions(work: Callable[[], object]) -> int | None:
    """None where the counters do not work, as in most containers and virtual machines."""
    from torch._C import _instruction_counter

    try:
        descriptor = _instruction_counter.start()
    except RuntimeError:
        return None
    if descriptor < 0:  # torch reports most failures only so, and would go on to count 2**64 - 1.
        return None
    work()
    count = int(_instruction_counter.end(descriptor))
    return count if 0 < count < 2**63 else None
