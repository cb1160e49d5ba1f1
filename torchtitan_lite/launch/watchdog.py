"""Follows a running job, under any launcher, and decides when it is over."""

import os
import re
import time
from collections.abc import Callable
from typing import Any, Literal, Protocol

from torchtitan_lite.analysis.diagnose import diagnose
from torchtitan_lite.analysis.evidence import RankEvidence, read_evidence
from torchtitan_lite.core.live import SNAPSHOT_REQUEST, STOP_REQUEST, LiveFolder
from torchtitan_lite.core.secrets import redact
from torchtitan_lite.launch.job import Job, JobControl, JobOutcome
from torchtitan_lite.launch.logs import LogFollower
from torchtitan_lite.probe.liveness import LAUNCH
from torchtitan_lite.results.model import Diagnosis

_POLL_SECONDS = 0.2
_SNAPSHOT_SECONDS = 3.0
_FIRST_CAUSE_SECONDS = 5.0
_SETTLE_SECONDS = 1.5
_LAST_WORDS_SECONDS = 15.0
_STOP_SECONDS = 4.0
_KILL_SECONDS = 120.0
_SERVER_SECONDS = 600.0

Ending = Literal["ended", "crash", "stall", "deadline", "interrupted"]


class RunningJob(Protocol):
    started: bool
    """The job's own time has begun."""
    warnings: list[str]

    @property
    def queued(self) -> bool:
        """It waits for resources, which may take any time."""

    def wait(self, seconds: float) -> bool:
        """Whether every process is gone. It returns early when they go."""

    def kill(self) -> None: ...

    def trouble(self) -> Diagnosis | None:
        """What the machines did to the job, if anything."""

    def last_output(self) -> str:
        """What the launcher's own processes printed."""


def prepare_folders(job: Job) -> None:
    job.folders.logs.mkdir(parents=True, exist_ok=True)
    for rank in range(job.ngpu):
        job.folders.log(rank).write_bytes(b"")
    LiveFolder(job.folders).reset()


def not_started(launcher: str, summary: str, detail: str | None = None) -> JobOutcome:
    diagnosis = Diagnosis(kind="infrastructure", summary=summary, first_error=detail)
    return JobOutcome("failed", launcher, 0.0, diagnosis=diagnosis)


def watch(job: Job, control: JobControl, running: RunningJob, launcher: str) -> JobOutcome:
    """Return when every process of the job is gone."""
    return _Watchdog(job, control, running).run(launcher)


class _Watchdog:
    def __init__(self, job: Job, control: JobControl, running: RunningJob) -> None:
        self._job = job
        self._control = control
        self._running = running
        self._live = LiveFolder(job.folders)
        self._followers = [LogFollower(job.folders.log(rank)) for rank in range(job.ngpu)]
        self._gone = False
        self._began = self._progressed = time.monotonic()
        self._progress: list[dict[str, Any]] = []
        self._shown: tuple[str, int] | None = None

    def run(self, launcher: str) -> JobOutcome:
        try:
            ending = self._follow()
            idle = time.monotonic() - self._progressed
            if ending not in ("ended", "interrupted"):
                self._question_ranks(ending)
        finally:
            self._stop()
        seconds = time.monotonic() - self._began if self._running.started else 0.0
        ranks = self._evidence()
        codes = tuple(rank.exit_code for rank in ranks)
        warnings = (*self._running.warnings, *self._leftovers())
        if all(code == 0 for code in codes) and ending != "interrupted":
            self._live.remove()
            return JobOutcome("finished", launcher, seconds, codes, None, warnings)
        if ending == "interrupted":
            return JobOutcome("interrupted", launcher, seconds, codes, None, warnings)
        diagnosis = self._diagnose(ending, ranks, idle)
        timed_out = ending in ("stall", "deadline") and diagnosis.kind != "infrastructure"
        status: Literal["timeout", "failed"] = "timeout" if timed_out else "failed"
        return JobOutcome(status, launcher, seconds, codes, diagnosis, warnings, not self._gone)

    def _follow(self) -> Ending:
        while not self._running.started:
            if self._control.cancel.is_set():
                return "interrupted"
            if self._wait():
                return "ended"
            if self._running.queued:
                self._began = time.monotonic()
                self._show("queued", 0)
            elif time.monotonic() - self._began > _SERVER_SECONDS:
                return "deadline"
        self._began = self._progressed = time.monotonic()
        while not self._wait():
            ranks = self._evidence()
            self._note_progress(ranks)
            if self._control.cancel.is_set():
                return "interrupted"
            if any(rank.failed for rank in ranks):
                return "crash"
            if time.monotonic() - self._progressed > self._job.stall_timeout:
                return "stall"
            if time.monotonic() - self._began > self._job.timeout:
                return "deadline"
        return "ended"

    def _note_progress(self, ranks: list[RankEvidence]) -> None:
        progress = [{**rank.progress, "exit_code": rank.exit_code} for rank in ranks]
        # Nothing shows how far a compile has come, so only the deadline limits it. The same goes for our own start.
        excused = any(rank.alive and not rank.stopped and rank.phase in (LAUNCH, "compile") for rank in ranks)
        if excused or progress != self._progress:
            self._progress = progress
            self._progressed = time.monotonic()
        slowest = min(ranks, key=lambda rank: (rank.steps_done, rank.phase != "compile"))
        self._show("start-up" if slowest.phase == LAUNCH else slowest.phase, slowest.steps_done)

    def _show(self, phase: str, steps_done: int) -> None:
        if self._control.on_progress and (phase, steps_done) != self._shown:
            self._shown = (phase, steps_done)
            self._control.on_progress(phase, steps_done)

    def _question_ranks(self, ending: Ending) -> None:
        if ending == "crash":
            # A victim may be quicker to report than the rank that took its connections down.
            self._wait_for(lambda ranks: any(r.failed and not r.is_victim for r in ranks), _FIRST_CAUSE_SECONDS)
            # The others get a moment to fail in the same way, or to arrive where they will wait.
            self._wait_for(lambda ranks: all(r.failed or r.ended for r in ranks), _SETTLE_SECONDS)
        self._live.write(SNAPSHOT_REQUEST)
        self._wait_for(lambda ranks: all(r.snapshot or r.stopped or not r.alive for r in ranks), _SNAPSHOT_SECONDS)
        if ending == "crash":
            # A rank that raised still has its traceback to print and its traces to write.
            self._wait_for(lambda ranks: not any(r.failed and r.alive for r in ranks), _LAST_WORDS_SECONDS)

    def _stop(self) -> None:
        if not self._gone and self._running.started:
            self._live.write(STOP_REQUEST)
            self._wait_until_gone(_STOP_SECONDS if SNAPSHOT_REQUEST in self._live.names() else 0)
        if not self._gone:
            self._running.kill()
            self._wait_until_gone(_KILL_SECONDS)
        if not self._gone:
            self._running.warnings.append(f"some processes of the job still ran {_KILL_SECONDS:g} s after their kill")

    def _wait(self) -> bool:
        self._gone = self._gone or self._running.wait(_POLL_SECONDS)
        if self._control.on_output:
            for rank, follower in enumerate(self._followers):
                for line in follower.new_lines():
                    self._control.on_output(rank, line)
        return self._gone

    def _wait_for(self, done: Callable[[list[RankEvidence]], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (done(self._evidence()) or self._control.cancel.is_set() or self._wait()):
            if time.monotonic() > deadline:
                return

    def _wait_until_gone(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._wait():
            pass

    def _evidence(self) -> list[RankEvidence]:
        return read_evidence(self._job.folders, self._job.ngpu)

    def _leftovers(self) -> list[str]:
        files = sorted(name for name in self._live.names() if name.endswith(".leftovers"))
        left = [process for name in files for process in self._live.read(name).get("processes", [])]
        if not left or ("torchrun.leftovers" in files and STOP_REQUEST in self._live.names()):
            return []
        more = f" and {len(left) - 5} more" if len(left) > 5 else ""
        return [f"the job left processes behind, which were killed: {', '.join(left[:5])}{more}"]

    def _diagnose(self, ending: Ending, ranks: list[RankEvidence], idle: float) -> Diagnosis:
        diagnosis = self._running.trouble()
        if diagnosis is None and not self._running.started:
            diagnosis = self._own_failure("the launcher could not start the job")
        if diagnosis is None and not self._live.path.exists():
            summary = (
                "the job deleted the runner's records in {output_dir}; give it a subfolder, as in {output_dir}/out"
            )
            diagnosis = Diagnosis(kind="crash", summary=summary)
        if diagnosis is None and ending == "ended" and not any(rank.failed for rank in ranks):
            diagnosis = self._own_failure("the launcher's own process ended before the ranks did")
        if diagnosis is None:
            diagnosis = diagnose(self._job.folders, ranks, idle, self._job.timeout if ending == "deadline" else None)
        env = {**os.environ, **self._job.env, **self._job.runner_env}
        diagnosis.summary = redact(diagnosis.summary, env)
        diagnosis.first_error = diagnosis.first_error and redact(diagnosis.first_error, env)
        return diagnosis

    def _own_failure(self, summary: str) -> Diagnosis:
        output = self._running.last_output().strip()
        errors = re.findall(r"^(?:[\w.]+Error: .*|titan-test: .*)", output, re.MULTILINE)
        cause = f": {errors[-1].removeprefix('titan-test: ')[:300]}" if errors else ""
        return Diagnosis(kind="infrastructure", summary=summary + cause, first_error=output or None)
