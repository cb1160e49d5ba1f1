"""Gives rank 0 of every job what was piped into the runner. Each job reads it from the start."""

import os
import socket
import stat
import struct
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_VARIABLE = "TITAN_TEST_INPUT"
_CHUNK_BYTES = 2**16


@contextmanager
def serving_piped_input() -> Iterator[None]:
    """For launchers that are opened inside it. Input is read as fast as a rank takes it, so it may be endless."""
    try:
        mode = os.fstat(0).st_mode
    except OSError:
        mode = 0
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)):
        yield
        return
    name = f"titan-test-{os.urandom(12).hex()}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")  # A name outside the file system, which every job's view of the files reaches.
        listener.listen()
        threading.Thread(target=_serve, args=(listener, _Recording()), daemon=True).start()
        os.environ[_VARIABLE] = name
        try:
            yield
        finally:
            del os.environ[_VARIABLE]
            listener.shutdown(socket.SHUT_RDWR)


def connect_input(rank: int) -> None:
    """In a rank. On another machine there is nothing to connect to."""
    if (name := os.environ.pop(_VARIABLE, None)) and rank == 0:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"\0{name}")
            for pipe in socket.recv_fds(connection, 1, 1)[1]:
                os.dup2(pipe, 0)
                os.close(pipe)


class _Recording:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()

    def read(self, offset: int) -> bytes:
        if data := os.pread(self._file.fileno(), _CHUNK_BYTES, offset):
            return data
        with self._lock:
            if self._file.tell() == offset:
                self._file.write(os.read(0, _CHUNK_BYTES))
        return os.pread(self._file.fileno(), _CHUNK_BYTES, offset)


def _serve(listener: socket.socket, recording: _Recording) -> None:
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with suppress(OSError), connection:
            _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user == os.geteuid():
                reader, writer = os.pipe()
                threading.Thread(target=_feed, args=(writer, recording), daemon=True).start()
                with open(reader, "rb"):
                    socket.send_fds(connection, [b"."], [reader])


def _feed(writer: int, recording: _Recording) -> None:
    offset = 0
    with suppress(OSError), open(writer, "wb", buffering=0) as pipe:
        while data := recording.read(offset):
            offset += pipe.write(data)
