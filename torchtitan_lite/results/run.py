"""One run of a selection of tests."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field, PrivateAttr

from torchtitan_lite.results.base import Model
from torchtitan_lite.results.compile import CacheWait, CompileSummary
from torchtitan_lite.results.diagnosis import Diagnosis
from torchtitan_lite.results.numerics import Check, Comparison, Divergence, Step
from torchtitan_lite.results.profile import ProfileSummary

SCHEMA = 1

Status = Literal["passed", "failed", "timeout", "flaky", "skipped", "xfailed", "interrupted"]
FAILURES: tuple[Status, ...] = ("failed", "timeout")


class JobResult(Model):
    """One of a test's runs."""

    overrides: list[str] = []
    command: str = ""
    """A plain torchrun command that reproduces it, quoted for a POSIX shell."""
    launcher: str = ""
    seconds: float = 0.0
    exit_codes: list[int | None] = []
    logs: list[str] = []
    """By rank, relative to the output folder."""


class Attempt(Model):
    """A failed attempt that was retried."""

    status: Status
    reason: str | None = None
    seconds: float = 0.0
    folder: str | None = None


class TestResult(Model):
    """One test's verdict and figures. A part that does not apply is null or empty."""

    __test__: ClassVar[bool] = False

    name: str
    status: Status
    ngpu: int = 1
    seconds: float = 0.0
    reason: str | None = None
    warnings: list[str] = []
    steps: list[Step] = []
    checks: list[Check] = []
    divergence: Divergence | None = None
    culprit_ranks: list[int] = []
    compile: CompileSummary | None = None

    description: str = ""
    tags: list[str] = []
    features: list[str] = []
    """What the test covers, such as "fsdp" or "compile"."""
    suite_file: str | None = None
    suite_line: int | None = None
    folder: str | None = None
    """Relative to the output folder."""
    started: float | None = None
    """Seconds from the start of the run."""
    rerun: str | None = None
    """The command that runs this test alone."""
    jobs: list[JobResult] = []
    attempts: list[Attempt] = []
    comparisons: list[Comparison] = []
    diagnosis: Diagnosis | None = None
    cache_waits: list[CacheWait] = []
    profile: ProfileSummary | None = None
    peak_memory_mb: float | None = None
    collectives_per_step: int | None = None
    artifact_bytes: dict[str, int] = {}
    """By kind: logs, records, compile_trace, profile_trace, tb, checkpoint, attempts or other."""

    _output_dir: Path | None = PrivateAttr(default=None)

    @property
    def output_dir(self) -> Path | None:
        """The test's folder, on a result that comes straight from the runner. It is not stored."""
        return self._output_dir


class ReferenceRun(Model):
    """A run that the runner added to check tests against."""

    name: str
    folder: str
    started: float = 0.0
    seconds: float = 0.0
    artifact_bytes: dict[str, int] = {}


class Shard(Model):
    index: int
    """From 1."""
    count: int
    selection: str
    """A digest of the whole selection and its split, equal for all shards of one run."""


class Environment(Model):
    torchtitan_lite: str = ""
    torch: str = ""
    python: str = ""
    platform: str = ""
    device_name: str = ""
    commit: str | None = None


class RunResult(Model):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    device: str = "cpu"
    seconds: float = 0.0
    tests: list[TestResult] = []
    """Every selected test. One that has not finished is `interrupted`."""
    started_at: str | None = None
    """ISO 8601."""
    environment: Environment = Field(default_factory=Environment)
    shard: Shard | None = None
    references: list[ReferenceRun] = []
    passed_earlier: list[str] = []
    """Tests that this run left out and that passed in this folder before, so `--last-failed` leaves them out too."""
    warnings: list[str] = []
