"""The files that let a test's folder be judged alone: what was asked, and what was measured before files were deleted.

Later releases must read these files, so a new field needs a default.
"""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from torchtitan_lite.core.controls import Repeat
from torchtitan_lite.core.devices import Device
from torchtitan_lite.core.errors import DamagedEvidence, UsageError
from torchtitan_lite.core.files import write_atomically
from torchtitan_lite.core.records import DeclaredLayout

Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]

LintId = Literal[
    "same_data",
    "repeated_data",
    "same_seed",
    "random_state",
    "split_dependent",
    "not_learning",
    "eval_mode",
    "memory_growth",
    "tie_lost",
    "saved_weights",
    "equal_shards",
    "scaled_clipping",
    "scaled_update",
    "stale_gradients",
    "discarded_gradients",
    "negative_rate",
    "duplicate_samples",
    "wrong_targets",
    "double_softmax",
    "broadcast_loss",
    "future_leak",
    "document_leak",
    "padding_leak",
    "sample_leak",
    "uninitialized_weights",
    "unloaded_weights",
    "unshared_state",
    "frozen_average",
    "metric_differs",
]


class Table(BaseModel):
    """A table of a suite file. The docstrings of its keys go into the published JSON Schema."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )


class Expect(Table):
    """Budgets and required features. A test fails when it goes over a budget, or is not seen to use a feature."""

    max_recompiles: Count | None = None
    """Recompiles on any one rank."""
    max_graph_breaks: Count | None = None
    """Graph breaks on any one rank."""
    max_compile_seconds: Amount | None = None
    """Compile time on any one rank."""
    max_cache_wait_seconds: Amount | None = None
    """Time that any one rank waits for the remote compile cache."""
    max_peak_memory_mb: Amount | None = None
    """Peak memory on any one rank: the allocator's on a GPU, resident pages on the CPU."""
    max_collectives_per_step: Count | None = None
    """Collectives in one step on any one rank."""
    max_artifact_mb: Amount | None = None
    """The size of the test's output folder."""
    steps: Count | None = None
    """The exact number of optimizer steps over all jobs; 0 says that the test trains nothing."""
    data_parallel: Literal["none", "ddp", "fsdp1", "fsdp2", "deepspeed", "zero1", "zero2", "zero3"] | None = None
    """The data-parallel wrapper around the model."""
    shards: Count | None = None
    """The number of shards of the most finely split parameter."""
    compiled: bool | None = None
    """Whether torch.compile captured a graph."""
    recomputed: bool | None = None
    """Whether activation checkpointing recomputed a module."""
    precision: Literal["float32", "tf32", "float16", "bfloat16", "float8"] | None = None
    """The coarsest precision of the parameters and activations."""
    accumulation: Count | None = None
    """The backward passes in one optimizer step."""
    checked_gradients: bool | None = Field(default=None, repr=False)  # See `reuse.definition_digest`.
    """True: the test is inconclusive unless `replay` or `matches` checked the gradients of each step."""


class Tolerance(Table):
    """The largest relative errors against the reference. One that is not set follows from the precision.

    Any other key names a `log_metrics` value, which must then match the reference's.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Amount] = Field(init=False)

    loss: Amount | None = None
    """Each step's loss."""
    grad_norm: Amount | None = None
    """Each step's gradient norm before clipping."""
    gradient: Amount | None = None
    """Each parameter's gradient."""
    weights: Amount | None = None
    """Each parameter's value."""
    lr: Amount | None = None
    """Each step's learning rate."""
    update: Amount | None = None
    """Each step's change in the weights."""

    @property
    def metrics(self) -> dict[str, float]:
        return self.__pydantic_extra__ or {}

    @model_validator(mode="after")
    def _refuse_misspelled_keys(self) -> "Tolerance":
        for name in self.metrics:
            for key in get_close_matches(name, list(type(self).model_fields), n=1, cutoff=0.85):
                raise ValueError(f"has the unknown key {name!r}; did you mean {key!r}?")
        return self


class JobManifest(BaseModel):
    overrides: list[str]
    command: str
    """A plain torchrun command that reproduces the job."""
    steps: tuple[int, int] | None = None
    """The trainer's own step numbers as `range` arguments, where the adapter knows them."""
    settings: dict[str, Any] = {}
    """What the adapter's own checks need to know about the job."""


class ReferenceLink(BaseModel):
    check: Literal["matches", "microbatches", "resume", "unchanged"]
    label: str
    """What messages call the reference, such as "one rank"."""
    folder: str
    """Relative to the output folder."""


class AgainstManifest(BaseModel):
    """A test's comparison with another revision or interpreter."""

    label: str
    is_accepted: bool = False
    why_new: str | None = None
    """Why the old revision has no such test."""
    has_other_arguments: bool = False
    root: str | None = None
    """The repository's folder."""
    packages: list[str] = []
    """Those that differ, with both versions."""


class Manifest(BaseModel):
    """`manifest.json`: written before the test's first job starts."""

    version: Literal[1] = 1
    name: str
    adapter: str
    ngpu: int
    device: Device
    requires_device: bool = False
    """Whether a rank that does not use `device` fails the test."""
    jobs: list[JobManifest]
    is_derived: bool = False
    """A reference that the runner made up, which only has to train."""
    cuda_on_cpu: bool = False
    """Only in folders from before `device` could be "simulated"."""
    fake_world: int | None = None

    references: list[ReferenceLink] = []
    repeats: dict[Repeat, str] = {}
    """The folders in which the runner repeats the test under a control, if a check needs that."""
    repeat_of: str | None = None
    """In such a folder, the id of the repeated test's first job."""
    against: AgainstManifest | None = None
    why_no_reference: str | None = None
    reference_args: list[str] | None = None
    """Set when a script is compared with one rank, through repeats that share a tape."""
    first_feeds: dict[str, bool] = {}
    """The feeds that fitted in the last run of `--watch`, and whether each joined batches. They are tried first."""
    if_comparable: bool = False
    replicas: bool | Sequence[str] = True
    shards: dict[str, DeclaredLayout] = {}
    replay_steps: int = 0
    """How many of each job's first steps were to be replayed."""
    resume_at: list[int] = []
    is_script_resume: bool = False
    """Its later jobs are meant to continue its first, and only the records can show from which step."""
    expect: Expect = Field(default_factory=Expect)
    tolerance: Tolerance = Field(default_factory=Tolerance)
    fail_on: list[str] = []
    ignore: list[str] = []
    allow_unchecked: list[str] = []
    xfail: str | None = None
    user_checks: list[str] = []
    cwd: str = ""
    """Where the modules of `user_checks` are looked up."""
    keeps_checkpoints: bool = False
    """Whether checkpoints stay after a pass."""
    checkpoint_folders: list[str] = []
    """Relative to the test's folder."""
    divisors: dict[str, int] = {}
    """Counts, by name, that a trainer could forget to divide its gradients by."""
    hidden_precisions: list[str] = []
    """Precisions that the probe cannot see, such as that of the gradient reduction."""

    description: str = ""
    tags: list[str] = []
    features: list[str] = []
    suite_file: str | None = None
    suite_line: int | None = None
    rerun: str | None = None
    warnings: list[str] = []


class Hunk(BaseModel):
    """Consecutive lines that differ between two revisions. A binary file has one, with no lines."""

    file: str
    line: int
    """In the new revision."""
    removed: list[str] = []
    added: list[str] = []
    scope: str = ""
    """The class and function around it."""
    old_lines: tuple[int, int] | None = None
    """The first and last line of the statements that it touches, as is `new_lines`."""
    new_lines: tuple[int, int] | None = None


class SourceEvidence(BaseModel):
    """What one side of a comparison between revisions read."""

    uses_repository: bool
    problem: str | None = None
    """How it ran other code than its revision's."""
    hunks: list[Hunk] = []
    """On the new side, the diff of the files that it read."""


class FileEvidence(BaseModel):
    """`files.json`: written after the test's last job, since tidying deletes some of the files."""

    version: Literal[1] = 1
    sizes: dict[str, int]
    """Bytes by kind of artifact."""
    jobs: list[dict[str, Any]] = []
    """For each job, what the adapter read from the job's output files."""
    sources: SourceEvidence | None = None


class UserCheckOutcome(BaseModel):
    passed: bool
    detail: str


class UserCheckOutcomes(BaseModel):
    """`user_checks.json`: stands in for the suite's own checks where their code is absent."""

    version: Literal[1] = 1
    by_function: dict[str, UserCheckOutcome] = {}


M = TypeVar("M", bound=BaseModel)


def save(content: BaseModel, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.model_dump_json() + "\n")


def load(kind: type[M], path: Path) -> M:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError as error:
        raise DamagedEvidence(f"{path} cannot be read: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["loc"] == ("version",):
            raise UsageError(f"{path}: written by a later release; upgrade torchtitan-lite") from None
        raise DamagedEvidence(": ".join([str(path), *map(str, problem["loc"]), problem["msg"]])) from None
