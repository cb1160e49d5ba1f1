"""Keeps a job from deadlocking or aborting as it ends, on a machine with more ranks than cores.

A gloo worker thread needs the GIL to free its last operation. When DDP has the last reference to the group, it joins
that thread while it holds the GIL, so a worker that has not been scheduled by then hangs the rank. A worker that asks
for the GIL while the interpreter shuts down aborts the process.
"""

import contextlib
import time
from pathlib import Path

_TIMEOUT_SECONDS = 5.0


def let_workers_finish() -> None:
    workers = [task for task in Path("/proc/self/task").glob("*") if b"(pt_gloo_runloop)" in _status(task)]
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while workers and time.monotonic() < deadline:
        time.sleep(0.001)  # This releases the GIL. A worker that waits for it does not show as running before that.
        if not any(b") R " in _status(worker) for worker in workers):
            return


def _status(task: Path) -> bytes:
    with contextlib.suppress(OSError):
        return (task / "stat").read_bytes()
    return b""
