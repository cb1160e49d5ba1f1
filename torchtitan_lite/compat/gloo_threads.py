"""Keeps a job from deadlocking or aborting as it ends, on a machine with more ranks than cores.

A gloo worker needs the interpreter's lock to drop its last operation. When DDP is the last to hold the group, it joins
that worker while it has the lock. So a worker that has not had its turn on a core by then hangs the rank.
One that asks for the lock while the interpreter shuts down aborts it.
"""

import contextlib
import time
from pathlib import Path

_PATIENCE_SECONDS = 5.0


def let_workers_finish() -> None:
    workers = [task for task in Path("/proc/self/task").glob("*") if b"(pt_gloo_runloop)" in _status(task)]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while workers and time.monotonic() < deadline:
        time.sleep(0.001)  # One that waits for the lock counts as running only once it has been let go.
        if not any(b") R " in _status(worker) for worker in workers):
            return


def _status(task: Path) -> bytes:
    with contextlib.suppress(OSError):
        return (task / "stat").read_bytes()
    return b""
