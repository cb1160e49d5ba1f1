"""Runs selections of tests into an output folder."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.launch.compile_cache import CompileCache, missing_compiler, missing_redis
from torchtitan_lite.launch.job import Launcher
from torchtitan_lite.launch.launchers import open_launcher
from torchtitan_lite.launch.slurm import sbatch_options
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.results import output_folder
from torchtitan_lite.results.events import Event, Listener, Notice, RunFinished, RunStarted, Verdict
from torchtitan_lite.results.model import RunResult
from torchtitan_lite.runner.dispatch import Dispatcher, Equipment
from torchtitan_lite.runner.ledger import Ledger
from torchtitan_lite.runner.machine import choose_devices, describe_environment, find_gpus
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import Work, plan_work
from torchtitan_lite.suite.model import Selection
from torchtitan_lite.trainer.checkpoint_folder import CheckpointFolder

_PROBE_PRELOAD = "torchtitan_lite.probe.steps"
_TRAINER_PRELOAD = "torchtitan_lite.trainer.preload"


class Runner:
    """A context manager. One warm server serves every call of `run`, and starts with the first."""

    def __init__(self, options: RunOptions) -> None:
        self._options = replace(options, out=options.out.absolute())
        self._devices = choose_devices(options, [] if options.device == "cpu" else find_gpus())
        self._cache = CompileCache(options.compile_cache_dir, options.compile_cache, options.compile_cache_mb)
        self._resources = ExitStack()
        self._launcher: Launcher | None = None
        self._cancel = threading.Event()
        self.interrupted = False

    def __enter__(self) -> "Runner":
        self._resources.enter_context(output_folder.hold_output_folder(self._options.out))
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def interrupt(self) -> None:
        """Stop the ranks. `run` then writes its reports and returns. Safe in a signal handler."""
        self.interrupted = True
        self._cancel.set()

    def run(self, selection: Selection, listener: Listener = lambda event: None) -> RunResult:
        options, devices, out = self._options, self._devices, self._options.out
        works = plan_work(selection, out)
        self._refuse_what_cannot_work(works)
        self._cancel = threading.Event()
        if self.interrupted:
            self._cancel.set()
        launcher = self._open_launcher(works) if works else None
        tell = _one_at_a_time(listener)
        environment = describe_environment(devices, selection.tests[0].cwd if selection.tests else Path.cwd())
        ledger = Ledger(out, selection, works, devices.kind, environment, options.rerun, tell)
        ledger.result.passed_earlier = list(options.passed_earlier)
        tell(RunStarted(out, devices.kind, len(selection.tests)))
        if devices.notice:
            tell(Notice(devices.notice))
        for warning in self._cache.warnings:
            ledger.warn(warning)
        for result in ledger.result.tests:
            if result.status == "skipped":
                tell(Verdict(result))
        ledger.save()
        try:
            if launcher:
                Dispatcher(Equipment(options, devices, launcher, self._cache, self._cancel), ledger, tell).run(works)
        finally:
            ledger.save()
            for warning in write_reports(ledger.result, out):
                ledger.warn(warning)
        tell(RunFinished(out, ledger.result))
        return ledger.result

    def _refuse_what_cannot_work(self, works: Sequence[Work]) -> None:
        is_local = self._options.launcher != "slurm"
        for work in works:
            output_folder.refuse_foreign_folder(work.folder)
            _refuse_old_checkpoints(work)
            if is_local and work.test.nnodes > 1:
                raise UsageError(f"test {work.test.name!r} spans {work.test.nnodes} nodes, and needs --launcher slurm")
            if work.test.remote_cache and not work.test.program.python and (problem := missing_redis()):
                raise UsageError(f"{work.test.origin}: {problem}")
            if not is_local:
                sbatch_options(work.test.slurm, f"test {work.test.name!r}")
        compiling = [work.test.name for work in works if work.compiles]
        if compiling and is_local and (problem := missing_compiler()):
            raise UsageError(f"{problem}. These tests need it: {', '.join(compiling)}")

    def _open_launcher(self, works: Sequence[Work]) -> Launcher:
        if self._launcher is None:
            self._resources.enter_context(self._cache)
            preload = [_PROBE_PRELOAD, *([_TRAINER_PRELOAD] if any(work.runs for work in works) else [])]
            self._launcher = open_launcher(self._options.launcher, preload, self._cache.env, self._options.slurm)
            self._resources.enter_context(closing(self._launcher))
        return self._launcher


def _refuse_old_checkpoints(work: Work) -> None:
    """Outside a test's folder the runner deletes nothing, so the job would resume from an earlier run."""
    for run in work.runs:
        folder, settings = run.checkpoint_folder.resolve(), run.config.checkpoint
        takes_the_latest = settings.enable_checkpoint and settings.load_step < 0
        if takes_the_latest and not folder.is_relative_to(work.folder.resolve()) and CheckpointFolder(folder).steps():
            raise UsageError(
                f"{work.test.origin}: it would resume from an old checkpoint in {folder}; "
                "remove that, or name its step in checkpoint.load_step"
            )


def _one_at_a_time(listener: Listener) -> Listener:
    lock = threading.Lock()

    def tell(event: Event) -> None:
        with lock:
            listener(event)

    return tell
