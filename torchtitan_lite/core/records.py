"""Every kind of record that the probe writes. The writer and the reader both use these classes.

A rank's record file has one JSON object a line: `kind`, `time`, and the fields of that kind's class. Stored records
must stay readable, so a new field needs a default. Ranks may run under another interpreter, so this module uses
the standard library only.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

RECORDS_VERSION = 1
PROBE_SPAN = "titan_test::probe"
"""In a profiler trace, the name of the spans around the probe's own work."""


class Record:
    """A subclass names its kind, as in `class StepRecord(Record, kind="step")`, which registers it."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.kind = kind
        RECORD_KINDS[kind] = cls


RECORD_KINDS: dict[str, type[Record]] = {}


@dataclass
class StartRecord(Record, kind="start"):
    """The first line of every file."""

    version: int
    rank: int


@dataclass
class NotRecordedRecord(Record, kind="not_recorded"):
    """Evidence that the probe could not get."""

    subject: str
    """An instrument's name, or what it could not read."""
    step: int
    """The first step that lacks it."""
    reason: str
    error_traceback: str
    """Empty unless the cause is an error in the probe's own code."""


# What was trained


@dataclass
class ModelRecord(Record, kind="model"):
    """A model with parameters that an optimizer updates."""

    modules: list[str]
    """The qualified names of its modules' classes."""
    not_in_an_optimizer: list[str]
    """Parameters that require a gradient."""


@dataclass
class ParameterShard:
    name: str
    shape: tuple[int, ...]
    """Of the whole parameter."""
    ranges: list[list[list[int]]]
    """For each dimension, the `[start, stop]` ranges of global indices that this rank holds."""
    pieces: int
    """The number of shards that make up the parameter."""
    dtype: str
    device: str


@dataclass
class ParametersRecord(Record, kind="parameters"):
    """Parameters that later records refer to by number. Numbers count from 0 over all of a rank's such records."""

    parameters: list[ParameterShard]


@dataclass
class OptimizerRecord(Record, kind="optimizer"):
    """The first step of each class of optimizer."""

    name: str
    fused: bool


@dataclass
class ParameterTable:
    """One row of numbers for each of some parameters."""

    parameters: list[int] | None
    """The parameter number of each row. None stands for 0, 1, 2 and so on."""
    width: int
    values: str
    """The rows in base64: little-endian float32, or int32 for checksums."""


@dataclass
class BufferFingerprint:
    shape: tuple[int, ...]
    fingerprint: str


@dataclass
class StepRecord(Record, kind="step"):
    """One optimizer step. The tables hold fingerprints of this rank's shards, unless they say otherwise."""

    step: int
    """From 1 in each job."""
    cpu_seconds: float
    loss: float | None
    """The sum of the scalars that `backward` was called on."""
    rates: list[float]
    """The distinct learning rates."""
    in_backward: bool
    """Whether the optimizer ran inside the backward pass."""
    starting_weights: ParameterTable | None
    """Before the update, for parameters that take their first step in this job."""
    gradients: ParameterTable | None
    """Before clipping."""
    clipped_norms: ParameterTable | None
    """The norms of the gradients that were clipped, after clipping."""
    weights: ParameterTable | None
    """After the update."""
    checksums: ParameterTable | None
    """Of the weights' bits."""
    state: dict[str, int] | None
    """Checksums of the optimizer state and the random state, in tests of a resume."""
    buffers: dict[str, BufferFingerprint]


@dataclass
class MetricsRecord(Record, kind="metrics"):
    """A call of `log_metrics`."""

    step: int
    trainer_step: int | None
    """The trainer's own number for the step."""
    values: dict[str, float]


# Which features took effect


@dataclass
class GraphRecord(Record, kind="graph"):
    """The autograd graphs of the first step."""

    nodes: dict[str, int]
    """How often each type of node occurs."""
    dtypes: list[str]
    shapes: list[tuple[int, ...]]
    """Of the activations that have three dimensions."""
    stages: list[int]
    """The pipeline stages that this rank ran."""
    schedules: list[str]
    tf32: list[str]
    """The kinds of operator that were allowed to use TF32."""


@dataclass
class EffectsRecord(Record, kind="effects"):
    """How often a step made `passes`, `recomputations` and `per_operator_recomputations`."""

    step: int
    counts: dict[str, int]


@dataclass
class SaveRecord(Record, kind="save"):
    """A save through `torch.distributed.checkpoint`."""

    steps_done: int
    in_background: bool


# Communication


@dataclass
class CollectivesRecord(Record, kind="collectives"):
    """The collectives, sends and receives of one step."""

    step: int
    count: int
    so_far: dict[str, int]
    """Collectives since the job began, by channel: one backend of one process group."""
    by_op: dict[str, int] = field(default_factory=dict)
    """`count` by operation, for the first step."""


# Time and memory


@dataclass
class MemoryRecord(Record, kind="memory"):
    """A new peak of this rank's memory."""

    peak_bytes: int


@dataclass
class ProfileRecord(Record, kind="profile"):
    """The probe was about to start the profiler."""


@dataclass
class CacheCallRecord(Record, kind="cache_call"):
    """A get or put on a remote compile cache began."""

    cache: str
    operation: str


@dataclass
class CacheWaitRecord(Record, kind="cache_wait"):
    """A get or put on a remote compile cache ended."""

    cache: str
    operation: str
    seconds: float
    outcome: Literal["hit", "miss", "stored", "error"]
    error: str = ""


@dataclass
class CacheCountersRecord(Record, kind="cache_counters"):
    """torch's own `total_calls` and `total_time_us` for each remote cache operation, as the rank exits."""

    counters: dict[str, dict[str, int]]
