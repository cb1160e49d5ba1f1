"""What the system offers for keeping hold of descendants. The guarantees need Linux."""

import contextlib
import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends, whatever session it has moved to."""
    if sys.platform == "linux":
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    if sys.platform == "linux":
        libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def fork(function: Callable[[], int | None]) -> int:
    """Run the function in a child, which exits with its result and never returns into the caller's code."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        code = function() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def kill_descendants() -> list[str]:
    """Kill and reap all that is below this process, and say what it was.

    Only children are signalled: the id of a child that has not been reaped cannot pass to a stranger.
    Their own children then become ours, and go in the next round.
    """
    killed = []
    spared: set[int] = set()
    while children := [child for child in psutil.Process().children() if child.pid not in spared]:
        for child in children:
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    killed.append(f"{child.name()} (pid {child.pid})")
            try:
                os.kill(child.pid, signal.SIGKILL)
                os.waitpid(child.pid, 0)
            except PermissionError:
                spared.add(child.pid)
            except (ProcessLookupError, ChildProcessError):
                pass
    return killed


def oom_kills() -> int:
    """How many processes of this control group the kernel has killed for want of memory."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/cgroup") as groups:
        for line in groups:
            _, controllers, path = line.strip().split(":", 2)
            counters = {"": f"{path}/memory.events", "memory": f"/memory{path}/memory.oom_control"}
            if controllers in counters and os.path.exists(file := "/sys/fs/cgroup" + counters[controllers]):
                with open(file) as events:
                    return sum(int(event.split()[1]) for event in events if event.startswith("oom_kill "))
    return 0
