"""The runner's side of the processes that it starts on this machine."""

import contextlib
import importlib.util
import json
import os
import selectors
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torchtitan_lite.launch.lines import read_line

BOOT = str(Path(__file__).with_name("boot.py"))
_BORROWED = ("psutil", "tomli", "wrapt")


def borrowed_libraries() -> dict[str, str]:
    """The variable that tells `boot.py` where the runner has the probe's libraries."""
    specs = {name: importlib.util.find_spec(name) for name in _BORROWED}
    folders = [f"{name}={Path(spec.origin).parents[1]}" for name, spec in specs.items() if spec and spec.origin]
    return {"TITAN_TEST_LIBRARIES": os.pathsep.join(folders)}


class Child:
    """A function of this package in a new interpreter. It is given a socket, and ends when our end closes."""

    def __init__(self, function: str, args: Sequence[str], env: Mapping[str, str]) -> None:
        self.socket, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", BOOT, function, str(theirs.fileno()), *args],
                env={**env, **borrowed_libraries()},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # Ctrl-C is the runner's to handle.
            )

    def last_output(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            descriptor = self._output.fileno()
            start = max(0, os.fstat(descriptor).st_size - 4000)
            return os.pread(descriptor, 4000, start).decode(errors="replace")
        return ""

    def close(self, patience: float) -> None:
        self.socket.close()
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._output.close()


def readable(connection: socket.socket, seconds: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(seconds))


class LocalJob:
    """A job whose keeper holds the other end of `lifeline`."""

    queued = False

    def __init__(self, lifeline: socket.socket, last_output: Callable[[], str]) -> None:
        self.started = False
        self.warnings: list[str] = []
        self._lifeline = lifeline
        self._last_output = last_output
        self._given_up = False

    def wait(self, seconds: float) -> bool:
        if self._given_up:
            return True
        if not readable(self._lifeline, seconds):
            return False
        line = read_line(self._lifeline)
        if line:
            self.started = True
            self.warnings += json.loads(line)["warnings"]
        return not line

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        # A server that is still importing would keep us waiting. It will find the request closed.
        self._given_up = not self.started and not readable(self._lifeline, 0)

    def trouble(self) -> None:
        return None

    def last_output(self) -> str:
        return self._last_output()
