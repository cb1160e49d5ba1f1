"""Finds trace files, and reads one of any size, plain or gzipped, in blocks."""

import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from torchtitan_lite.core.errors import UsageError

Progress = Callable[[int], None]
"""Called with the number of bytes just read from the file."""

BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 128 << 20

_GZIP = b"\x1f\x8b"


class TraceInput:
    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path = path
        self.cut_short = False
        self._progress = progress

    def blocks(self) -> Iterator[bytes]:
        """The decompressed content, up to the first damage."""
        try:
            with self.path.open("rb") as file:
                stored = self._stored(file)
                yield from self._inflated(stored) if file.peek(2).startswith(_GZIP) else stored
        except (OSError, ValueError) as error:
            raise UsageError(f"{self.path}: cannot read it: {getattr(error, 'strerror', None) or error}") from None

    def _stored(self, file: BinaryIO) -> Iterator[bytes]:
        while block := file.read(BLOCK_BYTES):
            if self._progress:
                self._progress(len(block))
            yield block

    def _inflated(self, stored: Iterator[bytes]) -> Iterator[bytes]:
        # The gzip module drops the block in which a file is cut short.
        stream = zlib.decompressobj(wbits=31)
        try:
            for block in stored:
                while block:
                    if stream.eof:
                        stream = zlib.decompressobj(wbits=31)
                    yield stream.decompress(block, BLOCK_BYTES)
                    block = stream.unused_data if stream.eof else stream.unconsumed_tail
            yield stream.flush()
        except zlib.error:
            self.cut_short = True
        self.cut_short |= not stream.eof


def rank_in_name(path: Path) -> int | None:
    match = re.search(r"rank[_-]?(\d{1,9})", path.name)
    return int(match[1]) if match else None


def job_number(path: Path) -> int:
    """A test's later jobs keep their traces in the subfolders run2, run3 and so on."""
    match = re.fullmatch(r"run(\d{1,9})", path.parent.name)
    return int(match[1]) if match else 1


def find_files(folder: Path, suffixes: tuple[str, ...], skip: tuple[str, ...] = ()) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in skip]
        found += [path for name in names if name.endswith(suffixes) and (path := Path(parent, name)).is_file()]
    return sorted(found)
