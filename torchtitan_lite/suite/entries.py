"""A suite file as it is written. The docstrings of the keys go into the published JSON Schema."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, WithJsonSchema

from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.core.manifest import Expect, LintId, Table, Tolerance
from torchtitan_lite.suite.model import MAX_MATRIX_AXES, MAX_RANKS, MAX_RUNS, MAX_SECONDS, MAX_TESTS, MAX_TEXT_LENGTH

SUITE_VERSION = 1


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character, which no process can be given")
    return text


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text.strip()


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _as_choice(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _module_names(names: list[str]) -> list[str]:
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{name!r} is not a module's name, as in 'transformers.trainer'")
    return names


def _reason(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("takes the reason as a string; leave the key out for a test that is meant to pass")
    return value


def _setting(value: Any) -> Any:
    if type(value) not in (str, int, bool):
        raise ValueError("should be a string, a whole number, true or false")
    return value


def _axis(value: Any) -> Any:
    choices = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(choices, list) or not choices:
        raise ValueError("should be a list of override strings, or a table of them by label, and not empty")
    if any(isinstance(choice, dict) for choice in choices):
        raise ValueError("holds a table where an override string belongs; exclusions go in 'matrix_exclude'")
    if any(type(choice) not in (str, int) for choice in choices):
        raise ValueError("each choice should be one string of overrides")
    if any(isinstance(choice, int) and not 1 <= choice <= MAX_RANKS for choice in choices):
        raise ValueError(f"takes override strings, or numbers of ranks from 1 to {MAX_RANKS}")
    return value


Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), AfterValidator(_without_nul)]
Filled = Annotated[Text, AfterValidator(_filled)]
_ONE_OR_MANY = WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]})
Texts = Annotated[list[Text], BeforeValidator(_as_list), _ONE_OR_MANY]
Names = Annotated[list[Filled], BeforeValidator(_as_list), _ONE_OR_MANY]
ModuleNames = Annotated[Names, AfterValidator(_module_names)]
Scalar = Annotated[Text, BeforeValidator(_as_text), WithJsonSchema({"type": ["string", "number"]})]
Reason = Annotated[Filled, BeforeValidator(_reason)]
Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS)]
Axis = Annotated[list[Text | Ranks] | dict[Filled, Text | Ranks], BeforeValidator(_axis)]


def _lint_ids(value: Any) -> Any:
    ids = ["all"] if value == "all" else value
    if not isinstance(ids, list):
        raise ValueError('should be a list of lints, or "all"')
    known = get_args(LintId)
    for name in ids:
        if name not in (*known, "all"):
            hint = did_you_mean(str(name), known) or f"; the lints are {', '.join(known)}"
            raise ValueError(f"names the unknown lint {name!r}{hint}")
    return ids


# The checks that can lack evidence. Suites load without the package `checks`, so a test keeps this list complete.
_CHECK_NAMES = (
    *("learning", "trained", "device", "exchange", "buffers", "restored", "replay", "resume", "matches", "loss"),
    "microbatches",
    *(
        "unchanged",
        "replicas",
        "master_weights",
        "recording",
        "metrics",
        "expectations",
        "budgets",
        "checked_gradients",
        "checkpoints",
        "export",
        "validation_loss",
    ),
)


def _check_names(names: list[str]) -> list[str]:
    """A lint's id stands for its check, `lint:ID`."""
    lints = get_args(LintId)
    known = (*_CHECK_NAMES, *(f"lint:{lint}" for lint in lints), "all")
    checks = [f"lint:{name}" if name in lints else name for name in names]
    for name in checks:
        kind, _, subject = name.partition(":")
        if name not in known and not (kind in ("feature", "metric") and subject):
            listed = f"; the checks are {', '.join(_CHECK_NAMES)}, lint:ID, metric:NAME and feature:NAME"
            raise ValueError(f"names the unknown check {name!r}{did_you_mean(name, known) or listed}")
    return checks


class FusedShards(Table):
    """A parameter that holds several projections side by side, each of which is split by itself."""

    dim: int
    """The dimension that is split."""
    fused: Annotated[int, Field(ge=1, le=64)] | Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1)] = 1
    """The number of projections, or their relative sizes."""


def _shards(value: Any) -> Any:
    for glob, layout in value.items() if isinstance(value, dict) else ():
        if isinstance(layout, dict) and not {"dim"} <= layout.keys() <= FusedShards.model_fields.keys():
            example = '"*.qkv.weight" = { dim = 0, fused = 3 }'
            raise ValueError(f"takes only 'dim' and 'fused' for {glob!r}; put a glob in quotes, as in {example}")
        if type(layout) not in (int, dict) and layout != "modules":
            raise ValueError(f'takes a dimension, a table with dim and fused, or "modules" for {glob!r}')
    return value


class Settings(Table):
    """The keys that both [suite] and [[test]] take."""

    config: Filled | None = None
    """A job config for the built-in trainer, relative to this file."""
    script: Filled | None = None
    """A training script, relative to this file."""
    module: Filled | None = None
    """A training module, run as with `python -m`."""
    args: Texts | None = None
    """Arguments that come before the overrides in every job."""
    cwd: Filled | None = None
    """The ranks' working directory, relative to this file; this file's folder by default."""
    python: Filled | None = None
    """The interpreter of the ranks, when it is not the runner's."""
    accelerate: bool | Filled | None = None
    """A config of Accelerate, relative to this file. The ranks get what `accelerate launch` would give them."""
    accelerate_args: Texts | None = None
    """Flags of `accelerate launch`. They imply `accelerate = true`, which takes Accelerate's default config."""
    model_flavor: Filled | None = None
    """Short for a leading `--model.flavor` override."""
    description: Text | None = None
    """Shown in lists and reports."""
    ngpu: Ranks | None = None
    """The number of ranks over all nodes; 4 by default."""
    nnodes: Ranks | None = None
    """The number of nodes that the ranks are spread over under Slurm."""
    tags: Names | None = None
    """Labels for `--tag`. A test's tags add to the suite's."""
    env: dict[Text, Scalar] | None = None
    """Environment variables of the ranks. TITAN_TEST_CUDA_DEVICES is the number of GPUs that each node is given."""
    timeout: Seconds | None = None
    """The deadline, in seconds."""
    stall_timeout: Seconds | None = None
    """Seconds without progress after which a job counts as hung."""
    matches: Filled | None = None
    """The name of a test that this one must train the same as."""
    if_comparable: bool | None = None
    """`matches` is not checked, and says why, when the two tests differ in their start, samples or random draws."""
    resume_at: Annotated[list[Annotated[int, Field(ge=1)]], Field(max_length=MAX_RUNS)] | None = None
    """Steps after which the job is stopped and started again. The result must equal the unbroken run."""
    resume_args: Texts | None = None
    """Arguments added to each job that `resume_at` starts again. {checkpoint} is the file that was saved last."""
    max_steps: Annotated[int, Field(ge=1)] | None = None
    """The runner ends the ranks after this many optimizer steps."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """Seeds Python, numpy and torch before a script's first line, differently on each rank; 0 by default."""
    reference: bool | None = None
    """Compares the test with a one-rank job that the runner derives. Only the built-in trainer does so by default."""
    reference_args: Texts | None = None
    """Arguments added to a script's one-rank job, such as its batch size. They imply `reference = true`."""
    replicas: bool | list[str] | None = None
    """False when parameters of one name on several ranks are not meant to be copies, or globs of those that are."""
    shards: Annotated[dict[Filled, int | Literal["modules"] | FusedShards], BeforeValidator(_shards)] | None = None
    """By a glob of parameters: the dimension along which the script splits them, where that cannot be found."""
    setup: Filled | None = None
    """The name of a test whose files this one starts from, such as a seed checkpoint."""
    replay: bool | Annotated[int, Field(ge=1)] | None = None
    """Checks each job's first steps against a plain twin of the model. True is 3 steps; a number sets how many."""
    skip: Reason | None = None
    """The reason why the test is not run."""
    xfail: Reason | None = None
    """The reason why the test is known to fail. It runs, and passing is a failure."""
    profile: bool | None = None
    """Profile the ranks."""
    deterministic: bool | None = None
    """Run a script with deterministic kernels and without TF32."""
    cuda_on_cpu: bool | None = None
    """Where the test gets no real GPUs, its ranks get simulated ones."""
    cold_compile_cache: bool | None = None
    """Start from an empty compile cache."""
    remote_cache: Filled | None = None
    """The URL of a Redis server for torch's remote compile cache."""
    preload: ModuleNames | None = None
    """Installed modules that are imported once, before ranks are forked, or "auto". They add to the suite's."""
    hooks: Names | None = None
    """Functions, as `file.py:name` or `module:name`, called in each rank at every step. They add to the suite's."""
    checks: Names | None = None
    """Functions, named like hooks, called with the test's result. They add to the suite's."""
    fail_on: Annotated[list[LintId | Literal["all"]] | Literal["all"], BeforeValidator(_lint_ids)] | None = None
    """Lints that fail the test, or "all". They add to the suite's."""
    ignore: Annotated[list[LintId | Literal["all"]] | Literal["all"], BeforeValidator(_lint_ids)] | None = None
    """Lints that are not reported, or "all". They add to the suite's."""
    allow_unchecked: Annotated[Names, AfterValidator(_check_names)] | None = None
    """Checks that may lack evidence without making the test inconclusive, or "all". They add to the suite's."""
    writes: Names | None = None
    """Files and folders, relative to this file, that the test may really change. They add to the suite's."""
    private: bool | None = None
    """What a script writes to temporary folders and ~/.cache stays private to the test, and `writes` does not apply."""
    expect: Expect | None = None
    tolerance: Tolerance | None = None
    slurm: dict[Filled, Annotated[Text | int | bool, BeforeValidator(_setting)]] | None = None
    """Resources for `--launcher slurm`, such as partition, account and time."""


class SuiteTable(Settings):
    """Defaults for every test of the file."""

    version: Annotated[int, Field(ge=1, le=SUITE_VERSION)] = SUITE_VERSION
    """The version of the suite format."""


class Entry(Settings):
    """One test, or one matrix of tests."""

    name: Filled
    """Unique, and the name of the test's output folder."""
    overrides: Texts | None = None
    """Arguments of the test's one job. Each string is split as a shell would split it."""
    runs: Annotated[list[list[Text]], Field(min_length=1, max_length=MAX_RUNS)] | None = None
    """Instead of `overrides`: one list of overrides for each of several jobs in a row that share `{output_dir}`."""
    matrix: Annotated[dict[Filled, Axis], Field(min_length=1, max_length=MAX_MATRIX_AXES)] | None = None
    """Axes of override strings, which expand into tests. The axis `ngpu` takes numbers of ranks."""
    matrix_exclude: list[dict[Filled, Scalar]] | None = None
    """Combinations to leave out: each is a table from axes to a label or an override string."""
    matrix_cover: Annotated[Literal["full", "pairwise"], BeforeValidator(_as_choice)] | None = None
    """Every combination, the default, or enough of them that each pair of choices is tested."""


class SuiteFile(Table):
    """A suite of distributed training tests for titan-test."""

    suite: SuiteTable | None = None
    test: Annotated[list[Entry], Field(min_length=1, max_length=MAX_TESTS)]
    """The tests."""


if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

T = TypeVar("T", bound=Table)

_SUBTABLES: dict[object, type[Table]] = {"expect": Expect, "tolerance": Tolerance}
_KINDS = {
    "bool_type": "true or false",
    "dict_type": "a table",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list",
    "model_type": "a table",
    "string_type": "a string",
}
_GIVEN = {bool: "true or false", dict: "a table", float: "a fraction", int: "a number", list: "a list", str: "a string"}


def parse_table(model: type[T], data: Any, locate: Callable[[str], str]) -> T:
    """`locate` turns the key at fault into the start of the message."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = error.errors()
    # A mistyped key also shows up as a missing one, and is the better thing to report.
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    key = str(problem["loc"][0]) if problem["loc"] else ""
    raise UsageError(f"{locate(key)}: {_explain(problem, model)}")


def _explain(problem: "ErrorDetails", model: type[Table]) -> str:
    """Values are never quoted: `env` and `remote_cache` may hold secrets."""
    path, kind = problem["loc"], problem["type"]
    if kind == "extra_forbidden":
        return _unknown_key(path, model)
    if kind == "missing":
        return f"the key {path[-1]!r} is missing"
    # pydantic adds the branches of a union to the path.
    keys = [part for part in path if isinstance(part, str) and "[" not in part][:2]
    subject = repr(".".join(keys)) if keys else "it"
    if path and isinstance(path[-1], int):
        subject = f"item {path[-1] + 1} of {subject}"
    if kind in _KINDS:
        given = type(problem["input"])
        hint = "; write one list of overrides for each job" if keys == ["runs"] else ""
        return f"{subject} should be {_KINDS[kind]}, not {_GIVEN.get(given, given.__name__)}{hint}"
    message = problem["msg"].removeprefix("Value error, ").replace(" after validation", "")
    first, _, rest = message.partition(" ")
    return f"{subject} {rest if first in ('Input', 'List', 'String', 'Dictionary') else message}"


def _unknown_key(path: tuple[int | str, ...], model: type[Table]) -> str:
    key = str(path[-1])
    if len(path) > 1:
        return f"unknown key {key!r} in {path[0]!r}{did_you_mean(key, _SUBTABLES[path[0]].model_fields)}"
    if model is SuiteTable and key in Entry.model_fields:
        return f"the key {key!r} belongs in a [[test]]"
    for name, table in _SUBTABLES.items():
        if key in table.model_fields:
            return f"unknown key {key!r}; did you mean {name} = {{ {key} = ... }}?"
    return f"unknown key {key!r}{did_you_mean(key, model.model_fields)}"


def suite_json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **SuiteFile.model_json_schema()}
