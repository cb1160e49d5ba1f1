"""Puts the probe into a rank, before the program's first line."""

from torchtitan_lite.probe import collectives
from torchtitan_lite.probe.context import ProbeContext

INSTRUMENTS: tuple[object, ...] = (collectives,)


def install_probe(context: ProbeContext) -> None:
    for instrument in INSTRUMENTS:
        instrument.install(context)  # type: ignore[attr-defined]
