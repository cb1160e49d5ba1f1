"""The launcher that forks ranks from a server that has already imported torch."""

import contextlib
import json
import os
import shutil
import socket
import sys
import threading
from collections.abc import Mapping, Sequence

import psutil

from torchtitan_lite.launch.environment import job_environment, read_at_start
from torchtitan_lite.launch.job import Job, JobControl, JobOutcome
from torchtitan_lite.launch.lines import write_line
from torchtitan_lite.launch.local import Child, LocalJob, readable
from torchtitan_lite.launch.spec import JobSpec
from torchtitan_lite.launch.watchdog import not_started, prepare_folders, watch


class WarmLauncher:
    def __init__(self, preload: Sequence[str], env: Mapping[str, str]) -> None:
        self._preload = tuple(preload)
        self._env = env
        self._lock = threading.Lock()
        self._server = self._start_server()
        self._served = False
        self._warmed: dict[tuple[str, ...], socket.socket] = {}

    def obstacle(self, job: Job) -> str | None:
        """Why a fork cannot give this job what it asks for."""
        if job.python and not _is_this_python(job.python):
            return f"it runs under another interpreter, {job.python}"
        if names := read_at_start(job.env, self._env):
            return f"it sets {', '.join(names)}, which Python or torch reads when it starts"
        return None

    def run(self, job: Job, control: JobControl) -> JobOutcome:
        if obstacle := self.obstacle(job):
            return not_started("warm", f"the warm launcher cannot run this test: {obstacle}; use --launcher auto")
        spec = JobSpec.of(job, job_environment(job))
        for _ in range(2):  # The server may die with our request in its queue.
            prepare_folders(job)
            with self._lock:
                lifeline = _request(self._server_for(job.warm_up))
            with lifeline:
                running = LocalJob(lifeline, self._server.last_output)
                # A long request fills the socket's buffer while the server imports, and we must stay interruptible.
                threading.Thread(target=write_line, args=(lifeline, spec.to_json()), daemon=True).start()
                outcome = watch(job, control, running, "warm")
            self._served |= running.started
            if running.started or outcome.status != "failed":
                break
        return outcome

    def close(self) -> None:
        with self._lock:
            self._stop_servers()

    def _start_server(self) -> Child:
        return Child("torchtitan_lite.launch.server:main", self._preload, self._env)

    def _server_for(self, warm_up: tuple[str, ...]) -> socket.socket:
        if readable(self._server.socket, 0):  # It never writes, so it has died.
            self._server.close(patience=5)
            self._server = self._start_server()
        if not warm_up:
            return self._server.socket
        if warm_up in self._warmed and readable(self._warmed[warm_up], 0):
            self._warmed.pop(warm_up).close()
        if warm_up not in self._warmed:
            self._warmed[warm_up] = _request(self._server.socket)
            write_line(self._warmed[warm_up], json.dumps({"warm_up": warm_up}))
        return self._warmed[warm_up]

    def _stop_servers(self) -> None:
        descendants = []
        if self._warmed and self._server.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self._server.process.pid).children(recursive=True)
        for server in self._warmed.values():
            server.close()
        self._warmed.clear()
        for process in descendants:  # One may be in the middle of a long warm-up.
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._server.close(patience=5 if self._served else 0)


def _request(server: socket.socket) -> socket.socket:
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
