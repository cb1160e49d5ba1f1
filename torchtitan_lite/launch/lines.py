"""One-line messages on a socket."""

import contextlib
import socket


def write_line(connection: socket.socket, line: str) -> None:
    """When the other side is gone, the next read says so."""
    with contextlib.suppress(OSError):
        connection.sendall(line.encode() + b"\n")


def read_line(connection: socket.socket) -> str:
    """The next line, or nothing once the other side is gone. It takes no byte past the line's end."""
    line = b""
    with contextlib.suppress(OSError):
        while waiting := connection.recv(2**16, socket.MSG_PEEK):
            line += connection.recv(waiting.find(b"\n") + 1 or len(waiting))
            if line.endswith(b"\n"):
                return line.decode()
    return ""
