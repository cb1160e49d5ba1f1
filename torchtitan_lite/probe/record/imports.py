"""Tells the warm launcher which installed modules the program imports, so that later jobs can start with them."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from inspect import getattr_static
from typing import TYPE_CHECKING

from torchtitan_lite.core.live import Imports, LiveFolder
from torchtitan_lite.probe.context import Instrument, ProbeContext

if TYPE_CHECKING:
    from torch.optim import Optimizer


class ImportRecorder(Instrument):
    """It is also a finder on `sys.meta_path` that finds nothing, which shows it the order in which imports begin."""

    subject, setting = "imports", "record_imports"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._installed = tuple(folder + os.sep for folder in sys.path if folder.endswith("-packages"))
        self._names: dict[str, None] = {}
        self._environment = _environment()
        self._set_by_program: set[bytes] = set()
        self._programs = {"torchtitan_lite"}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> None:
        self._names[name] = None
        if (now := _environment()) != self._environment:
            if not any(self._being_imported()):  # A library would set its own variables in the server too.
                self._set_by_program.update(key for key, _ in now.items() ^ self._environment.items())
            self._environment = now

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self._programs.update(self._being_imported())  # A server that imported these would train.

    def finish(self) -> None:
        names = [name for name in list(self._names) if name.partition(".")[0] not in self._programs]
        imports = Imports([*filter(self._is_installed, names)], sorted(map(os.fsdecode, self._set_by_program)))
        if self.context.is_recording:
            LiveFolder(self.context.folders).write(f"rank{self.context.rank}.imports", imports)

    def _being_imported(self) -> Iterator[str]:
        """The installed packages."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            name, code = frame.f_globals.get("__name__", "__main__"), frame.f_code
            if code.co_name == "<module>" and name != "__main__" and code.co_filename.startswith(self._installed):
                yield name.partition(".")[0]

    def _is_installed(self, name: str) -> bool:
        # A lazy module would act on a plain lookup.
        file = getattr_static(sys.modules.get(name), "__file__", None)
        return isinstance(file, str) and file.startswith(self._installed)


def _environment() -> dict[bytes, bytes]:
    """Through the mapping's own methods, a copy for each of thousands of modules would take a noticeable time."""
    return dict(vars(os.environ).get("_data", {}))
