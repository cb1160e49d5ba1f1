"""Puts the probe into a rank, before the program's first line."""

from torchtitan_lite.probe import cache_waits, collectives, compile_cache, compile_trace, memory, profiler, training
from torchtitan_lite.probe.context import ProbeContext

INSTRUMENTS = (collectives, training, compile_cache, compile_trace, cache_waits, memory, profiler)


def install_probe(context: ProbeContext) -> None:
    for instrument in INSTRUMENTS:
        instrument.install(context)
