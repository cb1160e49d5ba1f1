"""The folder through which a running job and its watchdog talk. Files work across machines too.

<name>.process     the keeper of a process: whether it is stopped, and how it ended
<name>.leftovers   a keeper: the descendants that it had to end
rank<N>.progress   the rank: its phase and its counters
rank<N>.snapshot   the rank, when asked, crashed or done: its stack and its last collectives
rank<N>.error      the rank: the exception that ended the program
rank<N>.stack      faulthandler's text, from a rank that cannot run Python any more
snapshot, stop     the watchdog's requests
heartbeat          the runner, under Slurm: it is still there
master, node<N>    a Slurm node: the store's address, and whether the node has begun or is done
"""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path
from typing import Any

from torchtitan_lite.core.files import write_atomically
from torchtitan_lite.core.folders import JobFolders

LIVE_VERSION = 1
SNAPSHOT_REQUEST = "snapshot"
STOP_REQUEST = "stop"
HEARTBEAT = "heartbeat"

# Trainers use SIGUSR1 and SIGUSR2 for preemption.
STACK_SIGNAL = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else signal.SIGINFO  # type: ignore[attr-defined]


class LiveFolder:
    def __init__(self, folders: JobFolders) -> None:
        self.path = folders.records / "live"

    def reset(self) -> None:
        self.remove()
        self.path.mkdir(parents=True, exist_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def write(self, name: str, /, **fields: Any) -> None:
        """A full disk must not keep anyone from ending a job, so a failed write is passed over."""
        with contextlib.suppress(OSError):
            write_atomically(self.path / name, json.dumps({"version": LIVE_VERSION, **fields}))

    def read(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.path / name).read_bytes())
        except (OSError, ValueError):
            return {}

    def names(self) -> set[str]:
        """Listing a folder makes an NFS client look again, where asking for one name may not."""
        try:
            return set(os.listdir(self.path))
        except OSError:
            return set()

    def stack_file(self, name: str) -> Path:
        return self.path / f"{name}.stack"

    def stack_text(self, name: str) -> str:
        try:
            return self.stack_file(name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""
