"""What a launcher is given, and what it gives back."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.probe.context import ProbeSettings
from torchtitan_lite.results.model import Diagnosis


@dataclass(frozen=True)
class Job:
    """One start of a program on `ngpu` ranks in all. Exactly one of `script` and `module` is set."""

    name: str
    folders: JobFolders
    cwd: Path
    ngpu: int
    script: Path | None = None
    module: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    """The test's own variables, on top of the runner's environment."""
    runner_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that the runner adds. The probe makes them take effect in a warm fork too."""
    device: Literal["cpu", "cuda"] = "cpu"
    gpus: tuple[str, ...] = ()
    """The job's `CUDA_VISIBLE_DEVICES`. A CPU job sees none."""
    nnodes: int = 1
    python: str | None = None
    timeout: float = 600.0
    stall_timeout: float = 120.0
    probe: ProbeSettings = field(default_factory=ProbeSettings)
    slurm: Mapping[str, str | int] = field(default_factory=dict)
    warm_up: tuple[str, ...] = ()
    """`module:function` names. A warm server of its own calls them once, then forks every job that names the same."""


@dataclass(frozen=True)
class JobControl:
    """The caller's line to a running job."""

    cancel: threading.Event = field(default_factory=threading.Event)
    on_progress: Callable[[str, int], None] | None = None
    """Given the phase and the step of the slowest rank, when they change."""
    on_output: Callable[[int, str], None] | None = None
    """Given a rank and a line of its log."""


@dataclass(frozen=True)
class JobOutcome:
    status: Literal["finished", "failed", "timeout", "interrupted"]
    """A stall and a passed deadline are both `timeout`."""
    launcher: str
    seconds: float
    """Without any time spent in a queue."""
    exit_codes: tuple[int | None, ...] = ()
    diagnosis: Diagnosis | None = None
    warnings: tuple[str, ...] = ()
    lingers: bool = False
    """A process outlived its kill, as one that is stuck in a driver does."""


class Launcher(Protocol):
    def run(self, job: Job, control: JobControl) -> JobOutcome:
        """Block until every process of the job is gone. Several threads may call this at once."""

    def close(self) -> None: ...
