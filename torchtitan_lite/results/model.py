"""The typed form of results.json."""

import re
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from torchtitan_lite.core.text import sentences


class Model(BaseModel):
    """Unknown keys are ignored, so a reader opens what a later release wrote in the same schema.

    JSON has no NaN or infinity: they are written as null, so a number that may not be finite is optional.
    """

    # No defer_build: a late build reads its caller's frame, which can crash Python 3.13.0, and threads would race.
    model_config = ConfigDict(extra="ignore", populate_by_name=True, use_attribute_docstrings=True)


class Step(Model):
    step: int
    """Counts from 1; the jobs of a test are joined end to end."""
    loss: float | None = None
    grad_norm: float | None = None
    """The global norm before clipping."""
    lr: float | None = None
    metrics: dict[str, float | None] = {}
    """What the trainer reported through `log_metrics`."""
    job: int = 1
    """Which of the test's jobs took the step, from 1."""


class StoredCheck(Model):
    """The result of one check."""

    name: str
    passed: bool | None
    """Null when the check could not be made; `detail` says why."""
    detail: str = ""
    required: bool = False
    """If it was not checked, the test is inconclusive. False for a check that `allow_unchecked` names."""
    steps: list[tuple[int, int]] = []
    """The steps that it found right, as ranges of a first and a last step. Empty if it does not go by steps."""
    gradient_factor: float | None = None
    """A factor on every gradient that it accepted, since only a reference can judge it."""

    @property
    def step_numbers(self) -> set[int]:
        return {step for first, last in self.steps for step in range(first, last + 1)}

    @property
    def why_not_checked(self) -> str:
        return self.detail.removeprefix("not checked: ")


Stage = Literal[
    "start", "settings", "samples", "draws", "forward", "loss", "backward", "reduction", "clipping", "update", "state"
]


class Place(Model):
    """A line of the user's code."""

    file: str
    """Relative to the test's working directory, if it is below that."""
    line: int
    path: str
    """The file, as the rank that ran it named it."""
    role: str = ""
    """What the line does, such as "steps the optimizer". The mistake may be near it, and not on it."""

    @staticmethod
    def parse(place: str, role: str = "") -> "Place | None":
        """From `file:line`."""
        path, _, line = place.rpartition(":")
        return Place(file=path, path=path, line=int(line), role=role) if line.isdecimal() else None


class Finding(Model):
    """One thing that is wrong, or that could not be checked. Every report lays out these fields."""

    what: str
    """What happened, on one line that leads with the cause."""
    level: Literal["failure", "unchecked", "warning"] = "failure"
    check: str = ""
    """The check, or `lint:` and a lint's id. Empty for a job that did not finish."""
    step: int | None = None
    stage: Stage | None = None
    ranks: list[int] = []
    module: str | None = None
    module_class: str | None = None
    place: Place | None = None
    evidence: list[str] = []
    fix: str | None = None
    """What to do."""

    @property
    def lint(self) -> str | None:
        return self.check.removeprefix("lint:") if self.check.startswith("lint:") else None

    @property
    def reason(self) -> str:
        """One short line, with the step."""
        has_step = self.step is None or re.search(rf"\bstep {self.step}\b", self.what)
        lint = f"{self.lint}: " if self.lint and self.level != "unchecked" else ""
        return lint + self.what + ("" if has_step else f" (step {self.step})")

    @property
    def text(self) -> str:
        """All but the place, for where there is room for only one string."""
        return sentences(self.what, *self.evidence, self.fix)

    def adding(self, *evidence: str | None) -> "Finding":
        return self.model_copy(update={"evidence": [*self.evidence, *filter(None, evidence)]})


class Divergence(Model):
    """The first place where a test differs from its reference."""

    step: int
    quantity: str
    parameter: str | None = None
    error: float | None = None
    tolerance: float = 0.0
    pattern: str | None = None
    module: str | None = None
    """The first module that differs, where that is known."""
    stage: Stage | None = None
    """The first stage of the step that differs."""


class ErrorSeries(Model):
    """One quantity's relative error at each step; for per-parameter quantities, that of the worst parameter."""

    quantity: str
    tolerance: float
    errors: list[float | None] = []
    """One for each of the test's steps; null where it was not measured or is not finite."""
    tolerance_source: str = ""
    """Where the tolerance came from."""
    tolerances: list[float] = []
    """One for each step, where the tolerance was measured. It then replaces `tolerance`."""


class LayerError(Model):
    """The relative error of one module's output, or of its gradient."""

    module: str
    direction: Literal["forward", "backward"]
    error: float | None
    """Null when it is not finite."""
    tolerance: float


class ParameterError(Model):
    parameter: str
    quantity: str
    step: int
    error: float | None
    tolerance: float


class Comparison(Model):
    """A test compared with one reference."""

    check: str
    """The name of the check that this backs."""
    reference: str
    """Such as "one rank", "the unbroken run" or a test's name."""
    folder: str | None = None
    """The reference's folder, relative to the output folder."""
    steps: list[Step] = []
    """The reference's steps."""
    own_steps: list[Step] = []
    """Where the test was repeated without dropout for this comparison: the steps of that job."""
    series: list[ErrorSeries] = []
    worst_parameters: list[ParameterError] = []
    layers: list[LayerError] = []
    """At the first bad step, in order of execution."""


ChangeVerdict = Literal["same", "rounding", "changed", "accepted", "new", "not_repeatable", "not_checked"]
COMPARED: tuple[ChangeVerdict, ...] = ("same", "rounding", "changed", "accepted")


class ChangedLines(Model):
    file: str
    """Relative to the repository."""
    line: int
    scope: str = ""
    """The class and function around them."""
    removed: list[str] = []
    added: list[str] = []


class Change(Model):
    """How a test's training compares with the old side of `--against` or `--against-python`."""

    verdict: ChangeVerdict
    step: int | None = None
    """The first that differs, as are the stage, the module and the setting."""
    stage: Stage | None = None
    module: str | None = None
    module_class: str | None = None
    setting: str | None = None
    lines: list[ChangedLines] = []
    """Those of the diff that had run by that step, the likeliest cause first."""


class OldSide(Model):
    """What `--against` or `--against-python` compared the tests with."""

    label: str
    commit: str | None = None
    python: str | None = None
    packages: dict[str, tuple[str | None, str | None]] = {}
    """The old and the new version of each package that differs. Null where it is absent."""

    @property
    def package_changes(self) -> list[str]:
        """Those that both sides have come first."""
        ordered = sorted(self.packages.items(), key=lambda item: None in item[1])
        return [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in ordered]


class Lint(Model):
    """A known mistake that one run shows. `titan-test explain` describes each id."""

    id: str
    detail: str
    """Also in the test's `warnings`."""
    step: int | None = None


DiagnosisKind = Literal["crash", "hang", "deadlock", "mismatch", "deadline", "out_of_memory", "infrastructure"]


class StackGroup(Model):
    ranks: list[int]
    frames: list[str]
    """`file:line in function`, outermost first."""


class LastCollective(Model):
    rank: int
    operation: str
    sequence: int | None = None
    group: str = ""
    sizes: str = ""
    finished: bool = False


class Diagnosis(Model):
    kind: DiagnosisKind
    summary: str
    """The cause, in a sentence."""
    culprit_ranks: list[int] = []
    phase: str | None = None
    first_error: str | None = None
    """The first cause's traceback."""
    stacks: list[StackGroup] = []
    collectives: list[LastCollective] = []


class Recompile(Model):
    frame: str
    guard: str
    step: int | None = None
    """The step under way, counted from 1 within its job. Only the runner's own traces have it."""


class GraphBreak(Model):
    reason: str
    source: str | None = None
    """`file:line`."""


class CompiledFrame(Model):
    compile_id: str
    name: str = ""
    source: str | None = None
    seconds: float = 0.0
    phases: dict[str, float] = {}
    """Seconds by phase, each microsecond counted once."""
    cache_hits: int = 0
    cache_misses: int = 0
    is_cached: bool | None = None
    """Whether all of it came from torch's caches. None if its backend uses none."""
    cache_bypass: str | None = None
    """Why torch did not even look it up."""
    graph: str | None = None
    """A digest of the captured graph, equal on ranks that compiled the same."""
    error: str | None = None
    """Why the compile failed, if it did."""


class RankCompile(Model):
    rank: int | None = None
    run: int = 1
    seconds: float = 0.0
    unattributed: dict[str, float] = {}
    """Seconds that no compile metric counts, by span name."""
    runtime: dict[str, float] = {}
    """Seconds of CUDA graph recording and autotuning, by name."""
    frames: list[CompiledFrame] = []
    recompiles: list[Recompile] = []
    graph_breaks: list[GraphBreak] = []
    checkpointed_regions: int = 0
    """Activation checkpointing regions in the graphs that were captured."""


class CompileSummary(Model):
    """The four metrics are each the largest over the ranks."""

    seconds: float = 0.0
    unattributed_seconds: float = 0.0
    recompiles: int = 0
    graph_breaks: int = 0
    ranks: list[RankCompile] = []
    warnings: list[str] = []


class CacheWait(Model):
    """One rank's remote gets or puts on one kind of cache."""

    rank: int
    cache: str
    operation: str
    count: int = 0
    seconds: float = 0.0
    longest_seconds: float = 0.0
    hits: int = 0
    misses: int = 0
    errors: int = 0


class OperatorTime(Model):
    name: str
    calls: int
    self_cpu_us: float = 0.0
    cpu_us: float = 0.0
    self_device_us: float = 0.0
    device_us: float = 0.0


class Span(Model):
    kind: Literal["compute", "communication", "waiting", "probe", "forward", "backward"]
    start_us: float
    """From the start of the earliest rank's profile."""
    duration_us: float
    label: str = ""
    stage: int | None = None


class RankTime(Model):
    rank: int
    compute_us: float = 0.0
    communication_us: float = 0.0
    waiting_us: float = 0.0
    probe_us: float = 0.0
    timeline: list[Span] = []
    """Coarse, at most a few hundred spans; the raw trace has the rest."""


class ProfileSummary(Model):
    self_cpu_us: float = 0.0
    self_device_us: float = 0.0
    probe_us: float = 0.0
    """The CPU time of the probe and of the suite's hooks, which the operators and their totals leave out."""
    ops: list[OperatorTime] = []
    ranks: list[RankTime] = []
    straggler: int | None = None
    straggler_delay_us: float | None = None
    pipeline_idle_share: float | None = None
    warnings: list[str] = []


SCHEMA = 1
FOLDER_VERSION = 3

Status = Literal["passed", "failed", "timeout", "inconclusive", "flaky", "skipped", "xfailed", "interrupted"]
FAILURES: tuple[Status, ...] = ("failed", "timeout")
PROBLEMS: tuple[Status, ...] = (*FAILURES, "inconclusive")
"""The verdicts that need the user's attention."""


class JobResult(Model):
    """One of a test's jobs."""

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


class Observed(Model):
    """What a test was seen to do. Each count is the largest over the ranks."""

    data_parallel: str = "none"
    """The wrapper: "ddp", "fsdp1", "fsdp2", "zero1" to "zero3", "deepspeed" without ZeRO, or "none"."""
    shards: int = 1
    """Of one parameter."""
    compiled_graphs: int = 0
    recomputed_modules: int = 0
    """Activation checkpoints that one backward pass recomputes."""
    precision: str = "float32"
    """The coarsest that was seen."""
    accumulation: int = 1
    """Backward passes in one step."""


class TestResult(Model):
    """One test's verdict and metrics. A part that does not apply is null or empty."""

    __test__: ClassVar[bool] = False

    name: str
    status: Status
    ngpu: int = 1
    seconds: float = 0.0
    reason: str | None = None
    """One line: the first finding, in short."""
    findings: list[Finding] = []
    """The cause of its status first, then other failures, required checks that were not made, and lints."""
    warnings: list[str] = []
    steps: list[Step] = []
    checks: list[StoredCheck] = []
    divergence: Divergence | None = None
    culprit_ranks: list[int] = []
    compile: CompileSummary | None = None
    lints: list[Lint] = []
    cached: bool = False
    """Whether `--changed` reused the result of an earlier run."""
    device: str | None = None
    """What its ranks trained on: "cpu", "cuda" or "simulated". It may differ from the run's. Null if not run."""

    description: str = ""
    tags: list[str] = []
    features: list[str] = []
    """What the test covers, such as "fsdp" or "compile"."""
    fake_world: int | None = None
    """Under `--fake-world`, the number of simulated ranks. Nothing was trained."""
    cuda_on_cpu: bool = False
    """The CPU stood in for the script's GPUs. True whenever `device` is "simulated"."""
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
    change: Change | None = None
    diagnosis: Diagnosis | None = None
    observed: Observed | None = None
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

    @property
    def unchecked(self) -> list[StoredCheck]:
        return [check for check in self.checks if check.passed is None]


class ReferenceRun(Model):
    """A reference that is not among the selected tests."""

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
    folder_version: int = 1
    """Only a folder of the current version can be judged again. Earlier ones keep their verdicts."""
    device: str = "cpu"
    seconds: float = 0.0
    tests: list[TestResult] = []
    """Every selected test. One that has not finished is `interrupted`."""
    started_at: str | None = None
    """ISO 8601."""
    environment: Environment = Field(default_factory=Environment)
    shard: Shard | None = None
    against: OldSide | None = None
    references: list[ReferenceRun] = []
    passed_earlier: list[str] = []
    """Tests that this run left out and that passed in this folder before, so `--last-failed` leaves them out too."""
    definitions: dict[str, str] = {}
    """By name, a digest of each test's definition, its references' and the device, for `--last-failed`."""
    warnings: list[str] = []

    @property
    def is_fake_world(self) -> bool:
        return any(test.fake_world for test in self.tests)

    def require_a_comparison(self) -> None:
        """A whole run in which every test is new has shown nothing about the change, so its passes are inconclusive."""
        finished = [test for test in self.tests if test.status in ("passed", "flaky")]
        is_compared = any(test.change and test.change.verdict in COMPARED for test in self.tests)
        for test in finished if self.against and not self.shard and not is_compared else ():
            why = (check.why_not_checked for check in test.unchecked if check.name == "unchanged")
            test.status, test.reason = "inconclusive", ": ".join(["no test could be compared", *why])

    def exit_code(self, if_interrupted: int = 1) -> int:
        statuses = {test.status for test in self.tests}
        if statuses.intersection(FAILURES):
            return 1
        return if_interrupted if "interrupted" in statuses else 3 if "inconclusive" in statuses else 0
