"""The parent of a job's processes on one machine. It writes their logs, records how they end, and outlives them."""

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path

import psutil

from torchtitan_lite.core.live import SNAPSHOT_REQUEST, STACK_SIGNAL, STOP_REQUEST, Leftovers, Process
from torchtitan_lite.launch.job import JobSpec
from torchtitan_lite.launch.masking import SecretListener

LOG_HEAD_BYTES = 4 * 2**20
LOG_TAIL_BYTES = 4 * 2**20
_LONGEST_LINE = 2**16

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)

_POLL_SECONDS = 0.1
_STACK_SECONDS = 2.0
# Helpers such as multiprocessing's resource tracker tidy up and exit by themselves once their rank is gone.
_GRACE_SECONDS = 2.0


class Supervisor:
    """It ends the job when the runner is gone: when `connection` closes, or when `runner_is_gone` returns true."""

    def __init__(
        self, spec: JobSpec, connection: socket.socket | None = None, runner_is_gone: Callable[[], bool] = lambda: False
    ) -> None:
        self.exit_codes: dict[str, int] = {}
        self._spec = spec
        self._live = spec.live
        self._connection = connection
        self._runner_is_gone = runner_is_gone
        self._secrets = SecretListener({**os.environ, **spec.env}, spec.args)
        self._running: dict[int, str] = {}
        self._logs: dict[str, _BoundedLog] = {}
        self._pipes: dict[int, str] = {}
        self.terminated = False
        self._ending = False
        self._oom_kills = _oom_kills()
        self._selector = selectors.PollSelector()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        adopt_orphans()

    def start(self, name: str, function: Callable[[], int | None]) -> None:
        """Fork a child whose output goes to `<name>.log`."""
        reader, writer = os.pipe()
        self._pipes[reader] = name
        supervisor = os.getpid()

        def child() -> int | None:
            os.setsid()
            die_with(supervisor)
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            for descriptor in [writer, *self._pipes]:
                os.close(descriptor)
            if self._connection:
                self._connection.close()
            self._secrets.hand_to_child()
            return function()

        self._running[fork(child)] = name
        os.close(writer)

    def wait(self, on_sigterm: Callable[[], None] | None = None) -> None:
        """Return when every descendant is gone. Call it once, after the last `start`."""
        try:
            self._listen(on_sigterm or self._terminate)
            self._wait_until(lambda: not self._running or self._must_stop())
            self._ending = True
            if self._running and SNAPSHOT_REQUEST in self._live.names():
                self._get_missing_stacks()
            for pid in self._running:
                os.kill(pid, signal.SIGKILL)
            self._wait_until(lambda: not self._running)
            self._wait_until(lambda: not self._reap(), _GRACE_SECONDS)
        finally:
            leftovers = _kill_descendants() if self._reap() else []
            self._close_logs()
        if leftovers:
            self._live.write(f"{min(self._logs)}.leftovers", Leftovers(leftovers))

    def _listen(self, on_sigterm: Callable[[], None]) -> None:
        for reader, name in self._pipes.items():
            self._logs[name] = _BoundedLog(self._spec.folders.logs / f"{name}.log", self._secrets)
            os.set_blocking(reader, False)
            self._selector.register(reader, selectors.EVENT_READ, self._copy_output)
        if self._connection:
            self._selector.register(self._connection, selectors.EVENT_READ, self._on_disconnect)
        self._selector.register(self._secrets, selectors.EVENT_READ, lambda _: self._secrets.receive())
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._selector.register(woken, selectors.EVENT_READ, lambda descriptor: os.read(descriptor, 4096))
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: on_sigterm())

    def _terminate(self) -> None:
        self.terminated = True

    def _on_disconnect(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        self._terminate()

    def _must_stop(self) -> bool:
        # The supervisor of torchrun leaves the stop request to the supervisors of the ranks.
        has_ranks = any(name.startswith("rank") for name in self._logs)
        return self.terminated or (has_ranks and STOP_REQUEST in self._live.names()) or self._runner_is_gone()

    def _wait_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        self._reap()
        while not done() and time.monotonic() < deadline:
            for key, _ in self._selector.select(_POLL_SECONDS):
                key.data(key.fd)
            self._reap()

    def _reap(self) -> bool:
        """Record the children's changes of status. Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._running:
                self._record_status(pid, status)

    def _record_status(self, pid: int, status: int) -> None:
        name = self._running[pid]
        if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            if not self._ending:
                self._live.write(f"{name}.process", Process(stopped=os.WIFSTOPPED(status)))
            return
        del self._running[pid]
        code = self.exit_codes[name] = os.waitstatus_to_exitcode(status)
        if not self._ending:
            out_of_memory = code == -signal.SIGKILL and _oom_kills() > self._oom_kills
            self._live.write(f"{name}.process", Process(False, code, time.time(), out_of_memory))

    def _get_missing_stacks(self) -> None:
        """A rank that is stopped, or that holds the GIL, still answers faulthandler's signal."""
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


class _BoundedLog:
    """Writes the start of a stream as it arrives, and its end on `close`. Secrets are masked."""

    def __init__(self, path: Path, secrets: SecretListener) -> None:
        self._file = path.open("wb", buffering=0)
        self._secrets = secrets
        self._room = LOG_HEAD_BYTES
        self._pending: deque[bytes] = deque()
        self._pending_bytes = 0
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._pending.append(data)
        self._pending_bytes += len(data)
        if self._room > 0:
            self._write_whole_lines()
        while self._pending and self._pending_bytes - len(self._pending[0]) >= LOG_TAIL_BYTES:
            size = len(self._pending.popleft())
            self._pending_bytes -= size
            self._dropped += size

    def _write_whole_lines(self) -> None:
        # A secret may arrive in two pieces, so an unfinished line is not written yet.
        data = b"".join(self._pending)
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > 2 * _LONGEST_LINE:
            data = self._masked(data)
            end = max(0, len(data) - _LONGEST_LINE)
        self._write(data[:end])
        self._room -= end
        self._pending = deque([data[end:]])
        self._pending_bytes = len(data) - end

    def close(self) -> None:
        data = b"".join(self._pending)
        if self._dropped:
            cut = data.find(b"\n", 0, _LONGEST_LINE) + 1 or _LONGEST_LINE
            data = f"\n[titan-test: {self._dropped + cut:,} bytes of output left out]\n".encode() + data[cut:]
        self._write(data)
        self._file.close()

    def _masked(self, data: bytes) -> bytes:
        return self._secrets.hide(data.decode("utf-8", "surrogateescape")).encode("utf-8", "surrogateescape")

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # On a full disk the pipe must still be drained.
            self._file.write(self._masked(data))


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent exits, even in another session."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def fork(function: Callable[[], int | None]) -> int:
    """Run the function in a child, which exits with its result and never returns into the caller's code."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        code = function() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _kill_descendants() -> list[str]:
    """Kill and reap every descendant, and return their names.

    Only children are signalled: the pid of a child cannot be reused before it is reaped.
    Their children are then adopted, and killed in the next round.
    """
    killed = []
    forbidden: set[int] = set()
    while children := [child for child in psutil.Process().children() if child.pid not in forbidden]:
        for child in children:
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    killed.append(f"{child.name()} (pid {child.pid})")
            try:
                os.kill(child.pid, signal.SIGKILL)
                os.waitpid(child.pid, 0)
            except PermissionError:
                forbidden.add(child.pid)
            except (ProcessLookupError, ChildProcessError):
                pass
    return killed


def _oom_kills() -> int:
    """How many processes of this control group the kernel has killed for lack of memory."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/cgroup") as groups:
        for line in groups:
            _, controllers, path = line.strip().split(":", 2)
            counters = {"": f"{path}/memory.events", "memory": f"/memory{path}/memory.oom_control"}
            if controllers in counters and os.path.exists(file := "/sys/fs/cgroup" + counters[controllers]):
                with open(file) as events:
                    return sum(int(event.split()[1]) for event in events if event.startswith("oom_kill "))
    return 0
