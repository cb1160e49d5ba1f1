"""Shrinks a test's traces, and writes tlparse's pages for a failed test."""

import hashlib
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import compress, replacing
from torchtitan_lite.core.folders import COMPILE_TRACE, PROFILE_TRACE
from torchtitan_lite.evidence.traces.compile import TLPARSE_FOLDER, LogRecord, compile_trace_files, read_records
from torchtitan_lite.evidence.traces.reading import TraceInput, find_files

_TLPARSE_TIMEOUT_SECONDS = 120
# The settings in a cache key, 70 kB each time. Spans repeat them from the cache's own record.
_KEY_PARTS = re.compile(rb'\n\t"components": \[(?:\n\t".*)+\n\t\]')
_CHECKSUM = re.compile(rb'(?<="has_payload": ")[0-9a-f]{32}')


def shrink_traces(test_dir: Path) -> None:
    """Compress profiles, and drop repeated text from compile traces. After an error, a file stays as it was."""
    for path in find_files(test_dir / PROFILE_TRACE, (".json",)):
        with suppress(OSError):
            compress(path)
    for path in compile_trace_files(test_dir / COMPILE_TRACE):
        with suppress(OSError, UsageError):
            _drop_repeats(path)


def write_tlparse_pages(test_dir: Path) -> None:
    """Write tlparse's HTML pages beside each job's compile traces, if tlparse is installed."""
    if not (tlparse := find_tlparse()):
        return
    for folder in {path.parent.absolute() for path in compile_trace_files(test_dir / COMPILE_TRACE)}:
        pages = str(folder / TLPARSE_FOLDER)
        command = [tlparse, str(folder), "--all-ranks-html", "--no-browser", "--overwrite", "-o", pages]
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TLPARSE_TIMEOUT_SECONDS)


def find_tlparse() -> str | None:
    return shutil.which("tlparse", path=sysconfig.get_path("scripts")) or shutil.which("tlparse")


def _drop_repeats(path: Path) -> None:
    """The trace stays plain text, because tlparse reads nothing else."""
    if path.suffix != ".log":
        return
    source = TraceInput(path)
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(_without_key_parts(record) + b"\n" for record in read_records(source))
        if source.cut_short:  # The missing newline is how a reader knows.
            file.truncate(file.tell() - 1)


def _without_key_parts(record: LogRecord) -> bytes:
    if record.kind != "chromium_event" or b'"components": [' not in record.text:
        return record.text
    header, _, payload = _KEY_PARTS.sub(b'\n\t"components": []', record.text).partition(b"\n\t")
    checksum = hashlib.md5(payload.replace(b"\n\t", b"\n"), usedforsecurity=False).hexdigest()
    return _CHECKSUM.sub(checksum.encode(), header) + b"\n\t" + payload
