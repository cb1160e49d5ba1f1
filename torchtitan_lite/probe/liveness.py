"""Tells the watchdog how far a rank has come and, when asked, where it is.

A thread does it, because Python's signal handlers do not run while a collective waits.
"""

import contextlib
import ctypes
import faulthandler
import linecache
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import psutil

from torchtitan_lite.compat.training_loop import is_module_call
from torchtitan_lite.core.live import SNAPSHOT_REQUEST, STACK_SIGNAL, LiveFolder
from torchtitan_lite.probe.context import ProbeContext

LAUNCH = "launch"
CHECKPOINT = "checkpoint"
TEARDOWN = "teardown"

_POLL_SECONDS = 0.25

# The instrument that follows collectives puts its own functions here, so that this module works before torch loads.
count_collectives: Callable[[], int] = int
describe_collectives: Callable[[bool], dict[str, Any]] = lambda with_history: {}  # noqa: E731


class Reporter:
    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._live = LiveFolder(context.folders)
        self._name = f"rank{context.rank}"
        self._main_thread = threading.get_ident()
        self._reported: dict[str, Any] = {}
        self._ending: dict[str, Any] = {}
        self._frozen = False
        self._lock = threading.Lock()

    def start(self) -> None:
        self._stack_file = os.open(self._live.stack_file(self._name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        # gloo aborts on a message of the wrong size, and the sizes would die with the rank. faulthandler passes the
        # signal on to the handler before it, and `sleep(SIGABRT)` holds the abort off for 6 s while we take them down.
        libc = self._libc = ctypes.CDLL(None)
        faulthandler.disable()
        libc.signal(signal.SIGABRT, libc.sleep)
        os.register_at_fork(after_in_child=self._leave_fork)
        faulthandler.enable(self._stack_file)
        faulthandler.register(STACK_SIGNAL, self._stack_file)
        threading.Thread(target=self._watch, name="titan-test liveness", daemon=True).start()

    def program_ended(self, exit_frames: list[list[Any]]) -> None:
        """The frames are those of a call that cut the program short."""
        self._ending = {"ended": True, "exit_frames": exit_frames}
        self.report()

    def report(self) -> None:
        """Groups come and go under this thread's hands. When that spoils a report, the next one will do."""
        with self._lock, contextlib.suppress(Exception):
            self._report_progress()

    def snapshot(self) -> None:
        """Only the first one counts: later ones would show the job being taken down."""
        with self._lock, contextlib.suppress(Exception):
            if self._frozen:
                return
            self._report_progress()
            frame = sys._current_frames().get(self._main_thread)
            stack = list(traceback.walk_stack(frame)) if frame else []
            self._live.write(
                f"{self._name}.snapshot",
                frames=[[at.f_code.co_filename, line, at.f_code.co_name] for at, line in reversed(stack)],
                source=linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)[:200] if frame else "",
                **describe_collectives(True),
            )
            self._frozen = True

    def _leave_fork(self) -> None:
        if self._stack_file >= 0:  # A worker's crash is not the rank's.
            self._stack_file = -1
            faulthandler.disable()
            self._libc.signal(signal.SIGABRT, None)

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.report()
            with contextlib.suppress(OSError):
                if SNAPSHOT_REQUEST in self._live.names():
                    self.snapshot()
                if os.fstat(self._stack_file).st_size and "error: Aborted" in self._live.stack_text(self._name):
                    self.snapshot()
                    self._libc.signal(signal.SIGABRT, None)
                    os.abort()

    def _report_progress(self) -> None:
        phase = TEARDOWN if self._ending else self._context.phase
        progress = {
            "phase": phase,
            "steps_done": self._context.steps_done,
            "collectives": count_collectives(),
            "modules": len(sys.modules),
            "mebibytes": _mebibytes_moved() if phase == CHECKPOINT else 0,
            "in_model": self._place_in_model(),
            **self._ending,
        }
        if progress != self._reported:
            self._reported = progress
            last_words = describe_collectives(False) if self._ending else {}
            self._live.write(f"{self._name}.progress", **progress, **last_words)

    def _place_in_model(self) -> int:
        """It keeps changing in an evaluation loop, which takes no step. A rank that spins in a module keeps its own."""
        frame = sys._current_frames().get(self._main_thread)
        stack = list(traceback.walk_stack(frame)) if frame else []
        calls = [depth for depth, (at, _) in enumerate(stack) if is_module_call(at)]
        if not calls or not calls[0]:
            return 0
        return hash((stack[calls[0] - 1][0].f_code, *(line for _, line in stack[calls[0] :])))


def _mebibytes_moved() -> int:
    """A large checkpoint takes long, and is healthy for as long as it is being read or written."""
    try:
        counters = psutil.Process().io_counters()
        return (counters.read_chars + counters.write_chars) >> 20
    except (AttributeError, psutil.Error, OSError):
        return 0
