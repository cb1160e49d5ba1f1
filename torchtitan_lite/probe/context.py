"""What the probe's instruments share inside one rank: settings, the open step, the record file and the error guard."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, ParamSpec, Protocol

from torchtitan_lite.compat.compiler import span_if_profiling
from torchtitan_lite.core.controls import Controls
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import (
    PROBE_SPAN,
    RECORDS_VERSION,
    DeclaredLayout,
    GapReason,
    NotRecordedRecord,
    Record,
    StartRecord,
)
from torchtitan_lite.probe.step import BackwardPass, Clipping, ModelCall, Step, Update

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from torchtitan_lite.probe.collectives import CollectiveCounter
    from torchtitan_lite.probe.loop import Tracker
    from torchtitan_lite.probe.model import ParameterRegistry
    from torchtitan_lite.probe.record.layout import LayoutRecorder

P = ParamSpec("P")
Original = Callable[..., Any]
"""A patch's first argument: the function that it stands in for."""


class Unreadable(Exception):
    """The probe cannot read a tensor."""

    def __init__(self, reason: GapReason, detail: str = "") -> None:
        self.reason, self.detail = reason, detail


@dataclass(frozen=True)
class ProbeSettings:
    profile: bool = False
    deterministic: bool = False
    record_state: bool = False
    """Hash the weights, the optimizer state and the random state around each update, for tests of a resume."""
    record_layers: bool = False
    """Summarize the modules' outputs in the first step, for a comparison with another test."""
    record_imports: bool = False
    """Note the installed modules that the program imports, for the warm launcher."""
    controls: Controls = field(default_factory=Controls)
    hooks: tuple[str, ...] = ()
    shards: dict[str, DeclaredLayout] = field(default_factory=dict)
    """By glob: how the suite says that parameters are split by hand."""
    job_id: str = ""
    """Ties the records to the job's outcome."""


class Instrument:
    """One part of the probe. It overrides the events that it needs, and defines the handlers of `patches.py`.

    Events run under the guard, outside dynamo's tracing, and not while the probe is muted.
    """

    subject: ClassVar[str] = "probe"
    """What messages call it."""
    writes: ClassVar[tuple[type[Record], ...]] = ()
    """The records that an error in it leaves incomplete. With none, any may be."""
    setting: ClassVar[str] = ""
    """The field of `ProbeSettings` that turns it on, such as "controls.stop". With none, it is always on."""

    def __init__(self, context: ProbeContext) -> None:
        self.context = context

    def guard(self) -> AbstractContextManager[None]:
        return self.context.guard(self.subject, self.writes)

    def optimizer_created(self, optimizer: Optimizer) -> None: ...

    def before_call(self, call: ModelCall) -> None: ...

    def after_call(self, call: ModelCall) -> None:
        """A call with gradients on has returned."""

    def call_raised(self, call: ModelCall, error: BaseException) -> None: ...

    def before_backward(self, backward: BackwardPass) -> None: ...

    def after_backward(self, backward: BackwardPass, returned: bool) -> None: ...

    def nested_backward(self) -> None:
        """The engine runs inside a backward pass, as for reentrant checkpointing."""

    def gradients_taken(self, inputs: list[Any]) -> None:
        """`torch.autograd.grad` is called for these tensors or gradient edges."""

    def before_clip(self, clipping: Clipping) -> None:
        """Calls with a huge limit only measure the norm, and are left out."""

    def after_clip(self, clipping: Clipping) -> None: ...

    def before_update(self, update: Update) -> None:
        """The optimizer's gradients are final, and its weights are still the old ones."""

    def after_update(self, update: Update) -> None: ...

    def update_skipped(self) -> None:
        """The loss scaler found an overflow, so the pending backward passes lead to no update."""

    def warm_up_discarded(self) -> None:
        """The script cleared the gradients of all backward passes so far, before its first update."""

    def step_ended(self, step: Step) -> None: ...

    def finish(self) -> None:
        """The program has returned or raised, or is being stopped."""


class LayerWatcher(Protocol):
    """Sees the calls of all modules, outside their hooks. It guards itself, and does not see into a compiled graph."""

    def before_layer(self, module: nn.Module, inputs: tuple[Any, Any], call: ModelCall | None) -> Any:
        """Returns a token for `after_layer`, or None if this call is of no interest."""

    def after_layer(self, token: Any, output: Any, returned: bool) -> None: ...


class ProbeContext:
    # These are set when the program imports torch.
    tracker: Tracker | None = None
    collectives: CollectiveCounter | None = None
    parameters: ParameterRegistry
    layout: LayoutRecorder

    def __init__(
        self, settings: ProbeSettings, folders: JobFolders, device: str, mask: Callable[[Record], Record] | None = None
    ) -> None:
        self.settings = settings
        self.folders = folders
        self.device = device
        self.rank = -1
        self.step = Step(1)
        self.is_muted = False
        self.layer_watchers: tuple[LayerWatcher, ...] = ()
        self.stop: Callable[[], None] = lambda: None
        """Ends the job as `max_steps` does, if that is set."""
        self._mask = mask
        self._listeners: dict[str, list[Instrument]] = defaultdict(list)
        self._phases: list[str] = []
        self._reported: set[tuple[str, str, str]] = set()
        self._lock = threading.RLock()
        self._recording_pid: int | None = None

    @property
    def steps_done(self) -> int:
        return self.step.number - 1

    @property
    def is_recording(self) -> bool:
        """Only the process that is the rank records. Data loader workers and other forks inherit the probe too."""
        return os.getpid() == self._recording_pid

    def start_recording(self, rank: int) -> None:
        self.rank, self._recording_pid = rank, os.getpid()
        self.folders.records.mkdir(parents=True, exist_ok=True)
        self._file = self.folders.record_file(rank).open("w", encoding="utf-8")
        self.write(StartRecord(RECORDS_VERSION, rank, self.settings.job_id))

    def stop_recording(self) -> None:
        self._recording_pid = None

    def write(self, record: Record) -> None:
        """Append a record and flush it, so that it survives a crash."""
        if self.is_recording:
            line = record_line(self._mask(record) if self._mask else record)
            with self._lock:
                self._file.write(line)
                self._file.flush()

    def not_recorded(
        self, subject: str, kinds: Iterable[type[Record]], reason: GapReason, detail: str = "", trace: str = ""
    ) -> None:
        """Say once that some evidence is missing, so that the result shows it as not checked."""
        if (subject, reason, detail) not in self._reported:
            self._reported.add((subject, reason, detail))
            self.write(NotRecordedRecord(subject, self.step.number, reason, detail, trace, [k.kind for k in kinds]))
            if trace:
                print(f"titan-test: the probe failed ({subject}); training goes on\n{trace}", file=sys.stderr)

    @contextmanager
    def guard(self, subject: str, kinds: Iterable[type[Record]]) -> Iterator[None]:
        """Record an error of the probe's own code, and keep it from the program. Never call the program's code in it.

        To end the program on purpose, raise a `BaseException` that is not an `Exception`.
        """
        try:
            yield
        except Exception as error:
            self._note_error(subject, kinds, error)

    def _note_error(self, subject: str, kinds: Iterable[type[Record]], error: Exception) -> None:
        if isinstance(error, Unreadable):
            self.not_recorded(subject, kinds, error.reason, error.detail)
        else:
            message = str(error).partition("\n")[0][:300]
            self.not_recorded(subject, kinds, "error", f"{type(error).__name__}: {message}", traceback.format_exc())

    def add(self, instrument: Instrument) -> None:
        """Instruments hear each event in the order in which they were added."""
        for event, default in vars(Instrument).items():
            if callable(default) and getattr(type(instrument), event) is not default:
                self._listeners[event].append(instrument)

    def notify(self, event: Callable[Concatenate[Any, P], None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """`event` is a method of `Instrument`."""
        for instrument in self._listeners[event.__name__]:
            try:  # As `guard` does, without the cost of its generator for each instrument and event.
                with span_if_profiling(PROBE_SPAN):
                    getattr(instrument, event.__name__)(*args, **kwargs)
            except Exception as error:
                self._note_error(instrument.subject, instrument.writes, error)

    def finish(self) -> None:
        """Call it again after it has raised, as it does when a user's hook fails."""
        if self.tracker:
            self.tracker.end_step()
        while self._listeners["finish"]:
            instrument = self._listeners["finish"].pop(0)
            with instrument.guard():
                instrument.finish()

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Backward passes, clipping and updates in here are not the program's training, so no instrument hears them."""
        was_muted, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self.is_muted = was_muted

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


def record_line(record: Record) -> str:
    fields = {"kind": record.kind, "time": time.time(), **vars(record)}
    return json.dumps(fields, separators=(",", ":"), default=vars) + "\n"
