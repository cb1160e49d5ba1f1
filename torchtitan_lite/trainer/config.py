"""Loads a job config: a TOML file, then `--section.key value` overrides. Does not import torch."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from torchtitan_lite.core.arguments import group_options
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.core.files import read_toml
from torchtitan_lite.trainer.options import REFUSED, TUNED_BY, InReference, JobConfig

MAX_INTEGER = 2**63 - 1
_INPUT_PATHS = ("training.dataset_path", "experimental.pipeline_parallel_schedule_csv")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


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


def load_job_config(argv: Sequence[str], cwd: Path | None = None) -> JobConfig:
    """Reads the file that `--job.config_file` names, then applies the other options. The last value wins."""
    cwd = (cwd or Path.cwd()).absolute()
    values = dict(map(_parse_override, group_options(argv)))
    input_folders = [cwd]
    if values.get("job.config_file"):
        path = values["job.config_file"] = cwd / values["job.config_file"]
        values = {**_file_values(path, file_stamp(path)), **values}
        input_folders.append(path.parent)
    values["job.dump_folder"] = cwd / values.get("job.dump_folder", _DEFAULTS.job.dump_folder)
    for name in _INPUT_PATHS:
        if values.get(name):
            candidates = [folder / values[name] for folder in input_folders]
            values[name] = next(filter(os.path.exists, candidates), candidates[0])

    sections: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        section, _, key = name.partition(".")
        sections.setdefault(section, {})[key] = value
    return JobConfig(**{name: replace(getattr(_DEFAULTS, name), **keys) for name, keys in sections.items()})


def idle_options(config: JobConfig) -> list[str]:
    """A warning for each option that is set while the feature that it tunes is off."""

    def is_set(name: str) -> bool:
        return bool(attrgetter(name)(config) != attrgetter(name)(_DEFAULTS))

    return [
        f"{name} has no effect without {switch}"
        for switch, names in TUNED_BY.items()
        if not is_set(switch)
        for name in names
        if is_set(name)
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


@lru_cache(maxsize=256)
def _file_values(path: Path, stamp: object) -> dict[str, Any]:
    values = {}
    document = read_toml(path)
    try:
        for section, table in document.items():
            if not isinstance(table, dict):
                raise UsageError(f"{section!r} must be inside a table such as [training]")
            for key, value in table.items():
                name = _known_name(f"{section}.{key}")
                values[name] = _convert(name, value)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if "job.config_file" in values:
        raise UsageError(f"{path}: job.config_file can only be given on the command line")
    return values


@lru_cache(maxsize=4096)
def _parse_override(group: tuple[str, ...]) -> tuple[str, Any]:
    flag, *args = group
    if not flag.startswith("--"):
        raise UsageError(f"expected an option such as --training.steps, found {flag!r}")
    name, equals, attached = flag[2:].partition("=")
    name = _known_name(name.replace("-", "_"))
    args = [attached, *args] if equals else args
    kind = OPTIONS[name].kind
    if not args:
        if kind is bool:
            return name, True
        raise UsageError(f"{name} needs a value")
    if get_origin(kind) is tuple:
        return name, _convert(name, args)
    if len(args) > 1:
        raise UsageError(f"{name} takes one value, but {args[0]!r} is followed by {args[1]!r}")
    return name, _convert(name, args[0])


def _known_name(name: str) -> str:
    if name in OPTIONS:
        return name
    if name in REFUSED:
        raise UsageError(f"option {name} is not supported: {REFUSED[name]}")
    same_key = [known for known in OPTIONS if known.partition(".")[2] == name.rpartition(".")[2]]
    hint = f"; did you mean {same_key[0]!r}?" if len(same_key) == 1 else did_you_mean(name, OPTIONS)
    raise UsageError(f"unknown option {name!r}{hint}")


def _convert(name: str, given: object) -> Any:
    """Converts a command-line argument or a TOML value to the option's type.

    Not with pydantic: ranks run this too, and their interpreter may lack it.
    """
    option = OPTIONS[name]
    if get_origin(option.kind) is Literal:
        return _choose(name, given, get_args(option.kind))
    if get_origin(option.kind) is tuple:
        items = given if isinstance(given, list) else [given]
        return tuple(part.strip() for item in items for part in str(item).split(",") if part.strip())
    if option.optional and given in ("", -1, "-1"):
        return None
    try:
        value = _scalar(option.kind, given)
    except (KeyError, ValueError, OverflowError):
        raise UsageError(f"{name} must be {_KIND_NAMES[option.kind]}, not {given!r:.200}") from None
    if option.minimum is not None and value < option.minimum:
        raise UsageError(f"{name} must be at least {option.minimum}, not {value}")
    return value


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
    raise UsageError(f"{name} must be one of {', '.join(choices)}, not {given!r:.200}{hint}")
