"""Stops a job at a step, for `max_steps` and for a script's resumes.

A job stops just before the update that would exceed its limit. By then the script has saved whatever it saves after
its last step, and every rank has finished the backward pass, so that none waits for another.
"""

import contextlib
import multiprocessing.util
import os
import shutil
import signal
import sys
import threading
import time
from typing import Any

import torch.distributed as dist

from torchtitan_lite.core.live import LIMIT_REACHED, LiveFolder
from torchtitan_lite.core.records import StopRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.record.state import RESUMED
from torchtitan_lite.probe.step import Update

_POLL_SECONDS = 0.05
# How long a rank may take to reach the limit after another has. One that takes no steps, as under `join()`, never does.
_STRAGGLER_SECONDS = 20.0


class Stop(Instrument):
    """Ends the process as a preemption would: the script's `finally` blocks and exit handlers do not run."""

    subject, writes = "max_steps", (StopRecord,)
    setting = "controls.stop"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._limit = context.settings.controls.stop or 0
        self._live = LiveFolder(context.folders)
        self._saves: list[Any] = []
        self._stopping = threading.Lock()
        self._has_ended = False
        self._workers_folder: str | None = None
        context.stop = self._stop
        threading.Thread(target=self._follow_other_ranks, name="titan-test max_steps", daemon=True).start()

    def before_update(self, update: Update) -> None:
        # Ranks that restored different steps must still stop together.
        resumed = [name.removeprefix(RESUMED) for name in self._live.names() if name.startswith(RESUMED)]
        if max(map(int, resumed), default=0) + self.context.steps_done >= self._limit:
            self._stop()

    def finish(self) -> None:
        self._has_ended = True
        if self.context.is_recording and not self._stopping.locked():
            self._live.write(f"rank{self.context.rank}.left")

    def on_async_save(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        response = original(*args, **kwargs)
        future = getattr(response, "upload_completion", response)
        self._saves = [*(save for save in self._saves if not save.done()), future]
        return response

    def on_new_process(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """A worker that inherits this folder makes none of its own, which killing the worker would leave behind."""
        self._workers_folder = multiprocessing.util.get_temp_dir()
        original(*args, **kwargs)

    def _follow_other_ranks(self) -> None:
        while LIMIT_REACHED not in self._live.names():
            time.sleep(1)
        time.sleep(_STRAGGLER_SECONDS)
        if not self._has_ended and _world_size() > 1:
            self._stop()

    def _stop(self) -> None:
        with self._stopping:
            # A checkpoint that is cut off in some runs and whole in others would make the test flaky.
            for save in self._saves:
                with contextlib.suppress(Exception):
                    save.result()
            self.context.write(StopRecord(self.context.steps_done))
            self.context.finish()
            self._live.write(LIMIT_REACHED)
            self._live.write(f"rank{self.context.rank}.left")
            # A peer may still be receiving this rank's part of the last collective.
            while (size := _world_size()) > 1 and sum(name.endswith(".left") for name in self._live.names()) < size:
                time.sleep(_POLL_SECONDS)
            _end_process(self._workers_folder)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _end_process(workers_folder: str | None) -> None:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A data loader raises when one of its workers dies.
    try:
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join(1)
        if workers_folder:
            shutil.rmtree(workers_folder, ignore_errors=True)
    finally:
        os._exit(0)
