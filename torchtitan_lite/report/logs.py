"""The parts of the ranks' logs that the page holds: the start, the first error and the end."""

import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from torchtitan_lite.core.secrets import hide, secret_values
from torchtitan_lite.core.text import printable
from torchtitan_lite.report.artifacts import MISSING, inside
from torchtitan_lite.results.model import TestResult

PAGE_BYTES = 1_200_000
# For each log of a test that went wrong, and of any other.
MOST_BYTES = {True: 48_000, False: 8_000}
LEAST_BYTES = 1_500
CHUNK_BYTES = 1 << 20
SEARCHED_BYTES = 64 << 20

_ERROR = r"Traceback \(most recent call last\)|Error: |Exception: |ERROR\b|Fatal Python error|terminate called"
_ERROR_IN_TEXT, _ERROR_IN_BYTES = re.compile(_ERROR), re.compile(_ERROR.encode())
_OVERWRITTEN = re.compile(r"(?m)^[^\n]*\r(?=[^\r\n])")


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
    """Each test's logs. The page's room goes first to tests that went wrong, and there to the ranks at fault."""
    logs = [
        [Log(run, rank, path) for run, job in enumerate(test.jobs, 1) for rank, path in enumerate(job.logs)]
        for test in tests
    ]
    secrets = secret_values(os.environ)
    room = PAGE_BYTES
    for went_wrong in (True, False):
        waiting = [
            (log.rank not in (test.culprit_ranks or [0]), log)
            for test, own in zip(tests, logs, strict=True)
            if (test.status not in ("passed", "skipped")) == went_wrong
            for log in own
        ]
        waiting.sort(key=lambda entry: entry[0])
        for done, (_, log) in enumerate(waiting):
            share = min(max(room // (len(waiting) - done), LEAST_BYTES), MOST_BYTES[went_wrong])
            _read(log, out, share if share <= room else 0, secrets)
            room -= sum(_bytes_in_page(part.text) for part in log.parts)
    return logs


def _bytes_in_page(text: str) -> int:
    return len(text.encode()) + 5 * text.count("<") + sum(map(text.count, '\n\t"\\'))


def _read(log: Log, out: Path, share: int, secrets: list[str]) -> None:
    path = inside(out, log.path)
    if path is None:
        log.problem = "lies outside the output folder"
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
    """As a terminal would leave it: of a progress bar, only its last state."""
    text = data.decode(errors="replace")
    return printable(_OVERWRITTEN.sub("", text).replace("\r", "") if "\r" in text else text).removesuffix("\n")


def _parts(file: BinaryIO, size: int, share: int) -> list[tuple[int, bytes]]:
    """About `share` bytes, as pieces with the number of their first line."""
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
    """Where whole lines start and end; in a very long line, whole words, since half a secret would not be hidden."""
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
