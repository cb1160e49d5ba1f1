"""Installs the probe's instruments in a rank, before the program's first line."""

from torchtitan_lite.probe import (
    collectives,
    compiler,
    cuda_on_cpu,
    device,
    files,
    hand_updates,
    lints,
    memory,
    profiler,
    replay,
    resumes,
    training,
)
from torchtitan_lite.probe.context import ProbeContext
from torchtitan_lite.probe.control import fake_world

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
    resumes,
    hand_updates,
    fake_world,
)


def install_probe(context: ProbeContext) -> None:
    for instrument in INSTRUMENTS:
        instrument.install(context)
