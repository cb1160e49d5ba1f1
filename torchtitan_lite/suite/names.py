"""Test names. Each becomes a folder, which has to survive any file system and a CI artifact store."""

import unicodedata
from collections.abc import Iterable

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import RESERVED_NAMES
from torchtitan_lite.suite.model import MAX_NAME_BYTES, TestDefinition, place

EVERY_TEST = "all"
_FORBIDDEN = '/\\,:*?"<>|'


def check_name(name: str) -> None:
    for character in name:
        if character in _FORBIDDEN or not character.isprintable():
            raise UsageError(f"a name cannot hold {character!r}")
    if name[0] in ".-":
        raise UsageError(f"a name cannot start with {name[0]!r}")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise UsageError(f"a name has at most {MAX_NAME_BYTES} bytes")
    if _folded(name) in RESERVED_NAMES:
        raise UsageError("the runner writes a file of this name into the output folder; choose another")
    if name == EVERY_TEST:
        raise UsageError(f"`--test {EVERY_TEST}` means every test; choose another name")


def check_unique(tests: Iterable[TestDefinition]) -> None:
    seen: dict[str, TestDefinition] = {}
    for test in tests:
        first = seen.setdefault(_folded(test.name), test)
        if first is not test:
            where = place(first.suite_file, first.suite_line).removesuffix(": ")
            note = "" if first.name == test.name else f" as {first.name!r}, which is the same folder on some systems"
            raise UsageError(f"{test.origin}: duplicate name, already used at {where}{note}")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
