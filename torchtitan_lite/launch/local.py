"""The launchers that run jobs on this machine, as seen from the runner: `warm`, `torchrun` and `auto`."""

import contextlib
import importlib.util
import json
import os
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from torchtitan_lite.core.outcome import JobOutcome
from torchtitan_lite.launch.environment import base_environment, job_environment, read_at_start
from torchtitan_lite.launch.job import Job, JobControl, JobSpec
from torchtitan_lite.launch.launchers import LauncherSettings
from torchtitan_lite.launch.node import BOOT, read_line, write_line
from torchtitan_lite.launch.watchdog import not_started, prepare_folders, watch

_PROBE_LIBRARIES = ("psutil", "tomli", "wrapt")


class AutoLauncher:
    """Forks a job where a fork can give it what it asks for, and uses torchrun otherwise."""

    def __init__(self, settings: LauncherSettings) -> None:
        self._warm = WarmLauncher(settings)
        self._torchrun = TorchrunLauncher(settings)

    def run(self, job: Job, control: JobControl) -> JobOutcome:
        reason = self._warm.why_not(job)
        if reason is None:
            return self._warm.run(job, control)
        outcome = self._torchrun.run(job, control)
        return outcome.model_copy(update={"warnings": (f"started with torchrun because {reason}", *outcome.warnings)})

    def close(self) -> None:
        self._warm.close()


class WarmLauncher:
    """Forks ranks from a server that has already imported torch."""

    def __init__(self, settings: LauncherSettings) -> None:
        self._env = base_environment(settings.env)
        self._server = _WarmServer(settings.preload, self._env)

    def why_not(self, job: Job) -> str | None:
        """Why a fork cannot give this job what it asks for."""
        if job.python and not _is_this_python(job.python):
            return f"it runs under another interpreter, {job.python}"
        if names := read_at_start(job.env, self._env):
            return f"it sets {', '.join(names)}, which Python or torch reads when it starts"
        return None

    def run(self, job: Job, control: JobControl) -> JobOutcome:
        if reason := self.why_not(job):
            return not_started(job, "warm", f"the warm launcher cannot run this test: {reason}; use --launcher auto")
        spec = JobSpec.of(job, job_environment(job))
        for _ in range(2):  # The server may die with the request in its queue.
            prepare_folders(job)
            with self._server.connect(job.warm_up) as connection:
                running = _LocalJob(connection, self._server.last_output)
                # A long request fills the socket's buffer while the server imports, and Ctrl-C must still work.
                threading.Thread(target=write_line, args=(connection, spec.to_json()), daemon=True).start()
                outcome = watch(job, control, running, "warm")
            self._server.has_served |= running.started
            if running.started or outcome.ending == "interrupted":
                break
        return outcome

    def close(self) -> None:
        self._server.close()


class TorchrunLauncher:
    def __init__(self, settings: LauncherSettings) -> None:
        self._env = base_environment(settings.env)

    def run(self, job: Job, control: JobControl) -> JobOutcome:
        python = shutil.which(job.python or sys.executable)
        if python is None:
            return not_started(job, "torchrun", f"the interpreter {job.python} does not exist or cannot be run")
        prepare_folders(job)
        supervisor = _Child("torchtitan_lite.launch.node:supervise_torchrun", [python], self._env)

        def last_output() -> str:
            log = job.folders.logs / "torchrun.log"
            return supervisor.last_output() + (log.read_text(errors="replace")[-4000:] if log.exists() else "")

        try:
            write_line(supervisor.socket, JobSpec.of(job, job_environment(job)).to_json())
            return watch(job, control, _LocalJob(supervisor.socket, last_output), "torchrun")
        finally:
            supervisor.close(timeout=10)

    def close(self) -> None:
        """Nothing outlives a job."""


def probe_libraries() -> dict[str, str]:
    """The variable that tells `boot.py` where the runner has the probe's libraries."""
    specs = {name: importlib.util.find_spec(name) for name in _PROBE_LIBRARIES}
    folders = [f"{name}={Path(spec.origin).parents[1]}" for name, spec in specs.items() if spec and spec.origin]
    return {"TITAN_TEST_LIBRARIES": os.pathsep.join(folders)}


class _WarmServer:
    """One process that runs `launch.server`, and the servers that it forks for warm-ups. It is restarted if it dies."""

    def __init__(self, preload: Sequence[str], env: Mapping[str, str]) -> None:
        self.has_served = False
        self._start = lambda: _Child("torchtitan_lite.launch.server:main", preload, env)
        self._child = self._start()
        self._warmed_up: dict[tuple[str, ...], socket.socket] = {}
        self._lock = threading.Lock()

    def connect(self, warm_up: tuple[str, ...]) -> socket.socket:
        """A connection to a new fork, which waits for its job."""
        with self._lock:
            if _readable(self._child.socket, 0):  # A server never writes, so a readable socket means that it exited.
                self._child.close(timeout=5)
                self._child = self._start()
            if not warm_up:
                return _request_fork(self._child.socket)
            if warm_up in self._warmed_up and _readable(self._warmed_up[warm_up], 0):
                self._warmed_up.pop(warm_up).close()
            if warm_up not in self._warmed_up:
                self._warmed_up[warm_up] = _request_fork(self._child.socket)
                write_line(self._warmed_up[warm_up], json.dumps({"warm_up": warm_up}))
            return _request_fork(self._warmed_up[warm_up])

    def last_output(self) -> str:
        return self._child.last_output()

    def close(self) -> None:
        with self._lock:
            descendants = []
            if self._warmed_up and self._child.process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    descendants = psutil.Process(self._child.process.pid).children(recursive=True)
            for server in self._warmed_up.values():
                server.close()
            self._warmed_up.clear()
            for process in descendants:  # One may be in the middle of a long warm-up.
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._child.close(timeout=5 if self.has_served else 0)


class _Child:
    """A function of this package in a new interpreter. It is given a socket, and exits when our end closes."""

    def __init__(self, function: str, args: Sequence[str], env: Mapping[str, str]) -> None:
        self.socket, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", BOOT, function, str(theirs.fileno()), *args],
                env={**env, **probe_libraries()},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # Only the runner handles Ctrl-C.
            )

    def last_output(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            descriptor = self._output.fileno()
            start = max(0, os.fstat(descriptor).st_size - 4000)
            return os.pread(descriptor, 4000, start).decode(errors="replace")
        return ""

    def close(self, timeout: float) -> None:
        self.socket.close()
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._output.close()


class _LocalJob:
    """A job whose supervisor has the other end of `connection`."""

    queued = False

    def __init__(self, connection: socket.socket, last_output: Callable[[], str]) -> None:
        self.started = False
        self.warnings: list[str] = []
        self._connection = connection
        self._last_output = last_output
        self._withdrawn = False

    def wait(self, seconds: float) -> bool:
        if self._withdrawn:
            return True
        if not _readable(self._connection, seconds):
            return False
        line = read_line(self._connection)
        if line:
            self.started = True
            self.warnings += json.loads(line)["warnings"]
        return not line

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
        # There is no need to wait for a server that is still importing: it will find the request closed.
        self._withdrawn = not self.started and not _readable(self._connection, 0)

    def failure(self) -> None:
        return None

    def last_output(self) -> str:
        return self._last_output()


def _readable(connection: socket.socket, seconds: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(seconds))


def _request_fork(server: socket.socket) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs, contextlib.suppress(OSError):  # If the server has just died, our end reads as closed.
        socket.send_fds(server, [b"."], [theirs.fileno()])
    return ours


def _is_this_python(python: str) -> bool:
    """Virtual environments link to one binary, so the folder matters as well."""
    path = shutil.which(python)
    return (
        path is not None
        and os.path.samefile(path, sys.executable)
        and os.path.samefile(os.path.dirname(os.path.abspath(path)), os.path.dirname(sys.executable))
    )
