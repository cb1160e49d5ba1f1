"""Points the rank's compiler at the job's caches."""

from torchtitan_lite.compat import graph_locks, inductor_cache
from torchtitan_lite.probe.context import ProbeContext


def install(context: ProbeContext) -> None:
    inductor_cache.adopt_environment()
    inductor_cache.mend_damaged_entries()
    # On GPUs a graph names its device, so ranks seldom share one.
    if context.device == "cpu":
        graph_locks.compile_each_graph_once()
