"""The files through which a running job and its watchdog communicate. Files work across machines too.

    file               written by      holds
    <name>.process     the supervisor  `Process`
    <name>.leftovers   the supervisor  `Leftovers`
    rank<N>.progress   the rank        `Progress`
    rank<N>.snapshot   the rank        `Snapshot`
    rank<N>.error      the rank        `RankError`
    rank<N>.size       the rank        `ModelSize`
    rank<N>.stack      faulthandler    the stacks of a rank that can no longer run Python
    workers            rank 0          `Workers`
    snapshot, stop     the watchdog    nothing: the file is the request
    limit              a rank          nothing: a rank has reached `max_steps`
    heartbeat          the runner      `Heartbeat` (Slurm only)
    store, node<N>     a node          `StoreAddress`, `NodeState` (Slurm only)

The folder stays after a failure, because the diagnosis is made from it. Ranks import this module: no pydantic.
"""

import contextlib
import json
import os
import re
import shutil
import signal
from dataclasses import dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from torchtitan_lite.core.files import write_atomically
from torchtitan_lite.core.folders import JobFolders

LIVE_VERSION = 2
SNAPSHOT_REQUEST = "snapshot"
STOP_REQUEST = "stop"
LIMIT_REACHED = "limit"
HEARTBEAT = "heartbeat"
STORE = "store"
WORKERS = "workers"

# Phases that the watchdog and the diagnosis know by name. `LAUNCH` is our own start, before the program's first line.
LAUNCH = "launch"
COMPILE = "compile"
CHECKPOINT = "checkpoint"
TEARDOWN = "teardown"

ANY_PEER = -1

# Trainers use SIGUSR1 and SIGUSR2 for preemption.
STACK_SIGNAL = signal.SIGRTMIN + 6

_CONNECTION_ERROR = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe.*gloo|gloo.*(Broken pipe|Read error|Connection refused"
    r"|Socket closed|Socket unexpectedly closed|Timed out waiting|pair closure|connectFullMesh)|ncclRemoteError"
    r"|remote process exited|NCCL communicator was aborted|Watchdog caught collective|DistNetworkError|DistStoreError"
    r"|NCCL operation timed out",
    re.IGNORECASE | re.DOTALL,
)
_FROM_TORCH_DISTRIBUTED = re.compile(r"gloo|nccl|Dist\w+Error|torch[/\\]distributed", re.IGNORECASE)
# NCCL's watchdog aborts the rank that waits, and leaves only a line in its log.
_NCCL_TIMEOUT = re.compile(
    rb"Watchdog caught collective operation timeout|ncclRemoteError|Aborting process on rank \d+ due to timeout"
)
_NCCL_LOG_BYTES = 1 << 16

State = TypeVar("State")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Collective:
    """One entry of torch's flight recorder."""

    channel: str
    """One backend of one process group, as in `0/gloo`."""
    sequence: int
    operation: str
    elements: int
    dtype: str
    finished: bool


@dataclass(frozen=True)
class Messages:
    """A rank's sends to one peer in one group, or its receives from that peer."""

    group: str
    operation: str
    peer: int
    """A global rank, or `ANY_PEER`."""
    count: int
    sizes: list[int]
    """Of the last messages, in bytes."""


@dataclass(frozen=True)
class Communication:
    groups_made: int = 0
    members: dict[str, list[int]] = field(default_factory=dict)
    """Global ranks, by group name."""
    counts: dict[str, int] = field(default_factory=dict)
    """Collectives started, by channel."""
    messages: list[Messages] = field(default_factory=list)
    history: dict[str, list[Collective]] = field(default_factory=dict)
    """The last collectives, by channel. Only a snapshot has them."""


@dataclass(frozen=True)
class Progress:
    """A change in any field but `starved_seconds` counts as progress."""

    phase: str = LAUNCH
    steps_done: int = 0
    collectives: int = 0
    imported_modules: int = 0
    checkpoint_mib: int = 0
    position_in_model: int = 0
    ended: bool = False
    """The program returned, raised or called `sys.exit`."""
    exit_frames: list[Frame] = field(default_factory=list)
    """The stack of a `sys.exit(0)` that ended the program early."""
    communication: Communication | None = None
    """Set once the program has ended."""
    import_seconds: dict[str, float] = field(default_factory=dict)
    """The CPU time that went into importing installed modules, by sampling."""
    starved_seconds: int = field(default=0, compare=False)
    """How long the main thread has been ready to run, and waiting for a core."""


@dataclass(frozen=True)
class Snapshot:
    """Written once: on the watchdog's request, or when the rank fails."""

    frames: list[Frame]
    source_line: str
    communication: Communication


@dataclass(frozen=True)
class RankError:
    """The exception that ended the program, with secrets masked."""

    time: float
    type: str
    message: str
    traceback: str
    frames: list[Frame]
    phase: str


@dataclass(frozen=True)
class Imports:
    """The installed modules that a rank imported itself, in the order in which those imports began."""

    modules: list[str]
    variables: list[str]
    """Those that the program had changed before one of the imports."""


@dataclass(frozen=True)
class ModelSize:
    """The parameters that a rank holds in the machine's main memory."""

    pid: int
    weight_bytes: int
    trained_bytes: int
    """Of those that an optimizer was given."""


@dataclass(frozen=True)
class Process:
    stopped: bool = False
    """By a signal such as SIGSTOP."""
    exit_code: int | None = None
    """None while it runs, and after the watchdog has killed it."""
    exit_time: float | None = None
    out_of_memory: bool = False


@dataclass(frozen=True)
class Leftovers:
    """Descendants that outlived their rank, and were killed."""

    processes: list[str]


@dataclass(frozen=True)
class Workers:
    """While this file exists, the ranks are the script's own workers, and their files are named `worker<N>`."""

    count: int


@dataclass(frozen=True)
class Heartbeat:
    job_id: str
    time: float


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int


@dataclass(frozen=True)
class NodeState:
    name: str
    done: bool = False
    terminated: bool = False
    """It received SIGTERM."""


@dataclass(frozen=True)
class RankState:
    """All that the live folder says about one rank."""

    rank: int
    process: Process
    progress: Progress
    snapshot: Snapshot | None
    error: RankError | None
    stack_text: str
    aborted_by_nccl: bool

    @property
    def exit_code(self) -> int | None:
        return self.process.exit_code

    @property
    def alive(self) -> bool:
        return self.exit_code is None

    @property
    def failed(self) -> bool:
        return bool(self.exit_code or self.error or "Fatal Python error" in self.stack_text)

    @property
    def ended(self) -> bool:
        """Its program ended without an error. The process may still be exiting."""
        return not self.failed and (self.exit_code == 0 or self.progress.ended)

    @property
    def lost_a_peer(self) -> bool:
        """It failed because another rank went away or never arrived."""
        text = self.error.traceback if self.error else ""
        # A download in a data loader can lose its connection too.
        return self.aborted_by_nccl or bool(_CONNECTION_ERROR.search(text) and _FROM_TORCH_DISTRIBUTED.search(text))

    @property
    def phase(self) -> str:
        return self.error.phase if self.error else self.progress.phase

    @property
    def steps_done(self) -> int:
        return self.progress.steps_done


class LiveFolder:
    def __init__(self, folders: JobFolders) -> None:
        self.path = folders.records / "live"
        self._folders = folders

    def reset(self) -> None:
        self.remove()
        self.path.mkdir(parents=True, exist_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def write(self, name: str, state: object = None) -> None:
        """A failed write is ignored: a full disk must not prevent the job from being ended."""
        content = {"version": LIVE_VERSION, **(vars(state) if state else {})}
        with contextlib.suppress(OSError):
            write_atomically(self.path / name, json.dumps(content, default=vars))

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def read_all(self, suffix: str, kind: type[State]) -> list[State]:
        names = sorted(name for name in self.names() if name.endswith(suffix))
        return [found for name in names if (found := self.read(name, kind))]

    def read(self, name: str, kind: type[State]) -> State | None:
        try:
            return _from_json(kind, json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def names(self) -> set[str]:
        """An NFS client refreshes its cache for a listing, but may not for a single name."""
        try:
            return set(os.listdir(self.path))
        except OSError:
            return set()

    def stack_text(self, name: str) -> str:
        try:
            return (self.path / f"{name}.stack").read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def ranks(self, world_size: int) -> list[RankState]:
        names = self.names()
        if WORKERS in names and (workers := self.read(WORKERS, Workers)):
            states = [self._rank(rank, f"worker{rank}", names, log=0) for rank in range(workers.count)]
            parent = self._rank(0, "rank0", names, log=0)
            if any(state.failed for state in states) or (parent.alive and not parent.failed):
                return states
        return [self._rank(rank, f"rank{rank}", names, log=rank) for rank in range(world_size)]

    def _rank(self, rank: int, process: str, names: set[str], log: int) -> RankState:
        def read(suffix: str, kind: type[State]) -> State | None:
            return self.read(name, kind) if (name := f"{process}.{suffix}") in names else None

        stack = self.stack_text(process)
        last_output = end_of_log(self._folders, log, _NCCL_LOG_BYTES) if "error: Aborted" in stack else b""
        return RankState(
            rank,
            read("process", Process) or Process(),
            read("progress", Progress) or Progress(),
            read("snapshot", Snapshot),
            read("error", RankError),
            stack,
            aborted_by_nccl=bool(_NCCL_TIMEOUT.search(last_output)),
        )


def end_of_log(folders: JobFolders, rank: int, size: int) -> bytes:
    """The whole lines among the last `size` bytes."""
    try:
        with folders.log(rank).open("rb") as log:
            start = log.seek(max(0, log.seek(0, 2) - size))
            return log.read().partition(b"\n")[2] if start else log.read()
    except OSError:
        return b""


def _from_json(kind: Any, value: Any) -> Any:
    origin, args = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _from_json(args[0], value)
    if origin is list:
        return [_from_json(args[0], item) for item in value]
    if origin is dict:
        return {key: _from_json(args[1], item) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(
            **{item.name: _from_json(item.type, value[item.name]) for item in fields(kind) if item.name in value}
        )
    return value
