"""Loads a job config: a TOML file, then `--section.key value` overrides. Does not import torch."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from torchtitan_lite.core.arguments import group_options
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.core.files import read_toml
from torchtitan_lite.trainer.options import TORCHTITAN_DATASETS, TUNED_BY, InReference, JobConfig
from torchtitan_lite.trainer.torchtitan_options import CHOICES, NEGATED, RENAMED, UNSUPPORTED

MAX_INTEGER = 2**63 - 1
_INPUT_PATHS = (
    "training.dataset_path",
    "validation.dataset_path",
    "experimental.pipeline_parallel_schedule_csv",
    "checkpoint.initial_load_path",
)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


class UnsupportedOptions(UsageError):
    """The only problems are options that this trainer lacks."""

    config: JobConfig
    """The config without them, so that a caller can report its other problems at the same time."""


@dataclass(frozen=True)
class Option:
    kind: Any
    optional: bool
    minimum: float | None
    in_reference: InReference


def list_options(config_class: type) -> Iterator[tuple[str, Option]]:
    for section in fields(config_class):
        for key in fields(section.default):  # type: ignore[arg-type]
            name = f"{section.name}.{key.name}"
            if key.metadata.get("in_reference") not in get_args(InReference):
                raise TypeError(f"{name} must be declared with option(), which says what the one-rank reference uses")
            optional = isinstance(key.type, UnionType) and NoneType in get_args(key.type)
            kind = get_args(key.type)[0] if optional else key.type
            yield name, Option(kind, optional, **key.metadata)


OPTIONS = dict(list_options(JobConfig))
_DEFAULTS = JobConfig()
_ALL_NAMES = [*OPTIONS, *RENAMED, *NEGATED, *CHOICES]


def load_job_config(argv: Sequence[str], cwd: Path | None = None) -> JobConfig:
    """Reads the file that `--job.config_file` names, then applies the other options. The last value wins."""
    cwd = (cwd or Path.cwd()).absolute()
    values, problems = _collect(_parse_override, group_options(argv, only_long=True))
    input_folders = [cwd]
    if values.get("job.config_file"):
        path = values["job.config_file"] = cwd / values["job.config_file"]
        in_file, file_problems = _read_file(path, file_stamp(path))
        values, problems = in_file | values, file_problems + problems
        input_folders.append(path.parent)
    message = "\n".join(map(str, problems))
    if not all(isinstance(problem, UnsupportedOptions) for problem in problems):
        raise UsageError(message)
    values["job.dump_folder"] = cwd / values.get("job.dump_folder", _DEFAULTS.job.dump_folder)
    for name in _INPUT_PATHS:
        if values.get(name):
            candidates = [folder / values[name] for folder in input_folders]
            values[name] = next(filter(os.path.exists, candidates), candidates[0])

    sections: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        section, _, key = name.partition(".")
        sections.setdefault(section, {})[key] = value
    config = JobConfig(**{name: replace(getattr(_DEFAULTS, name), **keys) for name, keys in sections.items()})
    if problems:
        error = UnsupportedOptions(message)
        error.config = config
        raise error
    return config


def idle_options(config: JobConfig) -> list[str]:
    """A warning for each option that is set but has no effect."""

    def is_set(name: str) -> bool:
        return bool(attrgetter(name)(config) != attrgetter(name)(_DEFAULTS))

    idle = [
        f"{name} has no effect without {switch}"
        for switch, names in TUNED_BY.items()
        if not is_set(switch)
        for name in names
        if is_set(name)
    ]
    if config.memory_estimation.enabled:
        left_out = filter(is_set, ("training.compile", "checkpoint.enable_checkpoint", "validation.enable"))
        idle += [f"{name} is left out of a step on fake tensors" for name in left_out]
    datasets = {
        "training": config.training.dataset,
        "validation": config.validation.enable and config.validation.dataset,
    }
    return idle + [
        f"{section}.dataset {dataset} is not included, so the built-in text is used"
        for section, dataset in datasets.items()
        if dataset in TORCHTITAN_DATASETS
    ]


def describe_options() -> str:
    """Each option with its type or choices, and its default."""
    lines = []
    for name, option in OPTIONS.items():
        takes = _KIND_NAMES.get(option.kind, "a list")
        if get_origin(option.kind) is Literal:
            takes = " | ".join(get_args(option.kind))
        default = attrgetter(name)(_DEFAULTS)
        lines.append(f"  --{name:<46} {takes}" + ("" if default in (None, ()) else f" (default: {default})"))
    return "\n".join(lines)


def file_stamp(path: Path) -> tuple[int, int, int] | None:
    """A cache key that changes when the file does."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _collect(parse: Callable[[Any], dict[str, Any]], items: Iterable[Any]) -> tuple[dict[str, Any], list[UsageError]]:
    """The options' values, and an error for each item that cannot be parsed."""
    values, problems = {}, []
    for item in items:
        try:
            values.update(parse(item))
        except UsageError as error:
            problems.append(error)
    return values, problems


@lru_cache(maxsize=256)
def _read_file(path: Path, stamp: object) -> tuple[dict[str, Any], list[UsageError]]:
    values, problems = _collect(_parse_file_entry, _flatten(read_toml(path)))
    return values, [type(problem)(f"{path}: {problem}") for problem in problems]


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        # torchtitan nests tables up to three deep, as in [quantize.linear.float8].
        if isinstance(value, dict) and prefix + key not in OPTIONS and prefix.count(".") < 3:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _parse_file_entry(entry: tuple[str, Any]) -> dict[str, Any]:
    name, value = entry
    if "." not in name:
        raise UsageError(f"{name!r} must be inside a table such as [training]")
    if name == "job.config_file":
        raise UsageError("job.config_file can only be given on the command line")
    return _resolve(name, value)


@lru_cache(maxsize=4096)
def _parse_override(group: tuple[str, ...]) -> dict[str, Any]:
    flag, *args = group
    if not flag.startswith("--"):
        raise UsageError(f"expected an option such as --training.steps, found {flag!r}")
    name, equals, attached = flag[2:].partition("=")
    name, args = name.replace("-", "_"), [attached, *args] if equals else args
    option = OPTIONS.get(RENAMED.get(name) or NEGATED.get(name) or name)
    if not args:
        if name in CHOICES or (option and option.kind is not bool):
            raise UsageError(f"{name} needs a value")
        return _resolve(name, True)
    if option is None or get_origin(option.kind) is tuple:
        return _resolve(name, args)
    if len(args) > 1:
        raise UsageError(f"{name} takes one value, but {args[0]!r} is followed by {args[1]!r}")
    return _resolve(name, args[0])


def _resolve(name: str, given: object) -> dict[str, Any]:
    """The values of our options that one setting stands for. `name` may be torchtitan's."""
    if (ours := RENAMED.get(name, name)) in OPTIONS:
        return {ours: _convert(name, OPTIONS[ours], given)}
    if name in NEGATED:
        return {NEGATED[name]: not _convert(name, OPTIONS[NEGATED[name]], given)}
    text = ",".join(_as_list(given))
    if name in CHOICES:
        return CHOICES[name][_choose(name, text, tuple(CHOICES[name]))]
    if name not in UNSUPPORTED:
        same_key = [known for known in OPTIONS if known.partition(".")[2] == name.rpartition(".")[2]]
        hint = f"; did you mean {same_key[0]!r}?" if len(same_key) == 1 else did_you_mean(name, _ALL_NAMES)
        raise UsageError(f"unknown option {name!r}{hint}")
    unsupported = UNSUPPORTED[name]
    for accepted in unsupported.accepted:
        with suppress(KeyError, ValueError, OverflowError):
            if _scalar(float if type(accepted) is int else type(accepted), text) == accepted:
                return {}
    harmless = str(unsupported.accepted[0]).lower()
    advice = f"remove it, or set it to {harmless}" if harmless else "remove it"
    raise UnsupportedOptions(f"option {name} is not supported: {unsupported.reason}; {advice}")


def _convert(name: str, option: Option, given: object) -> Any:
    """Converts a command-line argument or a TOML value to the option's type.

    Not with pydantic: ranks run this too, and their interpreter may lack it.
    """
    if get_origin(option.kind) is Literal:
        return _choose(name, given, get_args(option.kind))
    if get_origin(option.kind) is tuple:
        return _as_list(given)
    if option.optional and given in ("", -1, "-1"):
        return None
    try:
        value = _scalar(option.kind, given)
    except (KeyError, ValueError, OverflowError):
        raise UsageError(f"{name} must be {_KIND_NAMES[option.kind]}, not {given!r:.200}") from None
    if option.minimum is not None and value < option.minimum:
        raise UsageError(f"{name} must be at least {option.minimum}, not {value}")
    return value


def _as_list(given: object) -> tuple[str, ...]:
    items = given if isinstance(given, list) else [given]
    return tuple(part.strip() for item in items for part in str(item).split(",") if part.strip())


def _scalar(kind: type, given: object) -> Any:
    if kind is bool:
        return _BOOLEANS[str(given).strip().lower()]
    if isinstance(given, bool) or not isinstance(given, str | int | float):
        raise ValueError
    if kind in (str, Path):
        if "\0" in str(given):
            raise ValueError
        return Path(os.path.expanduser(str(given))) if kind is Path else str(given)
    number = kind(str(given))
    if not math.isfinite(number) or abs(number) > MAX_INTEGER:
        raise ValueError
    return number


def _choose(name: str, given: object, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if choice.casefold() == str(given).strip().casefold():
            return choice
    hint = did_you_mean(str(given), choices)
    raise UsageError(f"{name} must be one of {', '.join(filter(None, choices))}, not {given!r:.200}{hint}")
