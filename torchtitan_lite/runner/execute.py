"""Execute: runs each test's jobs, and leaves in its folder all that its verdict needs."""

import errno
import math
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.core import folders
from torchtitan_lite.core.errors import describe_own_error
from torchtitan_lite.core.file_access import PACKAGE_FOLDER, Access
from torchtitan_lite.core.files import compress
from torchtitan_lite.core.live import LiveFolder
from torchtitan_lite.core.manifest import FileEvidence, Manifest, save
from torchtitan_lite.core.outcome import JobOutcome, LauncherFailure
from torchtitan_lite.evidence.traces.files import shrink_traces
from torchtitan_lite.launch.compile_cache import CompileCache, remote_cache_env
from torchtitan_lite.launch.isolation import changes
from torchtitan_lite.launch.isolation.policy import Policy
from torchtitan_lite.launch.job import Job, JobControl, Launcher
from torchtitan_lite.launch.launchers import open_launcher
from torchtitan_lite.launch.scheduler import Scheduler
from torchtitan_lite.launch.tool import run_tool
from torchtitan_lite.results.events import JobProgressed, JobsEnded, JobsStarted, Listener, Notice, RankOutput
from torchtitan_lite.results.output_folder import LOCK, MARKER, OwnedFolder, remove_tree
from torchtitan_lite.runner.machine import Devices, default_jobs
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import PlannedTest, build_jobs, build_manifest, start_priorities, with_failures_first
from torchtitan_lite.runner.setups import run_setups
from torchtitan_lite.runner.store import without_secrets
from torchtitan_lite.runner.tidy import artifact_sizes

_FULL_DISK_BYTES = 256 * 1024
_NO_SPACE = re.compile(rf"\[Errno ({errno.ENOSPC}|{errno.EDQUOT})\]")


@dataclass(frozen=True)
class RunContext:
    """What all the tests of a run share."""

    options: RunOptions
    devices: Devices
    launcher: Launcher
    cache: CompileCache
    listener: Listener
    cancel: threading.Event
    started: float
    """By `time.monotonic`."""
    on_accesses: Callable[[PlannedTest, Sequence[Access], bool], None] = lambda *_: None
    """Called before a verdict, with what the test's jobs read and wrote, or with True what the suite's checks did."""


@dataclass(frozen=True)
class Executed:
    test: PlannedTest
    outcomes: Sequence[JobOutcome] = ()
    """Of the jobs that started."""
    holds_gpus: bool = False
    """A process of it could not be killed."""
    error: str | None = None
    """Why the runner itself could not run the test or write its folder."""
    accesses: list[Access] = field(default_factory=list)
    """What the ranks read and wrote."""
    notes: Sequence[str] = ()
    isolation: Policy | None = None
    """Its store holds the test's changes until `tidy.discard_changes`."""

    @property
    def finished(self) -> bool:
        return bool(self.outcomes) and self.outcomes[-1].finished


class Executor:
    """Runs tests side by side, as devices come free. This class holds all of the runner's threads.

    Iterate over it to get each test as it ends. Later tests keep starting while the caller judges one.
    """

    def __init__(self, context: RunContext, tests: Sequence[PlannedTest]) -> None:
        self._context = context
        self._folder_names = {test.relative_folder for test in tests}
        self._priorities = start_priorities(tests)
        if context.options.watch:
            self._priorities = with_failures_first(self._priorities, context.options.watch.failed)
        at_once = context.options.jobs or default_jobs(context.options, context.devices)
        self._scheduler: Scheduler[PlannedTest] = Scheduler(context.devices.pool, at_once)
        self._threads = ThreadPoolExecutor(at_once, "titan-job")
        self._lock = threading.Lock()
        self._ended: SimpleQueue[Executed] = SimpleQueue()
        self._unreported = 0
        for test in tests:
            self._scheduler.add(test, test.gpus_needed, self._priorities[test])

    def __enter__(self) -> "Executor":
        with self._lock:
            self._start_what_fits()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            with self._lock:
                self._context.cancel.set()
        self._threads.shutdown()

    def __iter__(self) -> Iterator[Executed]:
        while self._unreported:
            executed = self._ended.get()
            with self._lock:
                self._unreported -= 1
            yield executed

    def add(self, tests: Sequence[PlannedTest]) -> None:
        """Retries or repeats. A verdict waits for a repeat, so that goes first."""
        with self._lock:
            for test in tests:
                self._scheduler.add(test, test.gpus_needed, self._priorities.get(test, math.inf))
            self._start_what_fits()

    def _start_what_fits(self) -> None:
        for test, gpus in [] if self._context.cancel.is_set() else self._scheduler.take():
            self._unreported += 1
            self._threads.submit(self._run, test, gpus)

    def _run(self, test: PlannedTest, gpus: Sequence[str]) -> None:
        context = self._context
        folder = OwnedFolder(context.options.out, test.relative_folder)
        try:
            context.listener(JobsStarted(test.name, test.definition.ngpu, not test.is_selected))
            if not test.retries_used:
                folder.begin()
            executed = execute(test, folder, context, gpus, self._folder_names)
        except Exception as error:  # One test's trouble, such as a full disk, must not stop the rest.
            remove_tree(folder.store)
            executed = Executed(test, error=describe_own_error("run", error))
        try:
            context.listener(JobsEnded(test.name))
        finally:
            with self._lock:
                if executed.holds_gpus:
                    context.cancel.set()
                self._scheduler.release(test)
                self._start_what_fits()
            self._ended.put(replace(executed, notes=folder.notes))


def execute(
    test: PlannedTest, folder: OwnedFolder, context: RunContext, gpus: Sequence[str], folder_names: Collection[str]
) -> Executed:
    """Stops at the first job that does not finish. The test's deadline covers all of its jobs.

    `folder_names` are the folders of the run's tests, relative to the output folder.
    """
    jobs = build_jobs(test, context.options, gpus)
    manifest = without_secrets(build_manifest(test, jobs, context.options), test.definition)
    outcomes: list[JobOutcome] = []
    folder.stage()
    isolation = None if jobs[0].plain_fork else _isolate(test, jobs, folder, context.options.out, folder_names)
    try:
        save(manifest, folder.staging / folders.MANIFEST)
        error = run_setups(
            test, context.options, gpus, lambda j: _run_job(test, replace(j, isolation=isolation), context)
        )
        for job in [] if error else jobs:
            folder.show_logs(job.folders.run, job.ngpu)
            seconds_left = max(job.timeout - sum(outcome.seconds for outcome in outcomes), 0.001)
            outcomes.append(_run_job(test, replace(job, timeout=seconds_left, isolation=isolation), context))
            save(outcomes[-1], job.folders.outcome)
            if not outcomes[-1].finished:
                break
        for path in list((folder.staging / folders.RECORDS).glob("run*/rank*.jsonl")):
            compress(path, level=3)
        if isolation:
            changes.publish(isolation)
    finally:
        accesses = folder.collect()
    if error:
        return Executed(test, error=error, accesses=accesses, isolation=isolation)
    accesses = changes.with_real_paths(isolation, accesses) if isolation else accesses
    _record_files(test, folder, manifest, accesses, context)
    holds_gpus = outcomes[-1].unkillable and bool(gpus)
    return Executed(test, outcomes, holds_gpus, accesses=accesses, isolation=isolation)


def _isolate(test: PlannedTest, jobs: Sequence[Job], folder: OwnedFolder, out: Path, others: Collection[str]) -> Policy:
    """The test's policy, with an empty store."""
    remove_tree(folder.store)
    folder.store.mkdir(parents=True)
    cwd, real = jobs[0].cwd, os.path.realpath
    texts = {text for job in jobs for text in (*job.args, *job.env.values(), str(job.script or ""))}
    named = {part for text in texts for part in (text, text.partition("=")[2]) if "/" in part and "\0" not in part}
    own = test.relative_folder
    hidden = {*others, *folders.RESERVED_NAMES, MARKER, LOCK} - {own, own.partition("/")[0]}
    writes = [path for one in (test.definition, *test.definition.setup_tests) for path in one.writes]
    if test.definition.private or test.source:
        writes = [Path(tape)] if (tape := test.controls.tape) else []
    moves = test.definition.moves
    policy = Policy(
        cwd=real(cwd),
        out=real(out),
        own=real(folder.path),
        staging=real(folder.staging),
        store=real(folder.store),
        hidden=sorted(name for name in hidden if os.path.dirname(name) not in hidden),
        writes=[real(path) for path in writes],
        named=sorted({real(cwd / os.path.expanduser(name)) for name in named}),
        shared=[],
        is_private=test.definition.private,
        private=list(moves[0]) if moves else [],
    )
    return policy.on_this_machine({**os.environ, **jobs[0].env})


def _run_job(test: PlannedTest, job: Job, context: RunContext) -> JobOutcome:
    definition, listener = test.definition, context.listener
    control = JobControl(
        cancel=context.cancel,
        on_progress=lambda phase, step: listener(JobProgressed(test.name, phase, step)),
        on_warning=lambda text: listener(Notice(f"{test.name}: {text}")),
        on_output=(lambda rank, line: listener(RankOutput(test.name, rank, line))) if context.options.verbose else None,
    )
    remote_env = remote_cache_env(definition.remote_cache) if definition.remote_cache else {}
    job = replace(job, probe=replace(job.probe, job_id=uuid.uuid4().hex))
    with context.cache.for_job(definition.cold_compile_cache) as cache_env:
        outcome = context.launcher.run(replace(job, runner_env={**cache_env, **remote_env}), control)
    # Counted back from the end, since the job may first have waited for the warm server or in a queue.
    started = time.monotonic() - context.started - outcome.seconds
    failure = outcome.failure
    if not outcome.finished and outcome.ending != "interrupted" and _ran_out_of_space(job):
        summary = f"the disk of {context.options.out} is full ({os.strerror(errno.ENOSPC)}); free some space"
        failure = LauncherFailure(summary=summary)
    update = {"started": started, "job_id": job.probe.job_id, "failure": failure}
    if job.isolation:
        update["isolation"] = changes.level(job.isolation)
        update["has_private_files"] = bool(changes.private(job.isolation))
        update["refused_writes"] = tuple(changes.refused(job.isolation))
    return outcome.model_copy(update=update)


def _ran_out_of_space(job: Job) -> bool:
    """Whichever line happened to write next is not at fault. A quota shows only in the probe's own failed write."""
    if shutil.disk_usage(job.folders.test_dir).free < _FULL_DISK_BYTES:
        return True
    errors = (rank.error for rank in LiveFolder(job.folders).ranks(job.ngpu) if rank.error)
    return any(
        _NO_SPACE.search(error.message) and error.frames and error.frames[-1].file.startswith(PACKAGE_FOLDER + os.sep)
        for error in errors
    )


def _record_files(
    test: PlannedTest, folder: OwnedFolder, manifest: Manifest, accesses: Sequence[Access], context: RunContext
) -> None:
    """Shrink the traces first, so that the sizes are those that stay on disk."""
    shrink_traces(test.folder)
    read_by_adapter = adapter_for(test.definition).read_output_files(test.trainer, partial(_run_tool, context))
    evidence = FileEvidence(sizes=artifact_sizes(folder, manifest), jobs=read_by_adapter)
    if test.against and not test.source and (sources := test.against.evidence(accesses)):
        evidence.sources = without_secrets(sources, test.definition)
    save(evidence, test.folder / folders.FILE_EVIDENCE)


def _run_tool(context: RunContext, module: str, args: Sequence[str]) -> str:
    """It is not cancelled, since a test whose jobs have finished still gets its verdict."""
    if context.options.launcher in ("auto", "warm"):
        return run_tool(context.launcher, module, args)
    with closing(open_launcher("warm")) as launcher:
        return run_tool(launcher, module, args)
