"""The launchers that run jobs on this machine, as seen from the runner: `warm`, `torchrun` and `auto`."""

import contextlib
import importlib.util
import os
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from torchtitan_lite.core.outcome import JobOutcome, LauncherFailure
from torchtitan_lite.launch.environment import (
    base_environment,
    hash_environment,
    hash_group,
    job_environment,
    read_at_start,
    simulated_environment,
)
from torchtitan_lite.launch.isolation.view import with_view
from torchtitan_lite.launch.job import BOOT, LIBRARIES_VARIABLE, Job, JobControl, JobSpec
from torchtitan_lite.launch.launchers import LauncherSettings
from torchtitan_lite.launch.learned_imports import LearnedImports
from torchtitan_lite.launch.node import DONE, Ready, receive, send
from torchtitan_lite.launch.preload import Preparation, module_warned_of
from torchtitan_lite.launch.watchdog import launcher_failure, not_started, prepare_folders, watch

_PROBE_LIBRARIES = ("psutil", "tomli", "wrapt")
_MOST_DERIVED_SERVERS = 16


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
    """Forks ranks from a server that has already imported torch.

    Forks of one server share the seed of `hash`, so they all iterate over a set of strings in one order. Under torchrun
    they do not. So a script's ranks, and a rank's successive jobs, are forked from several servers in turn. Each server
    starts when it is first needed.
    """

    def __init__(self, settings: LauncherSettings) -> None:
        self._env = base_environment(settings.env)
        self._preload = settings.preload
        self._servers: dict[tuple[str | None, int], _WarmServer] = {}
        self._learned = LearnedImports()
        self._lock = threading.Lock()
        for library in settings.device_libraries:
            self._server(library, 0).start()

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
        outcome, running = self._fork(job, control)
        if running.refusal:
            outcome, _ = self._fork(replace(job, preload=(), learns_imports=False), control)
            outcome = outcome.model_copy(
                update={"warnings": (running.refusal, *outcome.warnings), "import_seconds": {}}
            )
        elif not running.started and outcome.ending != "interrupted":
            # The server may have died with the request in its queue.
            outcome, _ = self._fork(replace(job, learns_imports=False), control)
        warnings = tuple(text for text in outcome.warnings if module_warned_of(text) not in job.auto_preload)
        return outcome.model_copy(update={"warnings": warnings})

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

    def _server(self, device_library: str | None, number: int) -> "_WarmServer":
        """Simulated GPUs are part of torch's import, so jobs that have them get servers of their own."""
        env = {**self._env, **simulated_environment(device_library), **hash_environment(self._env, number)}
        with self._lock:
            new = _WarmServer(() if number else self._preload, env)
            return self._servers.setdefault((device_library, number), new)

    def _fork(self, job: Job, control: JobControl) -> tuple[JobOutcome, "_LocalJob"]:
        prepare_folders(job)
        preparations = [*_preparation(job), *self._learned.preparations(job)]
        job = replace(job, probe=replace(job.probe, record_imports=job.learns_imports))
        seed_is_fixed = self._env.get("PYTHONHASHSEED", "").isdecimal()
        ranks_by_server: dict[_WarmServer, list[int]] = {}
        for rank in range(job.ngpu):
            group = 0 if seed_is_fixed else hash_group(rank, job.folders.run, job.ngpu, job.plain_fork)
            ranks_by_server.setdefault(self._server(job.device_library, group), []).append(rank)
        with contextlib.ExitStack() as stack:
            spec = stack.enter_context(with_view(JobSpec.of(job, job_environment(job)), self._env))
            connections = []
            for server, ranks in ranks_by_server.items():
                connections.append(stack.enter_context(server.connect(preparations)))
                request = {"spec": spec, "ranks": ranks, "test_variables": list(job.env)}
                # A long request fills the socket's buffer while the server imports, and Ctrl-C must still work.
                threading.Thread(target=send, args=(connections[-1], request), daemon=True).start()
            running = _LocalJob(connections, lambda: "".join(server.last_output() for server in ranks_by_server))
            outcome = watch(job, control, running, "warm")
        self._learned.learn(job, outcome)
        return outcome, running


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
            with with_view(JobSpec.of(job, job_environment(job)), self._env) as spec:
                send(supervisor.socket, spec)
                return watch(job, control, _LocalJob([supervisor.socket], last_output), "torchrun")
        finally:
            supervisor.close(timeout=10)

    def close(self) -> None:
        """Nothing outlives a job."""


def probe_libraries() -> dict[str, str]:
    """The variable that tells `boot.py` where the runner has the probe's libraries."""
    specs = {name: importlib.util.find_spec(name) for name in _PROBE_LIBRARIES}
    folders = [f"{name}={Path(spec.origin).parents[1]}" for name, spec in specs.items() if spec and spec.origin]
    return {LIBRARIES_VARIABLE: os.pathsep.join(folders)}


class _WarmServer:
    """A process that runs `launch.server`, and the servers that it forks to preload modules and to warm up."""

    def __init__(self, imports: Sequence[str], env: Mapping[str, str]) -> None:
        self._imports = imports
        self._env = env
        self._child: _Child | None = None
        self._derived: dict[tuple[Preparation, ...], socket.socket] = {}
        self._lock = threading.Lock()

    def start(self) -> "_Child":
        """Start the process, unless it is running."""
        # A server never writes, so a readable socket means that it exited.
        if self._child and _readable([self._child.socket], 0):
            self._child.close(timeout=5)
            self._child = None
        self._child = self._child or _Child("torchtitan_lite.launch.server:main", self._imports, self._env)
        return self._child

    def connect(self, preparations: Sequence[Preparation]) -> socket.socket:
        """A connection to a new fork, which waits for its job. Jobs with equal preparations share a server."""
        with self._lock:
            server = self.start().socket
            for count, preparation in enumerate(preparations, 1):
                key = tuple(preparations[:count])
                derived = self._derived.pop(key, None)
                if derived is None or _readable([derived], 0):
                    if derived:
                        derived.close()
                    derived = _request_fork(server)
                    send(derived, preparation)
                server = self._derived[key] = derived
            for key in list(self._derived)[:-_MOST_DERIVED_SERVERS]:  # The one that was used longest ago is first.
                self._derived.pop(key).close()
            return _request_fork(server)

    def last_output(self) -> str:
        return self._child.last_output() if self._child else ""

    def close(self) -> None:
        with self._lock:
            if not self._child:
                return
            descendants = []
            if self._derived and self._child.process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    descendants = psutil.Process(self._child.process.pid).children(recursive=True)
            for server in self._derived.values():
                server.close()
            self._derived.clear()
            for process in descendants:  # One may be in the middle of a long warm-up.
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._child.close(timeout=1)  # An idle server exits at once. One that is still importing is killed.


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
    """A job with one connection to each of its supervisors. `launch.server` describes their messages."""

    queued = False

    def __init__(self, connections: list[socket.socket], last_output: Callable[[], str]) -> None:
        self.started = False
        self.warnings: list[str] = []
        self.refusal = ""
        self._connections = connections
        self._running = list(connections)
        self._ready: list[Ready] = []
        self._last_output = last_output
        self._lost_a_supervisor = False

    def wait(self, seconds: float) -> bool:
        for connection in _readable(self._running, seconds) if self._running else []:
            message = receive(connection)
            if isinstance(message, Ready):
                self._note_ready(message)
            elif connection in self._running:
                self._running.remove(connection)
                if message != DONE:
                    self._lost_a_supervisor = self.started
                    self.kill()
        return not self._running

    def _note_ready(self, ready: Ready) -> None:
        self._ready.append(ready)
        self.warnings += [warning for warning in ready.warnings if warning not in self.warnings]
        if ready.refusal:
            self.refusal = ready.refusal
            self.kill()
        elif len(self._ready) == len(self._running) == len(self._connections):
            self.started = True
            for connection in self._connections:
                send(connection, max(ready.store_port for ready in self._ready))

    def kill(self) -> None:
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        if not self.started:  # No rank exists, and a server that is still importing will find the request closed.
            self._running.clear()

    def failure(self) -> LauncherFailure | None:
        if self._lost_a_supervisor:
            return launcher_failure("the launcher's own process ended before the ranks did", self._last_output())
        return None

    def last_output(self) -> str:
        return self._last_output()


def _preparation(job: Job) -> list[Preparation]:
    """What the job asks for before the fork, if anything."""
    moves = job.probe.controls.moves if job.preload or job.learns_imports else ()
    return [Preparation(job.preload, job.warm_up, moves)] if job.preload or job.warm_up or moves else []


def _readable(connections: list[socket.socket], seconds: float) -> list[socket.socket]:
    with selectors.PollSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, connection)
        return [key.data for key, _ in selector.select(seconds)]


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
