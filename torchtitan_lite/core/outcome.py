"""How a job ended, as its launcher saw it. What that means, and which rank is at fault, is decided in `evidence`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from torchtitan_lite.core.live import Imports

Ending = Literal["exited", "crash", "stall", "deadline", "interrupted"]


class LauncherFailure(BaseModel):
    """The launcher or the machines failed, and not the program."""

    kind: Literal["infrastructure", "out_of_memory"] = "infrastructure"
    summary: str
    output: str | None = None
    """What the launcher's own processes printed."""


class JobOutcome(BaseModel):
    """Stored as `outcome.json` beside the job's records, so it holds no secrets."""

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    ending: Ending
    """`exited` when every process ended by itself. The others say why the watchdog ended the job."""
    launcher: str
    job_id: str = ""
    """The runner fills it in. Each of the job's record files starts with it."""
    started: float = 0.0
    """Seconds from the start of the run. The runner fills it in."""
    seconds: float = 0.0
    """Without any time spent in a queue."""
    idle_seconds: float = 0.0
    """For how long no rank had made progress."""
    timeout: float = 0.0
    exit_codes: tuple[int | None, ...] = ()
    """By rank. None for a rank that ran until the watchdog ended the job."""
    failure: LauncherFailure | None = None
    warnings: tuple[str, ...] = ()
    import_seconds: dict[str, float] = {}
    """The CPU time, over all ranks, of each import that a warm server could do once."""
    imports: Annotated[list[Imports], Field(exclude=True)] = []
    """Of each rank that was asked for them. They are not stored."""
    unkillable: bool = False
    """A process outlived its kill, as one that is stuck in a driver does."""
    isolation: str | None = None
    """The level that kept the job from the user's files. The runner fills in this field and the next two."""
    has_private_files: bool = False
    """The test has changed its own view of the files, which lasts only until its verdict."""
    refused_writes: tuple[str, ...] = ()
    """Protected files that the job changed in that view."""

    @property
    def finished(self) -> bool:
        """Whether every rank exited with code 0, and no write was refused."""
        has_fault = self.failure is not None or bool(self.refused_writes)
        return self.ending != "interrupted" and not has_fault and set(self.exit_codes) == {0}
