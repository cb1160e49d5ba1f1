"""A test's files as the page shows them: links to its artifacts, and excerpts of its logs."""

import os
import re
import shlex
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from torchtitan_lite.core import folders
from torchtitan_lite.core.secrets import hide, secret_values
from torchtitan_lite.core.text import printable
from torchtitan_lite.results.model import TestResult

MAX_FILES = 16
MISSING = "not in this copy of the output folder"

# Each kind's title, and a hint on how to open it.
KINDS = {
    folders.PROFILE_TRACE: ("Profiler traces", "Open one in Perfetto (ui.perfetto.dev), or from the output folder:"),
    folders.COMPILE_TRACE: ("Compile traces", "Open one with tlparse, from the output folder:"),
    folders.TENSORBOARD: ("TensorBoard", "Open them from the output folder:"),
    folders.CHECKPOINT: ("Checkpoints", ""),
    folders.ATTEMPTS: ("Earlier attempts", ""),
}
VIEWERS = {folders.PROFILE_TRACE: "titan-test profile", folders.COMPILE_TRACE: "tlparse"}
PAGE_BYTES = 1_200_000
# Per log: True for a test that did not pass, False for the others.
MAX_BYTES = {True: 48_000, False: 8_000}
MIN_BYTES = 1_500
CHUNK_BYTES = 1 << 20
SEARCHED_BYTES = 64 << 20

_ERROR = r"Traceback \(most recent call last\)|Error: |Exception: |ERROR\b|Fatal Python error|terminate called"
_ERROR_IN_TEXT, _ERROR_IN_BYTES = re.compile(_ERROR), re.compile(_ERROR.encode())
_OVERWRITTEN = re.compile(r"(?m)^[^\n]*\r(?=[^\r\n])")


@dataclass
class FileGroup:
    title: str
    path: str
    hint: str = ""
    files: list[str] = field(default_factory=list)
    has_more: bool = False
    command: str = ""
    problem: str = ""


def inside(out: Path, relative: str) -> Path | None:
    """Resolve a path from results.json. Returns None if it points outside the output folder."""
    try:
        root, path = os.path.realpath(out), os.path.realpath(os.path.join(out, relative))
    except ValueError:
        return None
    return Path(path) if path.startswith(os.path.join(root, "")) and not os.path.isabs(relative) else None


def file_groups(test: TestResult, out: Path) -> list[FileGroup]:
    if not test.folder:
        return []
    folder = inside(out, test.folder)
    if folder is None or not os.path.isdir(folder):
        return [FileGroup("Folder", test.folder, problem=MISSING)]
    groups = []
    for kind, (title, hint) in KINDS.items():
        path = f"{test.folder}/{kind}"
        if files := _first_files(folder / kind):
            groups.append(_group(FileGroup(title, path, hint), kind, files))
        elif test.artifact_bytes.get(kind):
            groups.append(FileGroup(title, path, problem=MISSING))
    groups.append(FileGroup("Folder", test.folder))
    references = {one.folder: one.reference for one in test.comparisons if one.folder and inside(out, one.folder)}
    return groups + [FileGroup(f"Reference: {name}", path) for path, name in references.items()]


def _group(group: FileGroup, kind: str, files: list[str]) -> FileGroup:
    if kind != folders.CHECKPOINT:
        group.files, group.has_more = files[:MAX_FILES], len(files) > MAX_FILES
    if kind == folders.TENSORBOARD:
        group.command = f"tensorboard --logdir {shlex.quote(group.path)}"
    elif kind in VIEWERS:
        group.command = f"{VIEWERS[kind]} {shlex.quote(f'{group.path}/{files[0]}')}"
    return group


def _first_files(folder: Path) -> list[str]:
    found: list[str] = []
    for parent, subfolders, names in os.walk(folder) if not os.path.islink(folder) else ():
        subfolders.sort()
        found += [Path(parent, name).relative_to(folder).as_posix() for name in sorted(names) if name[0] != "."]
        if len(found) > MAX_FILES:
            break
    return found


@dataclass
class Part:
    line: int
    text: str


@dataclass
class Log:
    run: int
    rank: int
    path: str
    bytes: int = 0
    parts: list[Part] = field(default_factory=list)
    first_error: int | None = None
    problem: str = ""


def read_logs(tests: Sequence[TestResult], out: Path) -> list[list[Log]]:
    """Excerpts of each test's logs. The byte budget goes to failed tests first, culprit ranks before the others."""
    logs = [
        [Log(run, rank, path) for run, job in enumerate(test.jobs, 1) for rank, path in enumerate(job.logs)]
        for test in tests
    ]
    secrets = secret_values(os.environ)
    budget = PAGE_BYTES
    for failed in (True, False):
        pending = [
            (log.rank not in (test.culprit_ranks or [0]), log)
            for test, own in zip(tests, logs, strict=True)
            if (test.status not in ("passed", "skipped")) == failed
            for log in own
        ]
        pending.sort(key=lambda entry: entry[0])
        for done, (_, log) in enumerate(pending):
            share = min(max(budget // (len(pending) - done), MIN_BYTES), MAX_BYTES[failed])
            _read(log, out, share if share <= budget else 0, secrets)
            budget -= sum(_bytes_in_page(part.text) for part in log.parts)
    return logs


def _bytes_in_page(text: str) -> int:
    return len(text.encode()) + 5 * text.count("<") + sum(map(text.count, '\n\t"\\'))


def _read(log: Log, out: Path, share: int, secrets: list[str]) -> None:
    path = inside(out, log.path)
    if path is None:
        log.problem = "is outside the output folder"
        return
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            log.problem = "not a file"
            return
        log.bytes = status.st_size
        if share and log.bytes:
            with path.open("rb") as file:
                parts = _parts(file, log.bytes, share)
            log.parts = [Part(line, hide(_as_shown(data), secrets)) for line, data in parts if data]
    except OSError as error:
        log.problem = MISSING if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
    for part in log.parts:
        if match := _ERROR_IN_TEXT.search(part.text):
            log.first_error = part.line + part.text.count("\n", 0, match.start())
            break


def _as_shown(data: bytes) -> str:
    """The text as a terminal would show it: only the last state of a progress bar remains."""
    text = data.decode(errors="replace")
    return printable(_OVERWRITTEN.sub("", text).replace("\r", "") if "\r" in text else text).removesuffix("\n")


def _parts(file: BinaryIO, size: int, share: int) -> list[tuple[int, bytes]]:
    """About `share` bytes from the start, the first error and the end, as (first line number, data) pairs."""
    if size <= share:
        return [(1, file.read(size))]
    eighth = share // 8
    error = _find_error(file)
    around_error = [] if error is None else [(max(error - eighth, 0), min(error + 4 * eighth, size))]
    end_bytes = (7 if error is None else 2) * eighth
    windows: list[tuple[int, int]] = []
    for start, end in sorted([(0, eighth), *around_error, (size - end_bytes, size)]):
        if windows and start <= windows[-1][1]:
            start, earlier_end = windows.pop()
            end = max(end, earlier_end)
        windows.append((start, end))

    file.seek(0)
    parts, line = [], 1
    for start, end in windows:
        while file.tell() < start and (skipped := file.read(min(CHUNK_BYTES, start - file.tell()))):
            line += skipped.count(b"\n")
        data = file.read(end - start)
        first, last = _whole_lines(data, cut_start=start > 0, cut_end=end < size)
        parts.append((line + data.count(b"\n", 0, first), data[first:last]))
        line += data.count(b"\n")
    return parts


def _whole_lines(data: bytes, cut_start: bool, cut_end: bool) -> tuple[int, int]:
    """Trim to whole lines, or to whole words in a very long line: half a secret would escape masking."""
    near = len(data) // 5
    first = (data.find(b"\n", 0, near) + 1 or data.find(b" ") + 1 or len(data)) if cut_start else 0
    last = (data.rfind(b"\n", len(data) - near) + 1 or data.rfind(b" ") + 1) if cut_end else len(data)
    return first, last


def _find_error(file: BinaryIO) -> int | None:
    overlap = 64
    for start in range(0, SEARCHED_BYTES, CHUNK_BYTES):
        file.seek(start)
        chunk = file.read(CHUNK_BYTES + overlap)
        if match := _ERROR_IN_BYTES.search(chunk):
            return start + match.start()
        if len(chunk) <= CHUNK_BYTES:
            break
    return None
