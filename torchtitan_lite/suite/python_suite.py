"""Suites written in Python, as torchtitan's test list is."""

import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from copy import copy
from dataclasses import replace
from os import PathLike, fspath
from os.path import isfile
from pathlib import Path
from types import ModuleType
from typing import Any

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text, read_toml
from torchtitan_lite.suite.build import PROGRAM_KEYS, Source, build_tests, check_count
from torchtitan_lite.suite.definitions import DEFAULT_FLAVOR, OverrideDefinitions
from torchtitan_lite.suite.entries import Entry, SuiteTable, parse_table
from torchtitan_lite.suite.model import TestDefinition, place

DEFAULT_CONFIG = "debug_model.toml"
_MODULE_NAME = "titan_test_suite"
_DEEPEST_VALUE = 4


def load_python_suite(source: Source) -> list[TestDefinition]:
    path = source.file
    built = _call_build_test_list(path)
    by_config = built if isinstance(built, Mapping) else {DEFAULT_CONFIG: built}
    tests: list[TestDefinition] = []
    for config, definitions in by_config.items():
        if not isinstance(definitions, list | tuple):
            raise UsageError(
                f"{path}: build_test_list() gave {type(definitions).__name__} where a list of OverrideDefinitions "
                "belongs; return such a list, or a dict from job config name to list"
            )
        check_count(len(definitions), path)
        for definition in definitions:
            tests += from_definition(_named(definition, tests), source, config)
            check_count(len(tests), path)
    if not tests:
        raise UsageError(f"{path}: build_test_list() returned no test")
    configs = dict.fromkeys(test.program.config for test in tests)
    reasons: dict[Path | None, str | None] = {
        config: _opt_out(config) for config in configs if config and isfile(config)
    }
    return [replace(test, skip=test.skip or reasons.get(test.program.config)) for test in tests]


def _named(definition: OverrideDefinitions, earlier: Sequence[TestDefinition]) -> OverrideDefinitions:
    """torchtitan lets several tests keep the name `default`. A later one is named after its description."""
    is_unnamed = isinstance(definition, OverrideDefinitions) and definition.test_name == "default"
    if not is_unnamed or not any(test.name == "default" for test in earlier):
        return definition
    renamed = copy(definition)
    renamed.test_name = "_".join(re.findall(r"\w+", str(definition.test_descr).lower())) or "default"
    return renamed


def _opt_out(config: Path) -> str | None:
    """With this key a torchtitan job config keeps the test list from running against it."""
    job = read_toml(config).get("job")
    if isinstance(job, dict) and job.get("use_for_integration_test") is False:
        return f"{config.name} sets job.use_for_integration_test to false"
    return None


def from_definition(
    definition: OverrideDefinitions, source: Source, config: str = DEFAULT_CONFIG
) -> list[TestDefinition]:
    """Paths in the definition are relative to the source's file."""
    file = source.file
    if not isinstance(definition, OverrideDefinitions):
        kind = type(definition)
        raise UsageError(f"{file}: {kind.__module__}.{kind.__name__} is not torchtitan_lite.OverrideDefinitions")
    written_in, line = definition._written_at
    source = replace(source, line=line if written_in == file else None)
    subject = f"{place(file, source.line)}test {definition.test_name!r}"

    table = {"name": definition.test_name, "description": definition.test_descr, "ngpu": definition.ngpu}
    if "overrides" not in definition.keys or definition.override_args != ((),):
        table["runs"] = definition.override_args
    runs_own_program = "script" in definition.keys or "module" in definition.keys
    if not runs_own_program or definition.model_flavor != DEFAULT_FLAVOR:
        table["model_flavor"] = definition.model_flavor
    if not any(key in definition.keys for key in PROGRAM_KEYS):
        table["config"] = config
    entry = parse_table(Entry, _as_toml(table | definition.keys), lambda key: subject)
    return build_tests(entry, SuiteTable(), source)


def _as_toml(value: Any, depth: int = 0) -> Any:
    """Tuples and paths as the lists and strings that TOML would give."""
    if depth > _DEEPEST_VALUE:
        return value
    if isinstance(value, list | tuple):
        return [_as_toml(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {key: _as_toml(item, depth + 1) for key, item in value.items()}
    return fspath(value) if isinstance(value, PathLike) else value


def _call_build_test_list(path: Path) -> Any:
    source = read_text(path)
    missing = UsageError(f"{path}: it defines no build_test_list(); for a training script, run `titan-test init` on it")
    if "build_test_list" not in source and "import *" not in source:
        raise missing  # Before a training script gets to run inside the runner.
    module = ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    search_path = list(sys.path)
    sys.path.insert(0, str(path.parent))
    sys.modules[_MODULE_NAME] = module  # dataclasses look their module up there
    try:
        # What the file prints must not end up in the JSON of `list`.
        with redirect_stdout(sys.stderr):
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
            if callable(build := getattr(module, "build_test_list", None)):
                return build()
    except (Exception, SystemExit) as error:
        raise UsageError(_describe(error, path)) from None
    finally:
        sys.path[:] = search_path
        sys.modules.pop(_MODULE_NAME, None)
    raise missing


def _describe(error: BaseException, path: Path) -> str:
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return f"{place(path, error.lineno)}not valid Python: {error.msg}"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{place(path, lines[-1] if lines else None)}{type(error).__name__}: {error}"
