"""Which of the repository's files a side read, and how those differ between the two revisions."""

import ast
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice
from pathlib import Path

from torchtitan_lite.core.file_access import PACKAGE_FOLDER, Access
from torchtitan_lite.core.manifest import Hunk, SourceEvidence
from torchtitan_lite.runner.against.checkout import Checkout
from torchtitan_lite.runner.against.interpreters import is_same

_LARGEST_DIFFED = 1 << 20
_MOST_HUNKS = 500
_MOST_LINES = 12
_LONGEST_LINE = 200
_EDITABLE = "install the project with pip install -e"
_NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".rs")


@dataclass
class Sources:
    """The files of the two sides."""

    old: Checkout
    new: Checkout | None
    """None for the working tree."""

    def __post_init__(self) -> None:
        self._hunks: dict[str, list[Hunk]] = {}

    @property
    def _new_path(self) -> Path:
        return self.new.path if self.new else self.old.root

    @cached_property
    def changed(self) -> set[str]:
        return _changed(self.old, self._new_path, self.new.files if self.new else self.old.working_files)

    def evidence(self, accesses: Sequence[Access], is_old: bool, copies: Mapping[str, str]) -> SourceEvidence:
        """`copies` has the path in the repository for each installed copy of its packages."""
        checkout = self.old if is_old else self.new
        read = {access.subject for access in accesses if access.kind == "read"}
        packages = {access.subject for access in accesses if access.kind == "package"}
        own = set(_below(checkout.path if checkout else self.old.root, read))
        used = {
            path: package
            for path, package in copies.items()
            if path in packages or any(_is_in(file, path) for file in read)
        }
        installed = {
            name: path + name.removeprefix(package)
            for path, package in used.items()
            for name in self.changed
            if _is_in(name, package)
        }
        if checkout:
            problem = next(self._leaks(checkout, read, own, used, PACKAGE_FOLDER in packages), None)
        else:
            own |= {*installed, *used.values()}
            stale = (
                name
                for name, copy in installed.items()
                if name.endswith(".py") and _is_stale(self.old.root / name, copy)
            )
            problem = next(
                (
                    f"it imported {installed[name]}, an installed copy that is out of date; {_EDITABLE}"
                    for name in stale
                ),
                None,
            )
        deleted = {name for name in self.changed if name.endswith(".py") and not (self._new_path / name).exists()}
        names = [] if is_old else sorted(own & self.changed | deleted)
        hunks = list(islice((hunk for name in names for hunk in self._diff(name)), _MOST_HUNKS))
        tracked = checkout.files if checkout else {*self.old.working_files, *used.values()}
        return SourceEvidence(uses_repository=not own.isdisjoint(tracked), problem=problem, hunks=hunks)

    def _leaks(
        self, checkout: Checkout, read: set[str], own: set[str], copies: Mapping[str, str], has_probe: bool
    ) -> Iterator[str]:
        """How a job that should have had the revision's code got the working tree's."""
        changed = self.changed if self.new is None else _changed(checkout, checkout.root, checkout.working_files)
        for name in sorted(changed.intersection(_below(checkout.root, read))):
            yield f"it read {name} from the working tree; name the file relative to the script or the working directory"
        for path, package in copies.items():
            if any(_is_in(name, package) for name in changed) and not any(_is_in(name, package) for name in own):
                yield f"it imported {path}, an installed copy of the working tree; {_EDITABLE}"
        for name in sorted(changed):
            if has_probe and str(checkout.root / name).startswith(f"{PACKAGE_FOLDER}/trainer/"):
                yield f"{name} changed, and ranks always get the runner's own copy of the built-in trainer"
        built = sorted(
            name for name in (*own, *_below(checkout.root, read)) if name.endswith(".so") and name not in checkout.files
        )
        if built and (native := sorted(name for name in changed if name.endswith(_NATIVE_SOURCES))):
            fix = "build the revision in another environment, and use --against-python"
            yield f"it loaded {built[0]} as the working tree built it, and {native[0]} changed; {fix}"

    def _diff(self, name: str) -> list[Hunk]:
        if name not in self._hunks:
            self._hunks[name] = list(_hunks(name, _text(self.old.path / name), _text(self._new_path / name)))
        return self._hunks[name]


def _changed(checkout: Checkout, other: Path, files: set[str]) -> set[str]:
    """A linked file is untracked on one side, and so is the same on both."""
    names = (checkout.files | files).difference(checkout.links)
    return {name for name in names if not is_same(checkout.path / name, other / name) and not (other / name).is_dir()}


def _below(root: Path, paths: set[str]) -> Iterator[str]:
    for path in paths:
        for name in {os.path.normpath(path), os.path.realpath(path)}:
            if name.startswith(f"{root}/"):
                yield name.removeprefix(f"{root}/")


def _is_in(name: str, package: str) -> bool:
    return f"{name}/".startswith(f"{package}/")


def _is_stale(file: Path, copy: str) -> bool:
    return os.path.exists(copy) and file.exists() and not is_same(file, copy)


def _text(file: Path) -> str | None:
    """None for a file that is no text, or too large."""
    try:
        data = file.read_bytes() if file.stat().st_size <= _LARGEST_DIFFED else b"\0"
    except OSError:
        return ""
    return None if b"\0" in data else data.decode(errors="replace")


def _hunks(name: str, old: str | None, new: str | None) -> Iterator[Hunk]:
    if old is None or new is None:
        yield Hunk(file=name, line=1)
        return
    before, after = (text.replace("\r\n", "\n").split("\n") if text else [] for text in (old, new))
    outlines = [_Outline(text if name.endswith(".py") else "") for text in (old, new)]
    for tag, old_start, old_stop, start, stop in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        removed, added = before[old_start:old_stop], after[start:stop]
        if tag == "equal" or _without_comments(removed) == _without_comments(added):
            continue
        yield Hunk(
            file=name,
            line=start + 1,
            removed=_shown(removed),
            added=_shown(added),
            old_lines=outlines[0].statements(old_start + 1, old_stop),
            new_lines=outlines[1].statements(start + 1, stop),
            scope=outlines[1].scope(start + 1) if added else outlines[0].scope(old_start + 1),
        )


def _without_comments(lines: list[str]) -> list[str]:
    """A `#` with a quote after it may be inside a string, so that line stays whole."""
    cut = (
        line if {'"', "'"} & set(line.partition("#")[2]) and line.lstrip()[:1] != "#" else line.partition("#")[0]
        for line in lines
    )
    return [line.rstrip() for line in cut if line.strip()]


def _shown(lines: list[str]) -> list[str]:
    more = [f"... {len(lines) - _MOST_LINES} more lines"] if len(lines) > _MOST_LINES else []
    return [*(line[:_LONGEST_LINE] for line in lines[:_MOST_LINES]), *more]


class _Outline:
    def __init__(self, source: str) -> None:
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError, RecursionError):
            nodes = []
        self._scopes = [node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        self._simple = [node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body")]

    def statements(self, first: int, last: int) -> tuple[int, int] | None:
        """The lines, widened to whole statements, since a line inside a literal never runs by itself."""
        spans = [(node.lineno, node.end_lineno or 0) for node in self._simple]
        lines = [first, last, *(line for span in spans if span[0] <= last and span[1] >= first for line in span)]
        return (min(lines), max(lines)) if first <= last else None

    def scope(self, line: int) -> str:
        return ".".join(node.name for node in self._scopes if node.lineno <= line <= (node.end_lineno or 0))
