"""Checking one table of a suite against its model, with a message in the suite's own terms."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from torchtitan_lite.errors import UsageError, did_you_mean
from torchtitan_lite.suite.entries import Entry, ExpectTable, SuiteTable, Table, ToleranceTable

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

T = TypeVar("T", bound=Table)

_SUBTABLES: dict[object, type[Table]] = {"expect": ExpectTable, "tolerance": ToleranceTable}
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
        hint = "; write one list of overrides for each run" if keys == ["runs"] else ""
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
