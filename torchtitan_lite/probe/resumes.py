"""The instrument for `max_steps` and for a script's resumes: it stops a job at a step, and records what was restored.

A job stops just before the update that would exceed its limit. By then the script has saved whatever it saves after
its last step, and every rank has finished the backward pass, so that none waits for another.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing.util
import os
import shutil
import signal
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.core.live import LIMIT_REACHED, LiveFolder
from torchtitan_lite.core.records import ResumeRecord, StateRecord, StopRecord
from torchtitan_lite.probe.context import ProbeContext, Unreadable

if TYPE_CHECKING:
    from torch.optim import Optimizer

_POLL_SECONDS = 0.05
# How long a rank may take to reach the limit after another has. One that takes no steps, as under `join()`, never does.
_STRAGGLER_SECONDS = 20.0


def install(context: ProbeContext) -> None:
    states = _StateRecorder(context) if context.settings.checksum_around_updates else None
    if limit := context.settings.controls.stop:
        _Stopper(context, limit, states)


class _StateRecorder:
    """Checksums around each update. A later job finds among them the step that its checkpoint came from."""

    def __init__(self, context: ProbeContext) -> None:
        self.steps_before = 0
        """The test's steps that came before this job's first."""
        self._context = context
        self._has_started = False
        context.before_update_listeners.append(self._before_update)
        context.after_update_listeners.append(self._after_update)

    def _before_update(self, optimizer: Optimizer) -> None:
        state = self._read(optimizer, is_after=False)
        if not self._has_started and self._context.folders.run > 1:
            self._find_restored_step(state)
        self._has_started = True
        self._write(state)

    def _after_update(self, optimizer: Optimizer) -> None:
        self._write(self._read(optimizer, is_after=True))

    def _write(self, state: StateRecord) -> None:
        self._context.write(replace(state, step=self.steps_before + self._context.steps_done + 1))

    def _read(self, optimizer: Optimizer, is_after: bool) -> StateRecord:
        from torchtitan_lite.probe.parameters import parameters_of

        tensors = parameters_of(optimizer)
        tracked = self._context.parameters.track(tensors)
        weights = _checksum(entry.values for entry in tracked)
        by_key: Counter[str] = Counter()
        for position, tensor in enumerate(tensors):
            for key, value in optimizer.state.get(tensor, {}).items():
                by_key[str(key)] += (2 * position + 1) * _value_checksum(value)
        optimizer_state = {key: total % 2**32 for key, total in by_key.items() if total}
        return StateRecord(0, is_after, tracked[0].name if tracked else "", weights, optimizer_state)

    def _find_restored_step(self, state: StateRecord) -> None:
        earlier = list(self._states_of_previous_job())
        same_weights = [
            old for old in earlier if (old.first_parameter, old.weights) == (state.first_parameter, state.weights)
        ]
        # A step at a learning rate of 0 leaves the weights as they were, but not the optimizer's state.
        best = max(
            same_weights,
            key=lambda old: (old.optimizer == state.optimizer, old.steps_done == 0, old.steps_done),
            default=None,
        )
        last_step = max((old.steps_done for old in earlier), default=0)
        self.steps_before = best.steps_done if best else last_step
        self._context.write(ResumeRecord(best.steps_done if best else None))
        LiveFolder(self._context.folders).write(f"resumed.{self.steps_before}")

    def _states_of_previous_job(self) -> Iterator[StateRecord]:
        folders = self._context.folders
        path = replace(folders, run=folders.run - 1).record_file(self._context.rank)
        with contextlib.suppress(FileNotFoundError), path.open(encoding="utf-8") as lines:
            for fields in map(json.loads, lines):
                if fields.pop("kind") == StateRecord.kind:
                    del fields["time"]
                    yield StateRecord(**fields)


def _checksum(readers: Iterator[Callable[[], Any]]) -> int:
    total = 0
    for read in readers:
        with contextlib.suppress(Unreadable):  # The step recorder reports it.
            total = zlib.crc32(str(_value_checksum(read())).encode(), total)
    return total


def _value_checksum(value: Any) -> int:
    """0 for a tensor of zeros, so that state which is allocated early equals state which is absent."""
    import torch

    from torchtitan_lite.probe.fingerprints import checksums, dense_values

    if isinstance(value, torch.Tensor):
        with contextlib.suppress(Unreadable):
            local = dense_values(value).detach()
            if local.dim() == 0 and not local.is_complex():
                value = float(local)  # Loading may change a step counter's type.
            elif local.numel():
                return int(checksums(local.reshape(1, -1))[0])
    return zlib.crc32(repr(float(value)).encode()) if isinstance(value, int | float) and value else 0


class _Stopper:
    """Ends the process as a preemption would: the script's `finally` blocks and exit handlers do not run."""

    def __init__(self, context: ProbeContext, limit: int, states: _StateRecorder | None) -> None:
        self._context = context
        self._limit = limit
        self._states = states
        self._live = LiveFolder(context.folders)
        self._saves: list[Any] = []
        self._stopping = threading.Lock()
        self._has_ended = False
        self._workers_folder: str | None = None
        context.before_update_listeners.append(self._before_update)
        context.exit_listeners.append(self._program_ended)
        context.stop = self._stop
        intercept(("torch.distributed.checkpoint", "async_save"), self._async_save)
        intercept(("multiprocessing.process", "BaseProcess.__init__"), self._process_created)
        threading.Thread(target=self._follow_other_ranks, name="titan-test max_steps", daemon=True).start()

    def _before_update(self, _optimizer: Optimizer) -> None:
        # Ranks that restored different steps must still stop together.
        resumed = [name.partition(".")[2] for name in self._live.names() if name.startswith("resumed.")]
        if max(map(int, resumed), default=0) + self._context.steps_done >= self._limit:
            self._stop()

    def _program_ended(self) -> None:
        self._has_ended = True
        if not self._stopping.locked():
            self._live.write(f"rank{self._context.rank}.left")

    def _async_save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        response = original(*args, **kwargs)
        future = getattr(response, "upload_completion", response)
        self._saves = [*(save for save in self._saves if not save.done()), future]
        return response

    def _process_created(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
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
            self._context.write(StopRecord(self._context.steps_done))
            self._context.finish()
            self._live.write(LIMIT_REACHED)
            self._live.write(f"rank{self._context.rank}.left")
            # A peer may still be receiving this rank's part of the last collective.
            while (size := _world_size()) > 1 and sum(name.endswith(".left") for name in self._live.names()) < size:
                time.sleep(_POLL_SECONDS)
            _end_process(self._workers_folder)


def _world_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed.get_world_size()
        if distributed and distributed.is_available() and distributed.is_initialized()
        else 1
    )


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
