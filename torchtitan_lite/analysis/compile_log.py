"""Splits a TORCH_TRACE dump into records.

A record is a glog prefix and a JSON object on one line, and then its payload, each line of it behind a tab.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchtitan_lite.analysis.trace_input import MAX_RECORD_BYTES, TraceInput
from torchtitan_lite.core.errors import UsageError

_RECORD_END = re.compile(rb"\n(?=[^\t])")
_HEADER = re.compile(rb'(?:\xef\xbb\xbf)?[VIWEC]\d{4} [\d:.]+ +\d+ [^\]\n]{0,4096}\] (?=\{"(\w+)")')


class LogRecord(NamedTuple):
    kind: str
    """The first key of the JSON object; empty for a line that is no record."""
    text: bytes
    start: int
    """Where the JSON object starts."""

    def header(self) -> dict[str, Any]:
        return json.loads(self.text[self.start :].partition(b"\n")[0].decode(errors="replace"))

    def payload(self) -> str:
        return self.text.partition(b"\n\t")[2].replace(b"\n\t", b"\n").decode(errors="replace")


def read_records(source: TraceInput) -> Iterator[LogRecord]:
    pieces: list[bytes] = []
    size = 0
    newline = b""
    for block in source.blocks():
        # Whether a line break ends a record shows only in the byte after it.
        text = newline + block
        newline = b"\n" if text.endswith(b"\n") else b""
        *ended, rest = _RECORD_END.split(text.removesuffix(newline))
        for piece in ended:
            yield _record(b"".join([*pieces, piece]) if pieces else piece)
            pieces, size = [], 0
        pieces.append(rest)
        size += len(rest)
        if size > MAX_RECORD_BYTES:
            raise UsageError(f"{source.path}: not a TORCH_TRACE dump: a record is over {MAX_RECORD_BYTES >> 20} MiB")
    if size:
        source.cut_short |= not newline
        yield _record(b"".join(pieces))


def _record(text: bytes) -> LogRecord:
    match = _HEADER.match(text)
    return LogRecord(match[1].decode(), text, match.end()) if match else LogRecord("", text, 0)
