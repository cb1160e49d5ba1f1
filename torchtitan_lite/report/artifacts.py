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
TRACEBACK_BYTES = 1 << 18

_TRACEBACK = rb"Traceback \(most recent call last\)"
_ERROR = re.compile(_TRACEBACK + rb"|Error: |Exception: |ERROR\b|Fatal Python error|terminate called")
# The line that ends a traceback. torch prefixes it with the rank, and an exception group with a bar.
_EXCEPTION = re.compile(rb"^(?:\[rank\d+\]: )?(?:  \| )?([A-Za-z_][\w.<>]*(?:: .*|:?\r?$))", re.MULTILINE)
_CHAINED = re.compile(rb"(?:During handling of the above exception|The above exception was the direct cause)")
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
    error_line: int | None = None
    """Where the page opens the log: at the exception, or else at the first line that looks like an error."""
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
            (log.rank not in (test.culprit_ranks or [0]), log, test)
            for test, own in zip(tests, logs, strict=True)
            if (test.status not in ("passed", "skipped")) == failed
            for log in own
        ]
        pending.sort(key=lambda entry: entry[0])
        for done, (_, log, test) in enumerate(pending):
            share = min(max(budget // (len(pending) - done), MIN_BYTES), MAX_BYTES[failed])
            _read(log, out, share if share <= budget else 0, secrets, _diagnosed_exception(test))
            budget -= sum(_bytes_in_page(part.text) for part in log.parts)
    return logs


def _bytes_in_page(text: str) -> int:
    return len(text.encode()) + 5 * text.count("<") + sum(map(text.count, '\n\t"\\'))


def _read(log: Log, out: Path, share: int, secrets: list[str], diagnosed: bytes) -> None:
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
                parts, log.error_line = _parts(file, log.bytes, share, _find_error(file, diagnosed))
            log.parts = [Part(line, hide(_as_shown(data), secrets)) for line, data in parts if data]
    except OSError as error:
        log.problem = MISSING if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"


def _as_shown(data: bytes) -> str:
    """The text as a terminal would show it: only the last state of a progress bar remains."""
    text = data.decode(errors="replace")
    return printable(_OVERWRITTEN.sub("", text).replace("\r", "") if "\r" in text else text).removesuffix("\n")


def _parts(file: BinaryIO, size: int, share: int, error: int | None) -> tuple[list[tuple[int, bytes]], int | None]:
    """About `share` bytes from the start, around the offset `error` and from the end.

    Returns (first line number, data) pairs, and the error's line number.
    """
    eighth = share // 8
    around_error = [] if error is None else [(max(error - 3 * eighth, 0), min(error + 2 * eighth, size))]
    end_bytes = (7 if error is None else 2) * eighth
    wanted = [(0, size)] if size <= share else [(0, eighth), *around_error, (size - end_bytes, size)]
    windows: list[tuple[int, int]] = []
    for start, end in sorted(wanted):
        if windows and start <= windows[-1][1]:
            start, earlier_end = windows.pop()
            end = max(end, earlier_end)
        windows.append((start, end))

    file.seek(0)
    parts, line, error_line = [], 1, None
    for start, end in windows:
        while file.tell() < start and (skipped := file.read(min(CHUNK_BYTES, start - file.tell()))):
            line += skipped.count(b"\n")
        data = file.read(end - start)
        first, last = _whole_lines(data, cut_start=start > 0, cut_end=end < size)
        parts.append((line + data.count(b"\n", 0, first), data[first:last]))
        if error is not None and start <= error < end:
            error_line = line + data.count(b"\n", 0, error - start)
        line += data.count(b"\n")
    return parts, error_line


def _whole_lines(data: bytes, cut_start: bool, cut_end: bool) -> tuple[int, int]:
    """Trim to whole lines, or to whole words in a very long line: half a secret would escape masking."""
    near = len(data) // 5
    first = (data.find(b"\n", 0, near) + 1 or data.find(b" ") + 1 or len(data)) if cut_start else 0
    last = (data.rfind(b"\n", len(data) - near) + 1 or data.rfind(b" ") + 1) if cut_end else len(data)
    return first, last


def _diagnosed_exception(test: TestResult) -> bytes:
    """The start of the line that ends the diagnosis's traceback, or nothing."""
    text = ((test.diagnosis and test.diagnosis.first_error) or "").encode(errors="replace")
    match = _final_exception(text) if re.search(_TRACEBACK, text) else None
    return match[1].rstrip()[:200] if match else b""


def _find_error(file: BinaryIO, diagnosed: bytes) -> int | None:
    """The offset of the exception. The diagnosed one wins, since a script may log errors that it survives."""
    if diagnosed:
        as_line = re.compile(rb"(?:(?<=\n)|(?<=\]: ))" + re.escape(diagnosed))
        if (offset := _search(file, as_line)) is not None:
            return offset
    if (offset := _search(file, _ERROR)) is None:
        return None
    file.seek(offset)
    text = file.read(TRACEBACK_BYTES)
    exception = _final_exception(text) if re.match(_TRACEBACK, text) else None
    return offset + exception.start(1) if exception else offset


def _final_exception(text: bytes) -> re.Match[bytes] | None:
    """The exception that ends the first traceback, or the last one chained to it."""
    exception = None
    for traceback in re.finditer(_TRACEBACK, text):
        if exception and not _CHAINED.search(text, exception.end(), traceback.start()):
            break
        exception = _EXCEPTION.search(text, traceback.end()) or exception
    return exception


def _search(file: BinaryIO, pattern: re.Pattern[bytes]) -> int | None:
    overlap = 256
    for start in range(0, SEARCHED_BYTES, CHUNK_BYTES):
        file.seek(start)
        chunk = file.read(CHUNK_BYTES + overlap)
        if match := pattern.search(chunk):
            return start + match.start()
        if len(chunk) <= CHUNK_BYTES:
            break
    return None
