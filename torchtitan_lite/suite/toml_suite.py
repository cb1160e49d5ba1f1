"""Reads suites written in TOML, and writes entries back."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torchtitan_lite.core.arguments import group_options
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.core.files import parse_toml, read_text
from torchtitan_lite.suite.build import Source, build_tests, check_count
from torchtitan_lite.suite.entries import SUITE_VERSION, Entry, SuiteTable, parse_table
from torchtitan_lite.suite.model import TestDefinition, place

_TEST_HEADER = re.compile(r"""\s*\[\[\s*["']?test["']?\s*\]\]""")
_SUITE_HEADER = re.compile(r"""\s*\[\s*["']?suite["']?\s*\]""")


def load_toml_suite(source: Source) -> list[TestDefinition]:
    path = source.file
    text = read_text(path)
    data = parse_toml(text, path)
    lines = _Lines(path, text)
    _check_outline(data, lines)

    suite_start = next(iter(lines.matching(_SUITE_HEADER)), None)
    defaults = parse_table(SuiteTable, data.get("suite", {}), partial(lines.locate, suite_start, "[suite]"))
    starts: list[int | None] = list(lines.matching(_TEST_HEADER))
    if len(starts) != len(data["test"]):
        # Inline tables, or a header inside a string: no line is better than a wrong one.
        starts = [None] * len(data["test"])

    tests: list[TestDefinition] = []
    for number, (table, start) in enumerate(zip(data["test"], starts, strict=True), 1):
        name = table.get("name") if isinstance(table, dict) else None
        subject = f"test {name[:200]!r}" if isinstance(name, str) else f"test number {number}"
        entry = parse_table(Entry, table, partial(lines.locate, start, subject))
        tests += build_tests(entry, defaults, replace(source, line=start))
        check_count(len(tests), path)
    return tests


def _check_outline(data: dict[str, Any], lines: "_Lines") -> None:
    version = data["suite"].get("version") if isinstance(data.get("suite"), dict) else None
    if isinstance(version, int) and version > SUITE_VERSION:
        raise UsageError(f"{lines.path}: suite version {version} is from a later release; upgrade torchtitan-lite")
    for key in data:
        if key not in ("suite", "test"):
            hint = did_you_mean(key, ["suite", "test"]) or "; a suite file holds only [suite] and [[test]]"
            if key in SuiteTable.model_fields:
                hint = "; put it under [suite]"
            raise UsageError(lines.locate(1, f"unknown key {key!r}{hint}", key))
    if not data.get("test"):
        raise UsageError(f"{lines.path}: it has no [[test]] entry")
    if not isinstance(data["test"], list):
        raise UsageError(lines.locate(1, "start each test with [[test]], in double brackets", "test"))
    check_count(len(data["test"]), lines.path)


class _Lines:
    """TOML parsers keep no positions, so headers and keys are looked up in the text."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self._lines = text.split("\n")

    def matching(self, pattern: re.Pattern[str]) -> list[int]:
        return [number for number, line in enumerate(self._lines, 1) if pattern.match(line)]

    def locate(self, start: int | None, subject: str, key: str) -> str:
        """`subject`, after the file and the line of `key` in the table that begins at line `start`."""
        return place(self.path, start and self._line_of(key, start)) + subject

    def _line_of(self, key: str, start: int) -> int:
        pattern = re.compile(rf"""[\s\[]*(?:(?:test|suite)\.)?["']?{re.escape(key)}["']?\s*[=.\]]""")
        for number, line in enumerate(self._lines[start - 1 :], start):
            if pattern.match(line):
                return number
            if start > 1 and number > start and _TEST_HEADER.match(line):
                break
        return start


def toml_value(value: object) -> str:
    """A string, number, boolean, list or table, on one line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {toml_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    # JSON's escapes are TOML's too, but JSON lets DEL through.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def override_strings(args: Sequence[str]) -> list[str]:
    """One string for each option and its values. Splitting them gives the args back."""
    return [" ".join(map(_quoted, group)) for group in group_options(args)]


def _key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else toml_value(key)


def _quoted(arg: str) -> str:
    """No shell reads this, so braces and the like need no quotes."""
    plain = arg and not any(character.isspace() or character in "'\"\\" for character in arg)
    return arg if plain else shlex.quote(arg)
