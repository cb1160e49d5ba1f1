"""Logs of bounded size, without secrets."""

import contextlib
from collections import deque
from pathlib import Path

from torchtitan_lite.core.secrets import hide

HEAD_BYTES = 4 * 2**20
TAIL_BYTES = 4 * 2**20
_LONGEST_LINE = 2**16


class BoundedLog:
    """Writes the start of a stream as it comes, and the end when it is closed."""

    def __init__(self, path: Path, secrets: list[str]) -> None:
        self._file = path.open("wb", buffering=0)
        self._secrets = secrets
        self._room = HEAD_BYTES
        self._held: deque[bytes] = deque()
        self._held_bytes = 0
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._held.append(data)
        self._held_bytes += len(data)
        if self._room > 0:
            self._write_whole_lines()
        while self._held and self._held_bytes - len(self._held[0]) >= TAIL_BYTES:
            size = len(self._held.popleft())
            self._held_bytes -= size
            self._dropped += size

    def _write_whole_lines(self) -> None:
        # A secret may arrive in two pieces, so an unfinished line waits.
        data = b"".join(self._held)
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > 2 * _LONGEST_LINE:
            data = self._hidden(data)
            end = max(0, len(data) - _LONGEST_LINE)
        self._write(data[:end])
        self._room -= end
        self._held = deque([data[end:]])
        self._held_bytes = len(data) - end

    def close(self) -> None:
        data = b"".join(self._held)
        if self._dropped:
            cut = data.find(b"\n", 0, _LONGEST_LINE) + 1 or _LONGEST_LINE
            data = f"\n[titan-test: {self._dropped + cut:,} bytes of output left out]\n".encode() + data[cut:]
        self._write(data)
        self._file.close()

    def _hidden(self, data: bytes) -> bytes:
        return hide(data.decode("utf-8", "surrogateescape"), self._secrets).encode("utf-8", "surrogateescape")

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # On a full disk the pipe must still be drained.
            self._file.write(self._hidden(data))


class LogFollower:
    """Reads the lines that a log has gained."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def new_lines(self) -> list[str]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except OSError:
            return []
        self._offset += len(data)
        return data.decode("utf-8", "replace").splitlines()
