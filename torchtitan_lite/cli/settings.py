"""`--set KEY=VALUE`: suite keys on the command line."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.suite.entries import Entry, SuiteTable, parse_table

# In a suite file these must be lists. A shell would take the quotes out of ["same_data"].
_ONE_MEANS_A_LIST = ("fail_on", "ignore", "resume_at")


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """The validated keys. A later value wins, and tables merge. No message quotes a value, which may be a secret."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        key, dot, inner = path.strip().partition(".")
        if not equals or not key or (dot and not inner):
            raise UsageError("--set takes KEY=VALUE, such as timeout=60 or tolerance.loss=1e-3")
        value = _value(key, inner, text)
        value = _validated(key, {inner: value} if inner else value)
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    return settings


def _value(key: str, inner: str, text: str) -> Any:
    is_variable = key == "env" and bool(inner)
    try:
        [value] = tomli.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        if text.lstrip().startswith("[") and not is_variable:
            example = """'KEY=["a", "b"]'"""
            raise UsageError(f"--set {key}: not a valid TOML list; quote it for the shell, as in {example}") from None
        value = text
    if is_variable and not isinstance(value, str):
        return text  # As a number, 3.10 would lose a digit.
    return [value] if key in _ONE_MEANS_A_LIST and not isinstance(value, list) else value


def _validated(key: str, value: Any) -> Any:
    if key in SuiteTable.model_fields:
        return parse_table(SuiteTable, {key: value}, lambda _: "--set").model_dump(exclude_none=True)[key]
    return parse_table(Entry, {"name": "try", key: value}, lambda _: "--set").model_dump(exclude_none=True)[key]


def with_paths_below(cwd: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A path is typed relative to the working directory, which is `cwd` as seen from the suite file."""

    def moved(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [moved(key, item) for item in value]
        is_path = (
            key in ("cwd", "writes", "script")
            or (key == "accelerate" and isinstance(value, str))
            or (key == "python" and os.sep in value)
            or (key in ("hooks", "checks") and value.rpartition(":")[0].strip().endswith(".py"))
        )
        return str(cwd / value) if is_path and not value.startswith("~") else value

    return {key: moved(key, value) for key, value in settings.items()}
