"""What the probe's instruments share inside one rank: settings, the record file, listeners and the error guard."""

from __future__ import annotations

import json
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ParamSpec

from torchtitan_lite.compat.compiler import span_if_profiling
from torchtitan_lite.core.controls import Controls
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import PROBE_SPAN, RECORDS_VERSION, NotRecordedRecord, Record, StartRecord

if TYPE_CHECKING:
    import torch

    from torchtitan_lite.probe.parameters import ParameterRegistry

P = ParamSpec("P")


class Unreadable(Exception):
    """The probe cannot read a tensor. The message says why, as in "its storage was freed"."""


@dataclass(frozen=True)
class ProbeSettings:
    profile: bool = False
    deterministic: bool = False
    cuda_on_cpu: bool = False
    checksum_each_step: bool = False
    """Also record checksums of the optimizer state and the random state, for tests of a resume."""
    record_layers: bool = False
    """Summarize the modules' outputs in the first step, for a comparison with another test."""
    checksum_around_updates: bool = False
    """Also record checksums around each update, from which a script's later job is found to have resumed."""
    controls: Controls = field(default_factory=Controls)
    hooks: tuple[str, ...] = ()
    job_id: str = ""
    """Ties the records to the job's outcome."""


@dataclass(frozen=True)
class Clipping:
    """One call of a function that clips gradients."""

    function: str
    """Such as "clip_grad_norm_" or "clip_grad_value_"."""
    parameters: list[torch.Tensor]
    arguments: dict[str, Any]
    """The other arguments by name, with defaults filled in: `max_norm`, `norm_type`, `clip_value` and so on."""
    loss_scale: float = 1.0
    """What the same call divides the gradients by. Only DeepSpeed unscales and clips at once."""


class ProbeContext:
    """An instrument is a module with `install(context)`. It appends listeners here and writes records.

    Listeners run outside dynamo's tracing, and not while the probe is muted. `notify` guards each of them.
    """

    parameters: ParameterRegistry
    """Stable parameter names and the trained models. It is set when the program imports torch."""

    def __init__(self, settings: ProbeSettings, folders: JobFolders, rank: int, device: str) -> None:
        self.settings = settings
        self.folders = folders
        self.rank = rank
        self.device = device
        self.steps_done = 0
        self.is_muted = False
        self.stop: Callable[[], None] = lambda: None
        """Ends the job as `max_steps` does, if that is set."""

        self.optimizer_listeners: list[Callable[[torch.optim.Optimizer], None]] = []
        """An optimizer was created."""
        self.forward_listeners: list[Callable[[], None]] = []
        """The script calls a trainable model with gradients on."""
        self.backward_listeners: list[Callable[[list[torch.Tensor]], None]] = []
        """A backward pass is about to start from these roots. Nested passes are left out."""
        self.before_clip_listeners: list[Callable[[Clipping], None]] = []
        """Gradients are about to be clipped. Calls with a huge limit only measure the norm, and are left out."""
        self.after_clip_listeners: list[Callable[[Clipping, torch.Tensor | None], None]] = []
        """With the norm that the clipping function returned, if it returns one."""
        self.before_update_listeners: list[Callable[[torch.optim.Optimizer], None]] = []
        """This optimizer's gradients are final, and its weights are still the old ones."""
        self.after_update_listeners: list[Callable[[torch.optim.Optimizer], None]] = []
        self.skipped_step_listeners: list[Callable[[], None]] = []
        """The loss scaler found an overflow, so the last gradients lead to no update."""
        self.step_listeners: list[Callable[[int], None]] = []
        """Every optimizer has updated, and the step with this number is recorded."""
        self.exit_listeners: list[Callable[[], None]] = []
        """The program has returned or raised. The last one added runs first."""

        self._phases: list[str] = []
        self._reported: set[tuple[str, str]] = set()
        self._lock = threading.RLock()
        self.start_recording(rank)

    def start_recording(self, rank: int) -> None:
        self.rank = rank
        self.folders.records.mkdir(parents=True, exist_ok=True)
        self._file = self.folders.record_file(rank).open("w", encoding="utf-8")
        self.write(StartRecord(RECORDS_VERSION, rank, self.settings.job_id))

    def write(self, record: Record) -> None:
        """Append a record and flush it, so that it survives a crash."""
        fields = {"kind": record.kind, "time": time.time(), **vars(record)}
        line = json.dumps(fields, separators=(",", ":"), default=vars)
        with self._lock:
            self._file.write(line + "\n")
            self._file.flush()

    def not_recorded(self, subject: str, reason: str, error_traceback: str = "") -> None:
        """Say once that some evidence is missing, so that the result shows it as not checked."""
        if (subject, reason) not in self._reported:
            self._reported.add((subject, reason))
            self.write(NotRecordedRecord(subject, self.steps_done + 1, reason, error_traceback))
            if error_traceback:
                print(f"titan-test: the probe failed ({subject}); training goes on\n{error_traceback}", file=sys.stderr)

    @contextmanager
    def guard(self, subject: str) -> Iterator[None]:
        """Record an error of the probe's own code, and keep it from the program. Never call the program's code in it.

        To end the program on purpose, raise a `BaseException` that is not an `Exception`.
        """
        try:
            yield
        except Unreadable as reason:
            self.not_recorded(subject, f"a tensor cannot be read: {reason}")
        except Exception as error:
            message = str(error).partition("\n")[0][:300]
            self.not_recorded(subject, f"{type(error).__name__}: {message}", traceback.format_exc())

    def notify(self, listeners: list[Callable[P, None]], *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in tuple(listeners):
            with self.guard(instrument_name(listener)), span_if_profiling(PROBE_SPAN):
                listener(*args, **kwargs)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Backward passes, clipping and updates in here are not the program's training, so no listener hears them."""
        was_muted, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self.is_muted = was_muted

    def finish_step(self) -> None:
        self.steps_done += 1
        self.notify(self.step_listeners, self.steps_done)

    def finish(self) -> None:
        """The program has returned or raised."""
        while self.exit_listeners:
            self.notify([self.exit_listeners.pop()])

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


def instrument_name(function: Callable[..., Any]) -> str:
    """The name `memory` for a function of `probe/memory.py` or `probe/memory/`."""
    module = getattr(function, "func", function).__module__ or "probe"  # A built-in method has no module.
    return module.removeprefix(f"{__package__}.").partition(".")[0]
