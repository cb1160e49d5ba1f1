"""Follows a running job, under any launcher, and decides when to end it. `evidence.diagnosis` assigns the blame."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from torchtitan_lite.core.live import (
    COMPILE,
    LAUNCH,
    SNAPSHOT_REQUEST,
    STOP_REQUEST,
    WORKERS,
    Imports,
    Leftovers,
    LiveFolder,
    Progress,
    RankState,
)
from torchtitan_lite.core.outcome import Ending, JobOutcome, LauncherFailure
from torchtitan_lite.core.secrets import redact
from torchtitan_lite.launch.job import Job, JobControl
from torchtitan_lite.launch.memory import MemoryWatch

_POLL_SECONDS = 0.2
_SNAPSHOT_SECONDS = 3.0
_FIRST_FAILURE_SECONDS = 5.0
_SETTLE_SECONDS = 1.5
_EXIT_SECONDS = 15.0
_STOP_SECONDS = 4.0
_KILL_SECONDS = 120.0
_START_SECONDS = 600.0


class RunningJob(Protocol):
    """A launcher's handle on a job."""

    started: bool
    """The job's timeouts count from this moment."""
    warnings: list[str]

    @property
    def queued(self) -> bool:
        """It waits for resources, which may take any time."""

    def wait(self, seconds: float) -> bool:
        """Whether every process is gone. It may return early."""

    def kill(self) -> None: ...

    def failure(self) -> LauncherFailure | None:
        """A failure of the machines or their scheduler, such as a lost node."""

    def last_output(self) -> str:
        """What the launcher's own processes printed."""


def prepare_folders(job: Job) -> None:
    job.folders.logs.mkdir(parents=True, exist_ok=True)
    for rank in range(job.ngpu):
        job.folders.log(rank).write_bytes(b"")
    LiveFolder(job.folders).reset()


def not_started(job: Job, launcher: str, summary: str) -> JobOutcome:
    failure = _without_secrets(LauncherFailure(summary=summary), job)
    return JobOutcome(ending="exited", launcher=launcher, timeout=job.timeout, failure=failure)


def watch(job: Job, control: JobControl, running: RunningJob, launcher: str) -> JobOutcome:
    """Returns when every process of the job is gone."""
    memory = None if launcher == "slurm" else MemoryWatch(LiveFolder(job.folders))
    return _Watchdog(job, control, running, memory).run(launcher)


def launcher_failure(summary: str, output: str) -> LauncherFailure:
    errors = re.findall(r"^(?:[\w.]+Error: .*|titan-test: .*)", output, re.MULTILINE)
    reason = f": {errors[-1].removeprefix('titan-test: ')[:300]}" if errors else ""
    return LauncherFailure(summary=summary + reason, output=output.strip() or None)


def _without_secrets(failure: LauncherFailure, job: Job) -> LauncherFailure:
    env = {**os.environ, **job.env, **job.runner_env}
    output = failure.output and redact(failure.output, env, job.args)
    return LauncherFailure(kind=failure.kind, summary=redact(failure.summary, env, job.args), output=output)


class _Watchdog:
    def __init__(self, job: Job, control: JobControl, running: RunningJob, memory: MemoryWatch | None) -> None:
        self._memory = memory
        self._out_of_memory: str | None = None
        self._job = job
        self._control = control
        self._running = running
        self._live = LiveFolder(job.folders)
        self._followers = [_LogFollower(job.folders.log(rank)) for rank in range(job.ngpu)]
        self._gone = False
        self._start_time = self._progress_time = time.monotonic()
        self._progress: list[tuple[Progress, int | None]] = []
        self._shown: tuple[str, int] | None = None

    def run(self, launcher: str) -> JobOutcome:
        try:
            ending = self._follow()
            idle_seconds = time.monotonic() - self._progress_time
            if ending not in ("exited", "interrupted") and not self._out_of_memory:
                self._collect_snapshots(ending)
        finally:
            self._stop()
        ranks = self._ranks()
        imports = [rank.progress.import_seconds for rank in ranks if launcher == "warm"]
        outcome = JobOutcome(
            ending=ending,
            launcher=launcher,
            seconds=time.monotonic() - self._start_time if self._running.started else 0.0,
            idle_seconds=idle_seconds,
            timeout=self._job.timeout,
            exit_codes=tuple(rank.exit_code for rank in ranks),
            warnings=(*self._running.warnings, *self._leftover_warnings()),
            import_seconds={name: sum(rank.get(name, 0) for rank in imports) for name in set().union(*imports)},
            imports=self._live.read_all(".imports", Imports),
            unkillable=not self._gone,
        )
        if outcome.finished:
            self._live.remove()
        elif ending != "interrupted" and (failure := self._launcher_failure(ending, ranks)):
            return outcome.model_copy(update={"failure": _without_secrets(failure, self._job)})
        return outcome

    def _follow(self) -> Ending:
        while not self._running.started:
            if self._control.cancel.is_set():
                return "interrupted"
            if self._poll():
                return "exited"
            if self._running.queued:
                self._start_time = time.monotonic()
                self._show("queued", 0)
            elif time.monotonic() - self._start_time > _START_SECONDS:
                return "deadline"
        self._start_time = self._progress_time = time.monotonic()
        while not self._poll():
            ranks = self._ranks()
            self._note_progress(ranks)
            if self._control.cancel.is_set():
                return "interrupted"
            if any(rank.failed for rank in ranks) or self._is_out_of_memory():
                return "crash"
            if self._stalled_seconds(ranks) > self._job.stall_timeout:
                return "stall"
            if time.monotonic() - self._start_time > self._job.timeout:
                return "deadline"
        return "exited"

    def _is_out_of_memory(self) -> bool:
        if self._memory:
            if warning := self._memory.warning():
                self._control.on_warning(warning)
            self._out_of_memory = self._memory.why_to_end()
        return bool(self._out_of_memory)

    def _note_progress(self, ranks: list[RankState]) -> None:
        progress = [(rank.progress, rank.exit_code) for rank in ranks]
        # A compile and our own start report no progress, so only the deadline limits them.
        exempt = any(rank.alive and not rank.process.stopped and rank.phase in (LAUNCH, COMPILE) for rank in ranks)
        if exempt or progress != self._progress:
            self._progress = progress
            self._progress_time = time.monotonic()
        slowest = min(ranks, key=lambda rank: (rank.steps_done, rank.phase != COMPILE))
        self._show("start-up" if slowest.phase == LAUNCH else slowest.phase, slowest.steps_done)

    def _stalled_seconds(self, ranks: list[RankState]) -> float:
        """On a busy machine a healthy rank may wait long for a core. That time does not count."""
        pairs = zip(ranks, self._progress, strict=True)
        starved = max(rank.progress.starved_seconds - before.starved_seconds for rank, (before, _) in pairs)
        return time.monotonic() - self._progress_time - starved

    def _show(self, phase: str, steps_done: int) -> None:
        if self._control.on_progress and (phase, steps_done) != self._shown:
            self._shown = (phase, steps_done)
            self._control.on_progress(phase, steps_done)

    def _collect_snapshots(self, ending: Ending) -> None:
        if ending == "crash":
            # A rank that lost its peer may report before that peer does.
            self._wait_for(lambda ranks: any(r.failed and not r.lost_a_peer for r in ranks), _FIRST_FAILURE_SECONDS)
            # The other ranks get a moment to fail in the same way, or to reach their next collective.
            self._wait_for(lambda ranks: all(r.failed or r.ended for r in ranks), _SETTLE_SECONDS)
        self._live.write(SNAPSHOT_REQUEST)
        self._wait_for(
            lambda ranks: all(r.snapshot or r.process.stopped or not r.alive for r in ranks), _SNAPSHOT_SECONDS
        )
        if ending == "crash":
            # A rank that raised still has to print its traceback and write its traces.
            self._wait_for(lambda ranks: not any(r.failed and r.alive for r in ranks), _EXIT_SECONDS)

    def _stop(self) -> None:
        if not self._gone and self._running.started:
            self._live.write(STOP_REQUEST)
            self._wait_until_gone(_STOP_SECONDS if SNAPSHOT_REQUEST in self._live.names() else 0)
        if not self._gone:
            self._running.kill()
            self._wait_until_gone(_KILL_SECONDS)
        if not self._gone:
            self._running.warnings.append(f"some of the job's processes still ran {_KILL_SECONDS:g} s after SIGKILL")

    def _poll(self) -> bool:
        """Whether every process is gone."""
        self._gone = self._gone or self._running.wait(_POLL_SECONDS)
        if self._control.on_output:
            for rank, follower in enumerate(self._followers):
                for line in follower.new_lines():
                    self._control.on_output(rank, line)
        return self._gone

    def _wait_for(self, done: Callable[[list[RankState]], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (done(self._ranks()) or self._control.cancel.is_set() or self._poll()):
            if time.monotonic() > deadline:
                return

    def _wait_until_gone(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._poll():
            pass

    def _ranks(self) -> list[RankState]:
        return self._live.ranks(self._job.ngpu)

    def _leftover_warnings(self) -> list[str]:
        files = sorted(name for name in self._live.names() if name.endswith(".leftovers"))
        left = [process for name in files for process in (self._live.read(name, Leftovers) or Leftovers([])).processes]
        names = self._live.names()
        if not left or WORKERS in names or ("torchrun.leftovers" in files and STOP_REQUEST in names):
            return []
        more = f" and {len(left) - 5} more" if len(left) > 5 else ""
        return [f"the job left processes behind, which were killed: {', '.join(left[:5])}{more}"]

    def _launcher_failure(self, ending: Ending, ranks: list[RankState]) -> LauncherFailure | None:
        if self._out_of_memory:
            return LauncherFailure(kind="out_of_memory", summary=self._out_of_memory)
        if failure := self._running.failure():
            return failure
        if not self._running.started:
            summary = "the launcher could not start the job"
        elif ending == "exited" and self._live.path.exists() and not any(rank.failed for rank in ranks):
            summary = "the launcher's own process ended before the ranks did"
        else:
            return None
        return launcher_failure(summary, self._running.last_output())


class _LogFollower:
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
