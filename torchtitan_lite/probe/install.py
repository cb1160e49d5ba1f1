"""Installs the probe's instruments in a rank, before the program's first line."""

from torchtitan_lite.probe import (
    branches,
    collectives,
    compiler,
    cuda_on_cpu,
    device,
    fake_world,
    files,
    lints,
    memory,
    profiler,
    replay,
    resumes,
    training,
)
from torchtitan_lite.probe.context import ProbeContext

INSTRUMENTS = (
    files,
    cuda_on_cpu,
    collectives,
    training,
    device,
    lints,
    replay,
    compiler,
    memory,
    profiler,
    branches,
    resumes,
    fake_world,
)


def install_probe(context: ProbeContext) -> None:
    for instrument in INSTRUMENTS:
        instrument.install(context)
