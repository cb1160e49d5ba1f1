"""What a launcher is given: a `Job` in the runner, and a `JobSpec` in the processes that start its ranks."""

import json
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torchtitan_lite.core.controls import Controls
from torchtitan_lite.core.devices import Device
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.live import LiveFolder
from torchtitan_lite.core.records import DeclaredLayout
from torchtitan_lite.launch.isolation.policy import Policy
from torchtitan_lite.probe.context import ProbeSettings
from torchtitan_lite.simulated_gpu import COUNT_VARIABLE

if TYPE_CHECKING:  # Ranks import this module, and may not have pydantic.
    from torchtitan_lite.core.outcome import JobOutcome


BOOT = str(Path(__file__).with_name("boot.py"))
LIBRARIES_VARIABLE = "TITAN_TEST_LIBRARIES"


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
    device: Device = "cpu"
    gpus: tuple[str, ...] = ()
    """The job's `CUDA_VISIBLE_DEVICES`. A CPU job sees none."""
    device_library: str | None = None
    """The built device, for a job on simulated GPUs."""
    nnodes: int = 1
    python: str | None = None
    timeout: float = 600.0
    stall_timeout: float = 120.0
    probe: ProbeSettings = field(default_factory=ProbeSettings)
    slurm: Mapping[str, str | int] = field(default_factory=dict)
    writes: tuple[Path, ...] = ()
    """Paths that the job may really change."""
    isolation: Policy | None = None
    """None for a program that writes only to its own folder."""
    warm_up: tuple[str, ...] = ()
    """`module:function` names. A separate warm server calls them once, then forks every job that names them."""
    preload: tuple[str, ...] = ()
    """Modules that such a server imports first. One that forks cannot share is left out, with a warning."""
    auto_preload: tuple[str, ...] = ()
    """Those of them that the user did not choose, and is not warned of."""
    learns_imports: bool = False
    """Whether the server should also import what earlier jobs of the program went on to import."""
    plain_fork: bool = False
    """For a program that depends neither on the seed of `hash` nor on how Python exits: the cheapest launch will do."""

    @property
    def gpus_per_node(self) -> int:
        return int(self.env.get(COUNT_VARIABLE, self.ngpu // self.nnodes))


@dataclass(frozen=True)
class JobControl:
    """How the caller follows and cancels a running job."""

    cancel: threading.Event = field(default_factory=threading.Event)
    on_progress: Callable[[str, int], None] | None = None
    """Called with the phase and the step of the slowest rank, when they change."""
    on_output: Callable[[int, str], None] | None = None
    """Called with a rank and a line of its log."""
    on_warning: Callable[[str], None] = lambda _: None
    """Called with what the user should hear before the job ends."""


class Launcher(Protocol):
    def run(self, job: Job, control: JobControl) -> "JobOutcome":
        """Block until every process of the job is gone. Several threads may call this at once."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class JobSpec:
    """It travels as JSON, because the ranks may run under another Python."""

    job_id: str
    test_dir: str
    job_number: int
    cwd: str
    ngpu: int
    script: str | None
    module: str | None
    args: list[str]
    env: dict[str, str]
    device: str
    probe: dict[str, Any]
    plain_fork: bool
    isolation: Sequence[Any] | None = None
    """The fields of a `Policy`."""
    view: Sequence[Any] | None = None
    """The fields of the `View` that was opened for the policy, on the ranks' machine."""

    @staticmethod
    def of(job: Job, env: dict[str, str]) -> "JobSpec":
        return JobSpec(
            job_id=str(uuid.uuid4()),
            test_dir=str(job.folders.test_dir.absolute()),
            job_number=job.folders.run,
            cwd=str(job.cwd.absolute()),
            ngpu=job.ngpu,
            script=str(job.script) if job.script else None,
            module=job.module,
            args=list(job.args),
            env=env,
            device="cpu" if job.device == "cpu" else "cuda",
            probe=asdict(job.probe),
            plain_fork=job.plain_fork,
            isolation=job.isolation,
        )

    @staticmethod
    def from_json(text: str) -> "JobSpec":
        return JobSpec(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def folders(self) -> JobFolders:
        return JobFolders(Path(self.test_dir), self.job_number)

    @property
    def live(self) -> LiveFolder:
        return LiveFolder(self.folders)

    @property
    def settings(self) -> ProbeSettings:
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in self.probe.items()}
        fields["controls"] = Controls(**fields["controls"])
        fields["shards"] = {glob: DeclaredLayout(**layout) for glob, layout in fields["shards"].items()}
        return ProbeSettings(**fields)
