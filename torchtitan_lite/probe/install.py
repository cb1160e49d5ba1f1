"""Installs the probe in a rank, before the program's first line."""

from collections.abc import Iterable

import wrapt

from torchtitan_lite.probe import cuda_on_cpu
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.control.fake_world import set_world_size
from torchtitan_lite.probe.patches import apply_patches
from torchtitan_lite.probe.record.compiler import CompileRecorder
from torchtitan_lite.probe.record.files import FileJournal
from torchtitan_lite.probe.record.memory import MemoryRecorder

EARLY_INSTRUMENTS: list[type[Instrument]] = [FileJournal, CompileRecorder, MemoryRecorder]
"""These watch the import of torch too. `instruments.py` has the others."""


def install_probe(context: ProbeContext) -> None:
    def torch_imported(_torch: object) -> None:
        from torchtitan_lite.probe.instruments import INSTRUMENTS

        _start(context, INSTRUMENTS)

    cuda_on_cpu.install(context)
    set_world_size(context.settings)
    _start(context, EARLY_INSTRUMENTS)
    # The program imports torch itself, since it may first set variables that torch reads at import.
    wrapt.register_post_import_hook(torch_imported, "torch")


def _start(context: ProbeContext, classes: Iterable[type[Instrument]]) -> None:
    instruments = []
    for kind in (kind for kind in classes if kind.is_wanted(context.settings)):
        with context.guard(kind.subject, kind.writes):
            instruments.append(kind(context))
            context.add(instruments[-1])
    apply_patches(instruments)
