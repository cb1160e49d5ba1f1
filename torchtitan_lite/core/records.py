"""Every kind of record that the probe writes. The writer and the reader both use these classes.

A rank's record file has one JSON object a line: `kind`, `time`, and the fields of that kind's class. Records hold
facts and codes, and no prose. Ranks may run under another interpreter, so this module uses the standard library only.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

RECORDS_VERSION = 3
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
    job_id: str = ""


GapReason = Literal[
    "error",
    "cuda_graph",
    "unknown_backend",
    "later_workers",
    "no_values",
    "hidden_values",
    "freed",
    "nested",
    "large_sparse",
    "wrong_size",
    "packed",
    "fsdp1_with_tensor_parallel",
]
"""checks/recording.py has each code's text."""


@dataclass
class NotRecordedRecord(Record, kind="not_recorded"):
    """Evidence that the probe could not get."""

    subject: str
    """An instrument's name, or what it could not read."""
    step: int
    """The first step that lacks it."""
    reason: GapReason
    detail: str = ""
    """Such as a dtype, or an error's type and message."""
    error_traceback: str = ""
    """Empty unless the cause is an error in the probe's own code."""
    kinds: list[str] = field(default_factory=list)
    """The kinds of record that are incomplete. Empty if any may be."""


@dataclass
class UnfollowedRecord(Record, kind="unfollowed"):
    """The program trains, or may train, in a way that the probe does not follow."""

    reason: Literal["hand_update", "exec"]
    step: int


@dataclass
class Option:
    """One option that the program's parser declares."""

    flag: str
    """As on a command line: `--batch-size`, or Hydra's `data.batch_size`."""
    value: bool | int | float | str | None
    """What it was parsed to. None for any other type, and for text that is not one of `choices`."""
    form: Literal["value", "switch", "assignment"]
    """`FLAG VALUE`, `FLAG` alone, or `FLAG=VALUE`."""
    type: str = ""
    """Such as "int" or "str", where the parser or the value tells."""
    choices: list[str] = field(default_factory=list)
    is_unset: bool = False
    """Whether it was parsed to None or to empty text."""


@dataclass
class OptionsRecord(Record, kind="options"):
    """Rank 0 parsed its command line. A later record's options replace those with the same flag."""

    options: list[Option]


# What was trained


@dataclass
class ModelRecord(Record, kind="model"):
    """A model with parameters that an optimizer updates."""

    modules: list[str]
    """The qualified names of its modules' classes."""
    not_in_an_optimizer: list[str]
    """Parameters that require a gradient."""
    wrappers: list[str] = field(default_factory=list)
    """Among "ddp", "fsdp1", "fsdp2" and "deepspeed"."""


@dataclass
class DeclaredLayout:
    """What a framework or a suite says about a parameter that may be split by hand."""

    dim: int | None
    """None if the tensor is not split."""
    fused: list[int]
    """The relative sizes of the projections that lie side by side along `dim`. Each is split by itself."""
    is_tied: bool = False
    """Whether another pipeline stage has a copy."""
    is_expert: bool = False


@dataclass
class ParameterShard:
    name: str
    shape: tuple[int, ...]
    """Of the whole parameter."""
    ranges: list[list[list[int]]]
    """For each dimension, the `[start, stop]` ranges of global indices that this rank holds.

    A part of a flat buffer has one range, of the flattened parameter.
    """
    pieces: int
    """The number of shards that make up the parameter."""
    dtype: str
    device: str
    source: str = "plain"
    """Or "dtensor", "fsdp1", "zero1" to "zero3", "master". In a `buffers` record: "buffer", "copy1", "copy2", ..."""
    declared: DeclaredLayout | None = None
    piece: int = 0
    """From 1, in a one-rank job that reads a parameter in the pieces into which the ranks split it by hand."""


@dataclass
class ParametersRecord(Record, kind="parameters"):
    """Parameters that later records refer to by number. Numbers count from 0 over all of a rank's such records."""

    parameters: list[ParameterShard]


@dataclass
class BuffersRecord(Record, kind="buffers"):
    """Saved buffers, and the tensors of untrained copies of a model. They are numbered like the parameters."""

    buffers: list[ParameterShard]


@dataclass
class ReductionRecord(Record, kind="reduction"):
    """DDP, FSDP or ZeRO reduces these parameters' gradients over one process group. Hybrid sharding uses two."""

    ranks: list[int]
    parameters: list[str]


@dataclass
class ModelParallelRecord(Record, kind="model_parallel"):
    """In the first step, this rank's model needed other ranks."""

    groups: list[list[int]]
    """The ranks of each group that communicated inside a forward or a backward pass."""
    previous_stage: int | None
    """The rank that it received a message from before its first forward pass."""


@dataclass
class Part:
    """What one rank's tensor is of a parameter that is split by hand, or has another name on that rank."""

    rank: int
    name: str
    whole: str
    """The parameter's name."""
    piece: int = 0
    """From 1 if it is split. Ranks with one piece hold copies."""
    is_padded: bool = False


@dataclass
class GuessedSplit:
    """Neither a declaration nor the starting values settle how the ranks split this parameter."""

    name: str
    dim: int | None
    """None if the ranks share out a list of modules."""
    fused: int = 1
    """How many projections it may hold."""
    padded_size: int | None = None


@dataclass
class SplitsRecord(Record, kind="splits"):
    """Where a one-rank job found the ranks' tensors in its own model. It leaves out those that are plain copies."""

    parts: list[Part]
    guesses: list[GuessedSplit]
    equal_shards: list[str]
    """Parameters whose pieces all start with the same values, other than constants."""
    unplaced: list[str]
    """The tensors of either side that have no counterpart."""


@dataclass
class StaleParametersRecord(Record, kind="stale_parameters"):
    """An optimizer holds tensors that the model has replaced with others."""

    names: list[str]


@dataclass
class OptimizerRecord(Record, kind="optimizer"):
    """The first step of each class of optimizer."""

    name: str
    fused: bool
    foreach: bool = False


@dataclass
class ParameterTable:
    """One row of numbers for each of some parameters."""

    parameters: list[int] | None
    """The parameter number of each row. None stands for 0, 1, 2 and so on."""
    width: int
    values: str
    """The rows in base64."""
    dtype: str = "<f4"
    """As numpy names it. A job that is repeated in float64 keeps that precision."""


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
    starting_weights: ParameterTable | None = None
    """Before the update, for parameters that take their first step in this job."""
    gradients: ParameterTable | None = None
    """Before clipping."""
    clipped_norms: ParameterTable | None = None
    """The norms of the gradients that were clipped, after clipping."""
    weights: ParameterTable | None = None
    """After the update."""
    checksums: ParameterTable | None = None
    """Position-sensitive hashes of the weights' bits."""
    buffer_values: ParameterTable | None = None
    """By buffer number: the fingerprint, then the counts of NaNs and of infinities."""
    gradients_after_update: ParameterTable | None = None
    """Only if the optimizer communicated, since it may have reduced the gradients itself."""
    checksums_before: ParameterTable | None = None
    """Of the weights before the update. Only if the script changed them since the last one."""
    model_weights: ParameterTable | None = None
    """For master weights, before the update: a hash of the model's own parameter, and the share that is stale."""


@dataclass
class SkippedStepsRecord(Record, kind="skipped_steps"):
    """The training loop went on after its last update, until the program ended."""

    steps_done: int
    by_scaler: int
    by_script: int
    """Steps' worth of passes that no optimizer or scaler followed."""
    last_loss_is_finite: bool
    error: str = ""
    """The type of the last exception that the model raised in those passes."""


@dataclass
class JoinRecord(Record, kind="join"):
    """A `join()` context ended, in which ranks may take different numbers of steps."""

    steps_done: int


@dataclass
class MetricsRecord(Record, kind="metrics"):
    """A call of `log_metrics`."""

    step: int
    trainer_step: int | None
    """The trainer's own number for the step."""
    values: dict[str, float]


# Replay, and the modules' outputs


@dataclass
class Deviation:
    """Relative to the norm of the tensor."""

    error: float
    """Between the real tensor and the twin's."""
    noise: float
    """Between the twin's tensor and that of a twin whose weights were perturbed in the last bits."""


@dataclass
class ReplayedLayer:
    name: str
    caller: str | None
    """The module that called it."""
    began: int
    """Sorts the modules by when their calls began."""
    deviations: dict[str, Deviation]
    """Those of `input`, `output`, `input_gradient` and `output_gradient` that were seen in both passes."""


@dataclass(frozen=True)
class Reason:
    """Why a step was not replayed, or why a difference may not be a fault. checks/replay.py has each code's text."""

    code: str
    arguments: tuple[str | int | float, ...] = ()


@dataclass
class Reading:
    """One value that a real gradient had between the backward pass and the update."""

    sketch: str
    line: str | None
    """As `file:line`, the script's write that led to it. None for the first, and after torch's clipping by norm."""


@dataclass
class ReplayedParameter:
    """Gradients are sketches of whole tensors, as float32 in base64. They are linear, so those of ranks add up."""

    name: str
    size: int
    twin: str
    """The sum over this rank's backward passes."""
    noise: str | None
    """What each perturbed twin's sum differs by, one after the other."""
    terms: int
    magnitude: float
    """The root of the sum of the terms' squared norms."""
    is_replayed: bool
    """False if the parameter belongs to no module whose call was seen."""
    has_stale_gradient: bool
    """Whether it still had the gradient of its last update when the first backward pass began."""
    doubt: Reason | None
    readings: list[Reading]
    """Empty if this rank did not use the gradient."""
    dtype: str
    is_wrapped: bool
    """Whether DDP, FSDP or DTensor reduces the gradient."""
    norm: float
    """Of the real gradient before clipping."""
    clip: int | None
    """The position of the call that clipped it."""
    optimizer: int | None
    slices: str | None = None
    """The ranges that `readings` and `norm` cover, if the optimizer holds flat buffers or master weights."""


@dataclass
class Clip:
    max_norm: float | None
    """None unless the call clipped by the Euclidean norm."""
    factor: float | None
    """What the call multiplied the gradients by."""
    norm_error: float
    """How far torch's norms of this rank's gradients, in their own dtype, are from those in float64."""


@dataclass
class ReplayRecord(Record, kind="replay"):
    """One step beside its replay on a plain twin of the model."""

    step: int
    not_checked: Reason | None = None
    doubts: list[Reason] = field(default_factory=list)
    is_exact: bool = False
    """Whether every module's output, and its gradient, equalled the twin's bit for bit."""
    compute_dtype: str = "float32"
    sum_dtype: str = "float32"
    """The coarsest in which gradients were added up."""
    clips: list[Clip] = field(default_factory=list)
    parameters: list[ReplayedParameter] = field(default_factory=list)
    layers: list[ReplayedLayer] = field(default_factory=list)
    """In the order in which their calls ended."""
    buffers: dict[str, Deviation] = field(default_factory=dict)
    error: str = ""
    """The message of what the twin raised. Secrets are masked in a record's own fields, and not in a reason's."""
    untested: list[Reason] = field(default_factory=list)
    """Why agreement with the twin would prove nothing."""
    outside_functions: list[str] = field(default_factory=list)
    """The `autograd.Function`s of the script's that ran outside the model, where no twin runs."""


@dataclass
class Moments:
    """Sums over a tensor's elements. Their means are the same however the tensor is split or copied over ranks."""

    width: int
    """The size of the last dimension, or 0 if it varies."""
    sums: list[float]
    """The count, the sum, the sum of squares, then sums with weights that depend on the last index."""

    def __add__(self, other: "Moments") -> "Moments":
        sums = [ours + theirs for ours, theirs in zip(self.sums, other.sums, strict=True)]
        return Moments(self.width if self.width == other.width else 0, sums)


@dataclass
class LayerMoments:
    name: str
    caller: str | None
    input: Moments | None
    output: Moments | None
    kind: str = ""
    """The module's class."""

    def __add__(self, other: "LayerMoments") -> "LayerMoments":
        given = self.input and other.input and self.input + other.input
        returned = self.output and other.output and self.output + other.output
        return LayerMoments(self.name, self.caller, given, returned, self.kind)


@dataclass
class LayersRecord(Record, kind="layers"):
    """What the modules were given and returned in a job's first step, in the order in which their calls ended."""

    layers: list[LayerMoments]


@dataclass
class LinesRecord(Record, kind="lines"):
    """The project's lines that first ran in this step, or before it, by file."""

    step: int
    lines: dict[str, list[int]]


# Stops and resumes of a script


@dataclass
class StateRecord(Record, kind="state"):
    """Hashes before or after one optimizer's update."""

    step: int
    """The test's step, which goes on counting after a resume."""
    is_after: bool
    first_parameter: str
    """Tells the optimizers of one script apart."""
    weights: int
    optimizer: dict[str, int]
    """By key of the optimizer's state."""
    other: dict[str, int] = field(default_factory=dict)
    """After an update: `random_state`, and `loss_scale` if there is a loss scaler."""

    @property
    def steps_done(self) -> int:
        return self.step if self.is_after else self.step - 1


@dataclass
class ResumeRecord(Record, kind="resume"):
    """A later job's first update."""

    restored_step: int | None
    """The step after which the previous job had these weights. None if it never had them."""
    has_saved_optimizer: bool = False
    """Whether the optimizer's state is one that the previous job reached by training."""


@dataclass
class LoaderPosition:
    """A batch that a data loader handed out."""

    indices: int
    """A checksum."""
    samples: int
    """The length of the dataset."""
    is_drawn: bool
    """Whether a new random draw picked it, as at the start of a shuffled epoch, and not the order of an open epoch."""


@dataclass
class StepStateRecord(Record, kind="step_state"):
    """Hashes of the state with which a step began."""

    step: int
    generators_at_call: dict[str, int] = field(default_factory=dict)
    """As the step's first model call began."""
    generators_at_end: dict[str, int] = field(default_factory=dict)
    buffers: int = 0
    """Those of that call's model which belong in a checkpoint. 0 if it has none."""
    untrained: int = 0
    """The trained models' parameters that no optimizer holds, before the step's first update. 0 if there are none."""
    loss_scale: int | None = None
    position: LoaderPosition | None = None
    """The step's last batch."""


@dataclass
class CheckpointRecord(Record, kind="checkpoint"):
    """The script is about to save tensors after a step, or a later job to load some that exist before its first."""

    action: Literal["save", "load"]
    steps_done: int
    path: str | None
    """A file, or the folder of a distributed checkpoint. None for a buffer in memory."""


Site = Literal["batch", "forward", "backward", "clipping", "optimizer", "update", "save", "load", "load_state_dict"]


@dataclass
class SiteRecord(Record, kind="site"):
    """A line of the user's code that does one part of the training."""

    site: Site
    place: str
    """As `file:line`."""


@dataclass
class ModuleClassesRecord(Record, kind="module_classes"):
    classes: dict[str, str]
    """By the module's name, which is empty for the whole model."""
    forwards: dict[str, str]
    """By class, the `file:line` of each `forward` that the user wrote."""


@dataclass
class EpochLengthRecord(Record, kind="epoch_length"):
    """Of the data loader that gave the first training batch."""

    batches: int


@dataclass
class StopRecord(Record, kind="stop"):
    """The probe ended the job, at `max_steps` or `resume_at`."""

    steps_done: int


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
    """How often a step made `passes`, `recomputations`, `per_operator_recomputations` and `gathers_in_backward`."""

    step: int
    counts: dict[str, int]


@dataclass
class SaveRecord(Record, kind="save"):
    """A save through `torch.distributed.checkpoint`."""

    steps_done: int
    in_background: bool


# What the lints and the causes of a difference need


@dataclass
class InputFingerprint:
    """One tensor argument of a model, over a step's training calls. It does not depend on the rows' order."""

    name: str
    calls: int
    rows: int
    values: int
    row_hash: int
    """The sum of the rows' hashes, modulo 2**64, so ranks and microbatches add up."""
    value_hash: int | None
    """The same for single values, which survives a split along any dimension. None if rows were thinned."""
    moments: tuple[float, float] | None
    """The sum and the sum of squares of floating-point values, which rounding hardly changes."""


@dataclass
class ForwardRecord(Record, kind="forward"):
    """The model calls that one step's gradients came from."""

    step: int
    inputs: list[InputFingerprint]
    random_state: int
    """A checksum of torch's generator as the first call began."""
    draws: bool
    """Whether the calls drew from that generator."""
    calls: int = 0
    """Those with gradients on since the last step, even if they were thrown away."""
    batches: int = 0
    """Taken from data loaders since the last step, other than for validation."""
    rows: list[int] = field(default_factory=list)
    """A short hash of each sample, for a job's first samples."""


@dataclass
class TapeRecord(Record, kind="tape"):
    """What a step wrote to the tape, or took from it."""

    step: int
    sources: list[str]
    """So far, among "loader", "draws" and "cut". A fed job has "cut" only where the tape replaced other values."""
    has_other_draws: bool
    """Whether a forward pass drew from Python's or numpy's generator, or an update from torch's."""
    is_full: bool
    epoch_batches: float | None
    """The length of the training loader. In a fed job, in batches of the size that the ranks had."""
    base_rates: list[float]
    """The `initial_lr` that a scheduler left in each parameter group."""


@dataclass
class LossTerm:
    """One reduction to a scalar that the loss depends on."""

    place: str
    """As `file:line`."""
    total: float
    """Of the elements that were reduced."""
    squares: float
    weight: float
    """The derivative of the loss by each element."""


@dataclass
class LossRecord(Record, kind="loss"):
    """How a step's loss was put together. Only jobs with a tape write it."""

    step: int
    terms: list[LossTerm]
    targets: list[InputFingerprint]
    """What torch's loss functions were given, by place, without the ignored ones."""
    gathered_at: str | None
    """A place at which values that were gathered from other ranks joined the loss."""


@dataclass
class StartingBuffersRecord(Record, kind="starting_buffers"):
    """A model's buffers before its first training call, with those that no checkpoint holds."""

    buffers: list[InputFingerprint]


@dataclass
class ModesRecord(Record, kind="modes"):
    """The layers that act differently in eval mode, from this step on."""

    step: int
    dropout: dict[str, float]
    """In training mode, each with its rate."""
    batch_norm: list[str]
    """In training mode, with statistics of this rank's batch alone."""
    left_in_eval: list[str]
    """Of both kinds: their whole model is in eval mode, and was trained or validated before."""


@dataclass
class EpochRecord(Record, kind="epoch"):
    """One of torch's samplers began a pass over the training data."""

    step: int
    sampler: str
    order: int
    """A checksum of its first indices."""
    is_distributed: bool = False
    is_sequential: bool = False
    """It does not shuffle, so the script chose one order for every epoch."""
    dataset: int = 0
    """Tells the rank's datasets apart. Two of one length get the same order from the same seed."""


@dataclass
class LoaderDrawRecord(Record, kind="loader_draw"):
    """A dataset drew random numbers for one of a loader's first batches."""

    step: int
    worker: int | None
    generator: str
    state: int
    """A checksum of the generator after the batch."""
    indices: int
    """A checksum of the batch's indices."""


@dataclass
class WorkerRowsRecord(Record, kind="worker_rows"):
    """One of the first training batches that a loader's workers took from an iterable dataset."""

    step: int
    loader: int
    """Counts the passes over such loaders."""
    worker: int
    rows: list[int]
    """A short hash of each sample."""


@dataclass
class SeedRecord(Record, kind="seed"):
    """torch's generator was seeded, by another kind of code than the last time."""

    by_library: bool


@dataclass
class Broadcast:
    operator: str
    outputs: tuple[int, ...]
    pairs: tuple[int, ...]


@dataclass
class LossInputsRecord(Record, kind="loss_inputs"):
    """What the graph of one of the first backward passes shows. Operators have autograd's names."""

    step: int
    shifts: list[int]
    """For the losses whose targets are input tokens: from an output's position to its target's."""
    given_probabilities: list[tuple[str, str]]
    """An operator that returns probabilities, and one that takes them for logits or logarithms."""
    broadcasts: list[Broadcast]
    """Losses that pair every output with every target."""


LeakRule = Literal["future_leak", "document_leak", "padding_leak", "sample_leak"]


@dataclass
class Leak:
    rule: LeakRule
    is_declared: bool
    """Whether the model was told of the padding or the documents, or the targets show which are the samples."""


@dataclass
class InfluenceRecord(Record, kind="influence"):
    """A backward pass that was narrowed to a few outputs."""

    step: int
    is_control: bool
    """It started from no output at all."""
    is_trace: bool
    """It only looked for the first module that leaks."""
    has_gradient: bool
    """Whether any input got one."""
    rules: list[LeakRule] = field(default_factory=list)
    """Those that applied."""
    leaks: list[Leak] = field(default_factory=list)
    modules: dict[LeakRule, str] = field(default_factory=dict)
    padding_reaches_loss: bool = False
    shift: int | None = None
    """As in `LossInputsRecord`, if the outputs were those of such a loss."""
    reads_earlier_tokens: bool = False


@dataclass
class UninitializedRecord(Record, kind="uninitialized"):
    """Parameters and buffers that still held new memory's NaN in a model's first call, whose output had it too."""

    names: list[str]


@dataclass
class UnloadedRecord(Record, kind="unloaded"):
    """`load_state_dict(strict=False)` left out parameters that the dictionary has under other names."""

    parameters: list[str]
    key: str
    """The first one's name in the dictionary."""
    loaded: int
    """How many keys did match."""


@dataclass
class StaleGradientRecord(Record, kind="stale_gradient"):
    """The first update whose gradient was added to that of the update before it."""

    step: int
    parameter: str


@dataclass
class PassesRecord(Record, kind="passes"):
    """What the backward passes of one loop gave a parameter before an update, as a fingerprint's projections."""

    step: int
    parameter: str
    passes: int
    last: list[float]
    total: list[float]


@dataclass
class LossScaleRecord(Record, kind="loss_scale"):
    """An update after a scaled loss."""

    step: int
    scale: float
    divisor: float
    """What the gradients were divided by since the backward pass, apart from clipping."""


@dataclass
class SpareParametersRecord(Record, kind="spare_parameters"):
    """Parameters without a gradient by choice: it is dropped, their output is spare, or no optimizer has them."""

    names: list[str]


@dataclass
class SideState:
    name: str
    """After the script's variable, such as "teacher" or "criterion.center"."""
    is_copy: bool
    """Whether it is a copy of a trained model. Otherwise it is the buffer of a module that is not trained."""
    shards: int
    """A hash of which parts this rank holds."""
    checksum: int
    was_called: bool
    is_near: bool
    """Whether a copy's values were close to the trained ones when it was found."""


@dataclass
class SideStateRecord(Record, kind="side_state"):
    """State beside the trained model, at the end of one of the first steps."""

    step: int
    states: list[SideState]


@dataclass
class GroupSettings:
    group: int
    parameters: list[str] | None
    """Those that require gradients. None if they are as before."""
    settings: dict[str, Any]
    """Those that changed, such as `lr`. `optimizer` is the class."""


@dataclass
class SettingsRecord(Record, kind="settings"):
    """The optimizers' parameter groups that are new or changed in this step."""

    step: int
    groups: list[GroupSettings]


@dataclass
class IdleOptimizerRecord(Record, kind="idle_optimizer"):
    """Parameters with gradients whose optimizer has not stepped yet. A later record replaces this one."""

    parameters: list[str]


@dataclass
class ClipRecord(Record, kind="clip"):
    """The last clipping of an optimizer's gradients before its update."""

    step: int
    limit: float
    norm: float | None
    """What the clipping function returned, if that was a plain number."""
    later_divisor: float | None
    """What the gradients were divided by between the clipping and the update."""


@dataclass
class LostTieRecord(Record, kind="lost_tie"):
    """Two parameters that were once one."""

    step: int
    parameters: tuple[str, str]


@dataclass
class SavedTensor:
    parameters: list[str]
    """Those that its key may stand for. Two models can have the same keys."""
    shape: tuple[int, ...]
    """Of the values in the file."""
    dtype: str
    fingerprint: str | None
    """None if it is the memory of a live parameter."""


@dataclass
class SavedWeightsRecord(Record, kind="saved_weights"):
    """A dictionary of weights in a file that the script saved."""

    steps_done: int
    file: str | None
    key: str
    """The dictionary's place in the file, such as "model"."""
    tensors: list[SavedTensor]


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
class DeviceRecord(Record, kind="device"):
    """Where the first step ran."""

    types: list[str]
    """The device types of its losses and parameters, such as "cuda"."""


GpuRequest = Literal["program", "default_device", "default_backend"]
"""The program or a library asked for a GPU, or about one; or torch took the GPU, or NCCL, for lack of a choice."""


@dataclass
class GpuRequestsRecord(Record, kind="gpu_requests"):
    """Who has turned to the simulated GPUs so far."""

    requests: list[GpuRequest]


@dataclass
class MemoryRecord(Record, kind="memory"):
    """A new peak of this rank's memory."""

    peak_bytes: int


@dataclass
class MemoryUseRecord(Record, kind="memory_use"):
    """This rank's memory at the end of a step."""

    step: int
    used_bytes: int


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
