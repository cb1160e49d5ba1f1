"""From an entry and the suite's defaults to test definitions."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.records import DeclaredLayout
from torchtitan_lite.simulated_gpu import COUNT_VARIABLE
from torchtitan_lite.suite.config_dir import packaged_config_dir
from torchtitan_lite.suite.entries import Entry, Settings
from torchtitan_lite.suite.matrix import expand_matrix
from torchtitan_lite.suite.model import MAX_RANKS, MAX_TESTS, Expect, Program, TestDefinition, Tolerance, place
from torchtitan_lite.suite.names import check_name
from torchtitan_lite.suite.script_source import libraries_to_preload
from torchtitan_lite.suite.validation import ValidateForTrainer

PROGRAM_KEYS = ("config", "script", "module")
_ADDED_LISTS = ("fail_on", "ignore", "tags", "preload", "hooks", "checks", "allow_unchecked", "writes")
_SET_BY_THE_RUNNER = frozenset(
    {"CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"}
)


@dataclass(frozen=True)
class Source:
    """Where an entry was written, and what is needed to build its tests. Both paths are absolute."""

    file: Path
    config_dir: Path
    validate: ValidateForTrainer
    line: int | None = None

    def path(self, written: str) -> Path:
        # Links after the last `..` stay as they are: a virtual environment's interpreter is one.
        path = self.file.parent / os.path.expanduser(written)
        above = next((folder for folder in (path, *path.parents) if folder.name == ".."), None)
        return above.resolve() / path.relative_to(above) if above else path


def check_count(count: int, file: Path) -> None:
    if count > MAX_TESTS:
        raise UsageError(f"{file}: more than the limit of {MAX_TESTS:,} tests")


def build_tests(entry: Entry, defaults: Settings, source: Source) -> list[TestDefinition]:
    try:
        check_name(entry.name)
        test = _definition(entry, _merged(entry, defaults), source)
        if entry.matrix:
            return expand_matrix(test, entry, source.validate)
        if entry.matrix_exclude or entry.matrix_cover:
            raise UsageError("'matrix_exclude' and 'matrix_cover' need a 'matrix'")
        return [test]
    except UsageError as error:
        raise UsageError(f"{place(source.file, source.line)}test {entry.name[:200]!r}: {error}") from None


def _merged(entry: Entry, defaults: Settings) -> dict[str, Any]:
    shared = set(Settings.model_fields)
    keys, own = (table.model_dump(include=shared, exclude_none=True) for table in (defaults, entry))
    if any(key in own for key in PROGRAM_KEYS):
        keys = {key: value for key, value in keys.items() if key not in PROGRAM_KEYS}
    if keys.get("matches") == entry.name:
        del keys["matches"]
    if keys.get("setup") == entry.name:
        del keys["setup"]
    # A lint that the test itself fails on is not ignored for the suite's sake.
    keys["ignore"] = [lint for lint in keys.get("ignore", []) if lint not in own.get("fail_on", [])]
    for key, value in own.items():
        if isinstance(value, dict):
            keys[key] = keys.get(key, {}) | value
        elif key in _ADDED_LISTS:
            keys[key] = list(dict.fromkeys([*keys.get(key, []), *value]))
        else:
            keys[key] = value
    return keys


def _definition(entry: Entry, keys: dict[str, Any], source: Source) -> TestDefinition:
    """Takes from `keys` those that need converting; the rest are fields of the definition as they stand."""
    if entry.overrides is not None and entry.runs is not None:
        raise UsageError("give 'overrides' or 'runs', not both; arguments for every job go in 'args'")
    written = entry.model_dump(exclude_none=True)
    flavor: tuple[str, ...] = ()
    if "model_flavor" in keys:
        written["model_flavor"] = keys.pop("model_flavor")
        flavor = ("--model.flavor", written["model_flavor"])
    _check_env(keys.get("env", {}))
    if isinstance(keys.get("replicas"), list):
        keys["replicas"] = tuple(keys["replicas"])
    reference_args = _reference_args(keys)
    program, cwd = _program(keys, source), _working_directory(keys.pop("cwd", None), source)
    accelerate = keys.pop("accelerate", "accelerate_args" in keys)
    preload = dict.fromkeys(keys.pop("preload", ()))
    found = libraries_to_preload(program.script, program.module, cwd) if "auto" in preload else []
    return TestDefinition(
        name=entry.name,
        program=program,
        cwd=cwd,
        accelerate=source.path(accelerate) if isinstance(accelerate, str) else accelerate,
        accelerate_args=split_args(keys.pop("accelerate_args", ())),
        runs=tuple(flavor + split_args(run) for run in entry.runs or [entry.overrides or []]),
        tags=_tags(keys.pop("tags", [])),
        resume_at=tuple(keys.pop("resume_at", ())),
        resume_args=split_args(keys.pop("resume_args", ())),
        shards={glob: _declared_layout(layout) for glob, layout in keys.pop("shards", {}).items()},
        reference_args=reference_args,
        preload=tuple(name for name in dict.fromkeys([*found, *preload]) if name != "auto"),
        auto_preload=tuple(name for name in found if name not in preload),
        learns_imports="auto" in preload,
        hooks=tuple(_function(text, source) for text in keys.pop("hooks", ())),
        checks=tuple(_function(text, source) for text in keys.pop("checks", ())),
        fail_on=tuple(keys.pop("fail_on", ())),
        ignore=tuple(keys.pop("ignore", ())),
        allow_unchecked=tuple(keys.pop("allow_unchecked", ())),
        writes=tuple(source.path(path) for path in keys.pop("writes", ())),
        expect=Expect(**keys.pop("expect", {})),
        tolerance=Tolerance(**keys.pop("tolerance", {})),
        suite_file=source.file,
        suite_line=source.line,
        written=written,
        **keys,
    )


def _reference_args(keys: dict[str, Any]) -> tuple[str, ...] | None:
    given = keys.pop("reference_args", None)
    if "config" in keys:
        if given:
            raise UsageError(
                "'reference_args' is for scripts; the built-in trainer's reference follows from its options"
            )
        return None
    return split_args(given or ()) if keys.get("reference", given is not None) else None


def _program(keys: dict[str, Any], source: Source) -> Program:
    named = [key for key in PROGRAM_KEYS if key in keys]
    if not named:
        raise UsageError("nothing to run: set 'script', 'module' or 'config', here or in [suite]")
    if len(named) > 1:
        raise UsageError(f"set only one of {' and '.join(map(repr, named))}")
    config, script, module, python = (keys.pop(key, None) for key in (*PROGRAM_KEYS, "python"))
    if module and not _is_dotted_name(module):
        raise UsageError(f"{module!r} is not a module's name; a file goes in 'script'")
    return Program(
        config=config and _find_config(config, source),
        script=script and source.path(script),
        module=module,
        args=split_args(keys.pop("args", ())),
        python=str(source.path(python)) if python and os.sep in python else python,
    )


def _declared_layout(written: int | str | dict[str, Any]) -> DeclaredLayout:
    if isinstance(written, dict):
        fused = written["fused"]
        return DeclaredLayout(written["dim"], [1] * fused if isinstance(fused, int) else fused)
    return DeclaredLayout(written, [1]) if isinstance(written, int) else DeclaredLayout(None, [1], is_expert=True)


def _working_directory(written: str | None, source: Source) -> Path:
    if written is None:
        return source.file.parent
    if not os.path.isdir(source.path(written)):
        raise UsageError(f"'cwd' names {source.path(written)}, which is not a folder")
    return source.path(written).resolve()


def _find_config(written: str, source: Source) -> Path:
    """A bare name that is not beside the suite may be in the config folder, or be one that we ship."""
    beside = source.path(written)
    if os.path.exists(beside) or os.sep in written:
        return beside
    elsewhere = (folder / written for folder in (source.config_dir, packaged_config_dir()))
    return next(filter(os.path.exists, elsewhere), beside)


def _function(text: str, source: Source) -> str:
    location, _, name = (part.strip() for part in text.rpartition(":"))
    if name.isidentifier() and location.endswith(".py"):
        return f"{source.path(location)}:{name}"
    if name.isidentifier() and _is_dotted_name(location):
        return f"{location}:{name}"
    raise UsageError(f"{text!r} names no function; write 'file.py:function' or 'module:function'")


def _is_dotted_name(text: str) -> bool:
    return not text.endswith(".py") and all(part.replace("-", "_").isidentifier() for part in text.split("."))


def _tags(tags: list[str]) -> tuple[str, ...]:
    for tag in tags:
        if "," in tag:
            raise UsageError(f"the tag {tag!r} holds a comma; write each tag as a string of its own")
    return tuple(tags)


def _check_env(env: dict[str, str]) -> None:
    for name in env:
        if not name or "=" in name or name != name.strip():
            raise UsageError(f"env: {name!r} is not a variable's name")
        if name in _SET_BY_THE_RUNNER:
            raise UsageError(f"env: the runner sets {name} for each job")
    count = env.get(COUNT_VARIABLE, "1")
    if not re.fullmatch(r"[1-9][0-9]{0,3}", count) or int(count) > MAX_RANKS:
        raise UsageError(f"env: {COUNT_VARIABLE} is the number of GPUs on each node, from 1 to {MAX_RANKS}")
