"""The parent of a job's processes on one machine. It keeps their logs, tells how they ended, and outlives them all."""

import contextlib
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable

from torchtitan_lite.core.live import SNAPSHOT_REQUEST, STACK_SIGNAL, STOP_REQUEST
from torchtitan_lite.core.secrets import secret_values
from torchtitan_lite.launch import processes
from torchtitan_lite.launch.logs import BoundedLog
from torchtitan_lite.launch.spec import JobSpec

_POLL_SECONDS = 0.1
_STACK_SECONDS = 2.0
# Helpers such as multiprocessing's resource tracker tidy up and exit by themselves once their rank is gone.
_GRACE_SECONDS = 2.0


class Keeper:
    """The job ends when `lifeline` closes, as it does when the runner is killed, or when `abandoned` says so."""

    def __init__(
        self, spec: JobSpec, lifeline: socket.socket | None = None, abandoned: Callable[[], bool] = lambda: False
    ) -> None:
        self.exit_codes: dict[str, int] = {}
        self._spec = spec
        self._live = spec.live
        self._lifeline = lifeline
        self._abandoned = abandoned
        self._secrets = secret_values({**os.environ, **spec.env})
        self._running: dict[int, str] = {}
        self._logs: dict[str, BoundedLog] = {}
        self._pipes: dict[int, str] = {}
        self.cut_off = False
        self._ending = False
        self._oom_kills = processes.oom_kills()
        self._selector = selectors.PollSelector()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        processes.adopt_orphans()

    def start(self, name: str, function: Callable[[], int | None]) -> None:
        """Fork a child whose output goes to `<name>.log`."""
        reader, writer = os.pipe()
        self._pipes[reader] = name
        keeper = os.getpid()

        def child() -> int | None:
            os.setsid()
            processes.die_with(keeper)
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            for descriptor in [writer, *self._pipes]:
                os.close(descriptor)
            if self._lifeline:
                self._lifeline.close()
            return function()

        self._running[processes.fork(child)] = name
        os.close(writer)

    def keep(self, on_sigterm: Callable[[], None] | None = None) -> None:
        """Return when every descendant is gone. Call it once, after the last `start`."""
        try:
            self._listen(on_sigterm or self._cut)
            self._wait_until(lambda: not self._running or self._must_stop())
            self._ending = True
            if self._running and SNAPSHOT_REQUEST in self._live.names():
                self._get_missing_stacks()
            for pid in self._running:
                os.kill(pid, signal.SIGKILL)
            self._wait_until(lambda: not self._running)
            self._wait_until(lambda: not self._reap(), _GRACE_SECONDS)
        finally:
            leftovers = processes.kill_descendants() if self._reap() else []
            self._close_logs()
        if leftovers:
            self._live.write(f"{min(self._logs)}.leftovers", processes=leftovers)

    def _listen(self, on_sigterm: Callable[[], None]) -> None:
        for reader, name in self._pipes.items():
            self._logs[name] = BoundedLog(self._spec.folders.logs / f"{name}.log", self._secrets)
            os.set_blocking(reader, False)
            self._selector.register(reader, selectors.EVENT_READ, self._copy_output)
        if self._lifeline:
            self._selector.register(self._lifeline, selectors.EVENT_READ, self._lose_lifeline)
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._selector.register(woken, selectors.EVENT_READ, lambda descriptor: os.read(descriptor, 4096))
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: on_sigterm())

    def _cut(self) -> None:
        self.cut_off = True

    def _lose_lifeline(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        self._cut()

    def _must_stop(self) -> bool:
        # A keeper with no rank of its own, the one above torchrun, leaves that request to the keepers below.
        keeps_ranks = any(name.startswith("rank") for name in self._logs)
        return self.cut_off or (keeps_ranks and STOP_REQUEST in self._live.names()) or self._abandoned()

    def _wait_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        self._reap()
        while not done() and time.monotonic() < deadline:
            for key, _ in self._selector.select(_POLL_SECONDS):
                key.data(key.fd)
            self._reap()

    def _reap(self) -> bool:
        """Note what happened to the children, and say whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._running:
                self._note(pid, status)

    def _note(self, pid: int, status: int) -> None:
        name = self._running[pid]
        if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            if not self._ending:
                self._live.write(f"{name}.process", stopped=os.WIFSTOPPED(status))
            return
        del self._running[pid]
        code = self.exit_codes[name] = os.waitstatus_to_exitcode(status)
        if not self._ending:
            out_of_memory = code == -signal.SIGKILL and processes.oom_kills() > self._oom_kills
            self._live.write(f"{name}.process", exit_code=code, time=time.time(), out_of_memory=out_of_memory)

    def _get_missing_stacks(self) -> None:
        """A rank that is stopped, or that holds the interpreter's lock, still answers faulthandler's signal."""
        files = self._live.names()
        silent = {
            pid: name
            for pid, name in self._running.items()
            if f"{name}.stack" in files and f"{name}.snapshot" not in files
        }
        for pid in silent:
            os.kill(pid, STACK_SIGNAL)
            os.kill(pid, signal.SIGCONT)
        self._wait_until(
            lambda: all(" in <module>" in self._live.stack_text(name) for name in silent.values()), _STACK_SECONDS
        )

    def _copy_output(self, reader: int) -> bool:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(reader, 2**20):
                self._logs[self._pipes[reader]].add(data)
                return True
            self._selector.unregister(reader)
        return False

    def _close_logs(self) -> None:
        for reader, name in self._pipes.items():
            if name in self._logs:
                while reader in self._selector.get_map() and self._copy_output(reader):
                    pass
                self._logs[name].add(self._live.stack_text(name).encode())
                self._logs[name].close()
