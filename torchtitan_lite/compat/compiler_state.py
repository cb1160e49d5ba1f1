"""The state that torch's compiler keeps in a process."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from torchtitan_lite.compat.compiler import forget_traced_strings

# What a first compile imports, and what hashing a graph does.
LATE_MODULES = (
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

    for name in LATE_MODULES:
        import_module(name)
    torch_key()


@contextmanager
def leaving_no_trace() -> Iterator[None]:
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
