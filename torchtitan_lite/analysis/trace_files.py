"""Makes a finished test's traces small, and a failed one's easy to open."""

import hashlib
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

from torchtitan_lite.analysis.compile_log import LogRecord, read_records
from torchtitan_lite.analysis.compile_summary import TLPARSE_FOLDER, compile_trace_files
from torchtitan_lite.analysis.trace_input import TraceInput, find_files
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import compress, replacing
from torchtitan_lite.core.folders import COMPILE_TRACE, PROFILE_TRACE

_TLPARSE_SECONDS = 120
# Every setting that went into a cache key, 70 kB a time. The cache's own record has it; the spans repeat it.
_KEY_PARTS = re.compile(rb'\n\t"components": \[(?:\n\t".*)+\n\t\]')
_CHECKSUM = re.compile(rb'(?<="has_payload": ")[0-9a-f]{32}')


def tidy_traces(test_dir: Path, failed: bool) -> None:
    """Compile traces stay plain text, because tlparse reads nothing else. A file that fails here stays as it was."""
    for path in find_files(test_dir / PROFILE_TRACE, (".json",)):
        with suppress(OSError):
            compress(path)
    traces = compile_trace_files(test_dir / COMPILE_TRACE)
    if failed:
        for folder in {path.parent for path in traces}:
            _write_html(folder)
        return
    for path in traces:
        with suppress(OSError, UsageError):
            _drop_repeats(path)


def find_tlparse() -> str | None:
    return shutil.which("tlparse", path=sysconfig.get_path("scripts")) or shutil.which("tlparse")


def _write_html(folder: Path) -> None:
    if tlparse := find_tlparse():
        folder = folder.absolute()
        pages = str(folder / TLPARSE_FOLDER)
        command = [tlparse, str(folder), "--all-ranks-html", "--no-browser", "--overwrite", "-o", pages]
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TLPARSE_SECONDS)


def _drop_repeats(path: Path) -> None:
    if path.suffix == ".log":
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines(_slimmed(record) + b"\n" for record in read_records(TraceInput(path)))


def _slimmed(record: LogRecord) -> bytes:
    if record.kind != "chromium_event" or b'"components": [' not in record.text:
        return record.text
    header, _, payload = _KEY_PARTS.sub(b'\n\t"components": []', record.text).partition(b"\n\t")
    checksum = hashlib.md5(payload.replace(b"\n\t", b"\n"), usedforsecurity=False).hexdigest()
    return _CHECKSUM.sub(checksum.encode(), header) + b"\n\t" + payload
