"""What the probe's instruments share inside one rank."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import RECORDS_VERSION, Record, StartRecord


@dataclass(frozen=True)
class ProbeSettings:
    profile: bool = False
    deterministic: bool = False
    record_state: bool = False
    """Also record checksums of the optimizer and random state, which an exact resume is held to."""
    record_buffers: bool = False
    hooks: tuple[str, ...] = ()


class ProbeContext:
    """An instrument is a module with `install(context)`. It writes records and listens for steps."""

    def __init__(self, settings: ProbeSettings, folders: JobFolders, rank: int, device: str) -> None:
        self.settings = settings
        self.folders = folders
        self.rank = rank
        self.device = device
        self.steps_done = 0
        self.step_listeners: list[Callable[[int], None]] = []
        self.exit_listeners: list[Callable[[], None]] = []
        self._phases: list[str] = []
        self._lock = threading.RLock()
        folders.records.mkdir(parents=True, exist_ok=True)
        self._file = folders.record_file(rank).open("w", encoding="utf-8")
        self.write(StartRecord(RECORDS_VERSION, rank))

    def write(self, record: Record) -> None:
        """Append a record and flush it, so that it outlives a crash."""
        fields = {"kind": record.kind, "time": time.time(), **vars(record)}
        line = json.dumps(fields, separators=(",", ":"), default=vars)
        with self._lock:
            self._file.write(line + "\n")
            self._file.flush()

    def finish_step(self) -> None:
        self.steps_done += 1
        for listener in self.step_listeners:
            listener(self.steps_done)

    def finish(self) -> None:
        """The program has returned or raised."""
        while self.exit_listeners:
            self.exit_listeners.pop()()

    @property
    def phase(self) -> str:
        for name in self._phases[-1:]:
            return name
        return "steps" if self.steps_done else "start-up"

    @contextmanager
    def in_phase(self, name: str) -> Iterator[None]:
        self._phases.append(name)
        try:
            yield
        finally:
            self._phases.remove(name)
