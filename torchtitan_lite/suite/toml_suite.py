"""Suites written in TOML."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from torchtitan_lite.errors import UsageError, did_you_mean
from torchtitan_lite.files import parse_toml, read_text
from torchtitan_lite.suite.build import Source, build_tests, check_count
from torchtitan_lite.suite.entries import SUITE_VERSION, Entry, SuiteTable
from torchtitan_lite.suite.model import TestDefinition, place
from torchtitan_lite.suite.parsing import parse_table

_TEST_HEADER = re.compile(r"""\s*\[\[\s*["']?test["']?\s*\]\]""")
_SUITE_HEADER = re.compile(r"""\s*\[\s*["']?suite["']?\s*\]""")


def load_toml_suite(path: Path, config_dir: Path) -> list[TestDefinition]:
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
        tests += build_tests(entry, defaults, Source(path, start, config_dir))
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
