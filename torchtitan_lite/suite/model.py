"""The model that TOML and Python suites both load into, and the limits on a suite."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torchtitan_lite.core.manifest import Expect, Tolerance
from torchtitan_lite.core.records import DeclaredLayout
from torchtitan_lite.simulated_gpu import COUNT_VARIABLE
from torchtitan_lite.suite.definitions import DEFAULT_NGPU

DEFAULT_REPLAY_STEPS = 3
MAX_TESTS = 100_000
MAX_RANKS = 4096
MAX_RUNS = 100
MAX_MATRIX_TESTS = 10_000
MAX_MATRIX_AXES = 32
MAX_PAIRWISE_PAIRS = 20_000
MAX_MATCHES_CHAIN = 100
MAX_NAME_BYTES = 200
MAX_TEXT_LENGTH = 100_000
MAX_SECONDS = 30 * 24 * 3600
MAX_SHARDS = 256  # GitHub Actions starts no more jobs from one matrix.


if TYPE_CHECKING:
    from torchtitan_lite.results.model import Shard


def place(file: Path | None, line: int | None) -> str:
    """How a message about a line of a suite file starts."""
    if file is None:
        return ""
    return f"{file}:{line}: " if line else f"{file}: "


@dataclass(frozen=True)
class Program:
    """What torchrun starts. Exactly one of `config`, `script` and `module` is set; paths are absolute."""

    config: Path | None = None
    script: Path | None = None
    module: str | None = None
    args: tuple[str, ...] = ()
    python: str | None = None


@dataclass(frozen=True)
class TestDefinition:
    __test__: ClassVar[bool] = False

    name: str
    program: Program
    cwd: Path
    """The ranks' working directory: the suite file's folder, unless the suite sets another."""
    runs: tuple[tuple[str, ...], ...] = ((),)
    """Each job's overrides, split into arguments, with `{output_dir}` and `{ngpu}` not yet filled in."""
    ngpu: int = DEFAULT_NGPU
    nnodes: int = 1
    description: str = ""
    tags: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    accelerate: Path | bool = False
    """A config file, or True for Accelerate's default one."""
    accelerate_args: tuple[str, ...] = ()
    timeout: float | None = None
    stall_timeout: float | None = None
    matches: str | None = None
    if_comparable: bool = False
    resume_at: tuple[int, ...] = ()
    resume_args: tuple[str, ...] = ()
    max_steps: int | None = None
    seed: int = 0
    reference: bool = True
    reference_args: tuple[str, ...] | None = None
    """None unless the test asks for a script's one-rank reference."""
    replicas: bool | tuple[str, ...] = True
    """False when parameters of one name on several ranks are not meant to be copies, or globs of those that are."""
    shards: Mapping[str, DeclaredLayout] = field(default_factory=dict)
    """By glob: how parameters are split by hand."""
    replay: bool | int = False
    """True, or the number of steps to replay at the start of each job."""
    setup: str | None = None
    setup_tests: tuple["TestDefinition", ...] = ()
    """The test that `setup` names, after those that it needs itself."""
    skip: str | None = None
    xfail: str | None = None
    profile: bool = False
    deterministic: bool = False
    """A user's script opts in to deterministic kernels and no TF32; the built-in trainer always gets them."""
    cuda_on_cpu: bool = False
    cold_compile_cache: bool = False
    remote_cache: str | None = None
    """A Redis URL. It may hold a password."""
    cannot_run_here: bool = False
    """It is skipped for lack of ranks or packages, and not by the suite's `skip`."""
    preload: tuple[str, ...] = ()
    auto_preload: tuple[str, ...] = ()
    """Those of them that "auto" stands for."""
    learns_imports: bool = False
    """`preload` has "auto"."""
    hooks: tuple[str, ...] = ()
    """`/absolute/file.py:function` or `module:function`, called in each rank at every step."""
    checks: tuple[str, ...] = ()
    """Named like hooks, and called with the test's result."""
    fail_on: tuple[str, ...] = ()
    """Lint ids, or "all"."""
    ignore: tuple[str, ...] = ()
    allow_unchecked: tuple[str, ...] = ()
    writes: tuple[Path, ...] = ()
    """Absolute paths that the test's jobs may really change."""
    private: bool = False
    moves: tuple[tuple[str, str], ...] = ()
    """Set by the runner, for a test on another revision. See `core/moves.py`."""
    expect: Expect = field(default_factory=Expect)
    tolerance: Tolerance = field(default_factory=Tolerance)
    slurm: Mapping[str, str | int] = field(default_factory=dict)
    fake_world: int | None = None
    """Under `--fake-world`, the ranks that the test's one process simulates."""
    matrix: str | None = None
    """The name of the entry whose matrix made this test."""
    suite_file: Path | None = None
    suite_line: int | None = None
    written: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The entry's own keys, and the `model_flavor` that leads each job's overrides."""

    @property
    def replay_steps(self) -> int:
        return DEFAULT_REPLAY_STEPS if self.replay is True else int(self.replay)

    @property
    def accelerate_config(self) -> Path | None:
        return self.accelerate if isinstance(self.accelerate, Path) else None

    @property
    def gpus(self) -> int:
        """Over all nodes. A script that starts its own workers needs more than its one rank."""
        return int(self.env[COUNT_VARIABLE]) * self.nnodes if COUNT_VARIABLE in self.env else self.ngpu

    @property
    def all_args(self) -> tuple[str, ...]:
        """The arguments of all its jobs in a row, in which secrets are looked for."""
        of_jobs = tuple(arg for overrides in self.runs for arg in (*self.program.args, *overrides))
        return of_jobs + self.resume_args + (self.reference_args or ())

    @property
    def origin(self) -> str:
        """How a message about this test starts."""
        return f"{place(self.suite_file, self.suite_line)}test {self.name!r}"


@dataclass(frozen=True)
class Selection:
    """Validated tests, ready to run."""

    tests: tuple[TestDefinition, ...]
    """In suite order. One that cannot run here has `skip` set to the reason."""
    references: Mapping[str, TestDefinition] = field(default_factory=dict)
    """Tests that `matches` names, directly or not, and that are not among `tests`."""
    shard: "Shard | None" = None
    left_out: frozenset[str] = frozenset()
    """The names of the suites' other tests."""
