"""Reports a rank's progress to the watchdog, and its stack on request.

A thread does it, because Python's signal handlers do not run while a collective waits.
"""

import contextlib
import ctypes
import faulthandler
import linecache
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import FrameType

import psutil

from torchtitan_lite.compat.training_loop import is_module_call
from torchtitan_lite.core.live import (
    CHECKPOINT,
    SNAPSHOT_REQUEST,
    STACK_SIGNAL,
    TEARDOWN,
    Communication,
    Frame,
    LiveFolder,
    Progress,
    Snapshot,
)
from torchtitan_lite.probe.context import Instrument, ProbeContext

_POLL_SECONDS = 0.25
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


class Reporter(Instrument):
    def __init__(self, context: ProbeContext, name: str) -> None:
        super().__init__(context)
        self._live = LiveFolder(context.folders)
        self._name = name
        self._main_thread = threading.get_ident()
        self._scheduler_statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._reported: Progress | None = None
        self._exit_frames: list[Frame] | None = None
        self._has_snapshot = False
        self._lock = threading.Lock()
        self._import_seconds: dict[str, float] = defaultdict(float)
        self._cpu_seconds = time.process_time()

    def start(self) -> None:
        self._stack_file = os.open(
            self._live.path / f"{self._name}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666
        )
        # gloo aborts on a message of the wrong size, and the sizes would be lost. faulthandler passes the
        # signal to the previous handler, and `sleep(SIGABRT)` delays the abort by 6 s, for the snapshot.
        libc = self._libc = ctypes.CDLL(None)
        faulthandler.disable()
        libc.signal(signal.SIGABRT, libc.sleep)
        os.register_at_fork(after_in_child=self._disable_in_fork)
        faulthandler.enable(self._stack_file)
        faulthandler.register(STACK_SIGNAL, self._stack_file)
        threading.Thread(target=self._watch, name="titan-test liveness", daemon=True).start()

    def stop(self) -> None:
        """Keep the thread out of torch from now on, and let an abort take effect at once."""
        self._lock.acquire()
        faulthandler.disable()
        self._libc.signal(signal.SIGABRT, None)
        faulthandler.enable(self._stack_file)

    def program_ended(self, exit_frames: list[Frame]) -> None:
        """`exit_frames` is the stack of a `sys.exit(0)` that ended the program early, if one did."""
        self._exit_frames = exit_frames
        self.report()

    def finish(self) -> None:
        """The parent of spawned workers learns from this report that they trained, also when `max_steps` ends them."""
        self.report()

    def report(self) -> None:
        """A report may fail while the main thread creates or destroys a group. The next one replaces it."""
        with self._lock, contextlib.suppress(Exception):
            self._report_progress()

    def snapshot(self) -> None:
        """Only the first snapshot is written: later ones would show the job being killed."""
        with self._lock, contextlib.suppress(Exception):
            if self._has_snapshot:
                return
            self._report_progress()
            stack = self._main_stack()
            frames = [Frame(at.f_code.co_filename, line or 0, at.f_code.co_name) for at, line in reversed(stack)]
            source_line = linecache.getline(frames[-1].file, frames[-1].line)[:200] if frames else ""
            self._live.write(f"{self._name}.snapshot", Snapshot(frames, source_line, self._communication(True)))
            self._has_snapshot = True

    def _disable_in_fork(self) -> None:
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
        ended = self._exit_frames is not None
        phase = TEARDOWN if ended else self.context.phase
        previous = self._reported or Progress()
        self._sample_imports(len(sys.modules) != previous.imported_modules)
        progress = Progress(
            phase=phase,
            steps_done=self.context.steps_done,
            collectives=self.context.collectives.total() if self.context.collectives else 0,
            imported_modules=len(sys.modules),
            checkpoint_mib=_io_mib() if phase == CHECKPOINT else 0,
            position_in_model=previous.position_in_model,
            ended=ended,
            exit_frames=self._exit_frames or [],
            import_seconds=dict(self._import_seconds),
            starved_seconds=self._starved_seconds(),
        )
        if progress == previous:  # Walking the stack slows the main thread, so it is the last sign of progress to try.
            progress = replace(progress, position_in_model=self._position_in_model())
        if progress != self._reported or progress.starved_seconds != previous.starved_seconds:
            self._reported = progress
            communication = self._communication(False) if ended else None
            self._live.write(f"{self._name}.progress", replace(progress, communication=communication))

    def _communication(self, with_history: bool) -> Communication:
        return self.context.collectives.describe(with_history) if self.context.collectives else Communication()

    def _starved_seconds(self) -> int:
        try:
            return int(self._scheduler_statistics.read_bytes().split()[1]) // 10**9
        except OSError:
            return 0

    def _main_stack(self) -> list[tuple[FrameType, int]]:
        """Innermost first."""
        frame = sys._current_frames().get(self._main_thread)
        return list(traceback.walk_stack(frame)) if frame else []

    def _sample_imports(self, is_importing: bool) -> None:
        """Charge the CPU time since the last report to the outermost installed module that is being imported."""
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        if not is_importing or self.context.steps_done:
            return
        for frame, _ in reversed(self._main_stack()):
            name = frame.f_globals.get("__name__", "__main__")
            if (
                frame.f_code.co_name == "<module>"
                and name != "__main__"
                and _INSTALLED.search(frame.f_code.co_filename)
            ):
                if name.partition(".")[0] not in ("torch", "torchtitan_lite"):
                    self._import_seconds[name] += self._cpu_seconds - before
                return

    def _position_in_model(self) -> int:
        """Changes during an evaluation loop, which takes no steps, but not while a rank spins inside one module."""
        stack = self._main_stack()
        calls = [depth for depth, (at, _) in enumerate(stack) if is_module_call(at)]
        if not calls or not calls[0]:
            return 0
        return hash((stack[calls[0] - 1][0].f_code, *(line for _, line in stack[calls[0] :])))


def _io_mib() -> int:
    """A large checkpoint is slow, and counts as progress while it is being read or written."""
    try:
        counters = psutil.Process().io_counters()
        return (counters.read_chars + counters.write_chars) >> 20
    except (psutil.Error, OSError):
        return 0
