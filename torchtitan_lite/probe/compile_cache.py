"""Points the rank's compiler at the job's caches."""

from torchtitan_lite.compat import inductor_cache
from torchtitan_lite.probe.context import ProbeContext


def install(context: ProbeContext) -> None:
    inductor_cache.adopt_environment()
    inductor_cache.mend_damaged_entries()
