"""Streams the events of a Chrome trace, as torch's profiler writes it.

The standard decoder is used one event at a time. It is several times faster than an event-based parser, and it takes
the control characters that the profiler leaves in names.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from torchtitan_lite.analysis.trace_input import MAX_RECORD_BYTES, TraceInput
from torchtitan_lite.core.errors import UsageError

_SEPARATORS = re.compile(r"[\s,:]*")
_decode = json.JSONDecoder(strict=False).raw_decode


class _Damaged(Exception):
    pass


class ChromeTrace:
    def __init__(self, source: TraceInput) -> None:
        self.fields: dict[str, Any] = {}
        """The top-level fields other than the events, complete once those have been read."""
        self.damaged = False
        self._source = source
        self._blocks = source.blocks()
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        self._text = ""
        self._at = 0

    def events(self) -> Iterator[Any]:
        found = False
        try:
            opening = self._take()
            if opening == "[":
                found = True
                yield from self._items()
            while opening == "{" and self._peek() != "}":
                key = str(self._value())
                if key == "traceEvents" and self._take() == "[":
                    found = True
                    yield from self._items()
                else:
                    self.fields[key] = self._value()
        except _Damaged:
            self.damaged = True
        self.damaged |= self._source.cut_short
        if not found:
            why = "it is cut short before its first event" if self.damaged and self.fields else "it has no traceEvents"
            raise UsageError(f"{self._source.path}: not a trace of torch's profiler: {why}")

    def _items(self) -> Iterator[Any]:
        while self._peek() != "]":
            yield self._value()
        self._at += 1

    def _take(self) -> str:
        character = self._peek()
        self._at += 1
        return character

    def _peek(self) -> str:
        while True:
            self._at = _SEPARATORS.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._read_more():
                raise _Damaged

    def _value(self) -> Any:
        opening = self._peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except RecursionError:
                raise _Damaged from None
            except ValueError:
                if len(self._text) - self._at > MAX_RECORD_BYTES // 4 or not self._read_more():
                    raise _Damaged from None
                continue
            # A number near the end of the text may go on in the next block.
            if opening in '{["' or end + 2 < len(self._text) or not self._read_more():
                self._at = end
                return value

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long value is decoded only a few times."""
        rest = self._text[self._at :]
        pieces = []
        size = 0
        for block in self._blocks:
            pieces.append(self._decoder.decode(block))
            size += len(pieces[-1])
            if size > len(rest):
                break
        if size:
            self._text, self._at = rest + "".join(pieces), 0
        return size > 0
