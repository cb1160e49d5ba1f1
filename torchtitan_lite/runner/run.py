"""Runs a selection of tests into an output folder: plan, then for each test execute, judge and tidy."""

import functools
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.file_access import Access
from torchtitan_lite.core.text import plural
from torchtitan_lite.launch.compile_cache import CompileCache
from torchtitan_lite.launch.environment import FIXED_HASH_SEEDS
from torchtitan_lite.launch.job import Launcher
from torchtitan_lite.launch.launchers import open_launcher
from torchtitan_lite.launch.simulated import device_library
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.results import output_folder
from torchtitan_lite.results.earlier_failures import keep_earlier_failures
from torchtitan_lite.results.events import Event, Listener, Notice, RunFinished, RunStarted, TestJudged
from torchtitan_lite.results.model import RunResult
from torchtitan_lite.runner.against.checkout import checkouts_folder
from torchtitan_lite.runner.against.sides import Sides
from torchtitan_lite.runner.inputs import Disk
from torchtitan_lite.runner.machine import describe_environment, find_devices
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import PlannedTest, plan_tests, refuse_what_cannot_run
from torchtitan_lite.runner.reuse import PassCache, is_old_side
from torchtitan_lite.runner.store import NOT_RUN, ResultStore
from torchtitan_lite.runner.variables import FillingLauncher, filled_texts
from torchtitan_lite.suite.model import Selection


class Runner:
    """A context manager. One warm server serves every call of `run`, and starts with the first."""

    def __init__(self, options: RunOptions) -> None:
        self._options = replace(options, out=options.out.absolute())
        self._devices = find_devices(options)
        self._cache = CompileCache(options.compile_cache_dir, options.compile_cache, options.compile_cache_mb)
        self._resources = ExitStack()
        self._launcher: Launcher | None = None
        self._launcher_resources = ExitStack()
        self._disk = Disk(self._options.out)
        self._derived_folders: set[str] = set()
        """A later call of `run` reuses these references while their inputs are the same, as a search's trials need."""
        self._cancel = threading.Event()
        self.interrupted = False

    def __enter__(self) -> "Runner":
        self._resources.enter_context(output_folder.hold_output_folder(self._options.out))
        if self._options.against:
            self._resources.callback(output_folder.remove_tree, checkouts_folder(self._options.out))
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            self._launcher_resources.close()

    def interrupt(self) -> None:
        """Stop the ranks. `run` then writes its reports and returns. Safe in a signal handler."""
        self.interrupted = True
        self._cancel.set()

    def run(
        self, selection: Selection, listener: Listener = lambda event: None, sides: Sides | None = None
    ) -> RunResult:
        """`sides` replaces those that the options ask for."""
        options, devices, out = self._options, self._devices, self._options.out
        sides = sides or (Sides.of(options.against, selection, out) if options.against else None)
        tests = plan_tests(sides.new_selection(selection) if sides else selection, out, devices.kind, devices.most_gpus)
        if sides:
            sides.add_to_plan(tests, selection, out)
        refuse_what_cannot_run(tests, options)
        for test in tests:
            filled_texts(test.definition, test.definition.all_args)  # Refuses a variable that is not set.
        self._cancel = threading.Event()
        if self.interrupted:
            self._cancel.set()
        environment = describe_environment(devices, selection.tests[0].cwd if selection.tests else Path.cwd())
        # A test's definition is compared by itself, so an edit to one entry does not run the others.
        suites = {test.suite_file for test in (*selection.tests, *selection.references.values()) if test.suite_file}
        pass_cache = PassCache(options, environment, self._disk, [*suites, self._cache.folder])
        again = (test for test in tests if test.role == "derived" and test.relative_folder in self._derived_folders)
        cached = pass_cache.find([*(test for test in tests if options.changed or is_old_side(test)), *again])
        self._derived_folders |= {test.relative_folder for test in tests if test.role == "derived"}
        to_run = [test for test in tests if test not in cached]
        listener = _one_event_at_a_time(listener)
        references = [reference for test in to_run for reference in test.references.values()]
        _build_simulated_gpus([*to_run, *references], listener)  # A cached reference may have to be repeated.
        launcher = self._open_launcher(to_run) if to_run else None
        store = ResultStore(options, selection, tests, devices.kind, environment, listener)
        store.result.against = sides.description if sides else None
        self._begin(selection, tests, store, listener)
        for notice in sides.notices if sides else ():
            listener(Notice(notice))
        try:
            for test, stored in cached.items():
                store.add_cached(test, stored)
            if reused := sum(map(is_old_side, cached)):
                listener(Notice(f"The old side of {plural(reused, 'test')} is cached."))
            for test, reason in pass_cache.reasons.items():
                listener(Notice(f"{test.name} runs again: {reason}"))
            if launcher:
                write_reports(_in_progress(store.result), out)
                # These import numpy and every check, which a run of only reused passes should not wait for.
                from torchtitan_lite.runner.execute import RunContext
                from torchtitan_lite.runner.loop import run_tests

                pass_cache.read_projects(to_run)
                context = RunContext(options, devices, launcher, self._cache, listener, self._cancel, store.started)
                run_tests(to_run, cached, replace(context, on_accesses=self._on_accesses), store, pass_cache)
        finally:
            output_folder.remove_empty_staging(out)
            store.result.require_a_comparison()
            pass_cache.settle_old_sides(cached, store.result)
            store.save()
            for warning in write_reports(store.result, out):
                store.warn(warning)
            pass_cache.doubt_if_edited()
        listener(RunFinished(out, store.result))
        return store.result

    def _on_accesses(self, test: PlannedTest, accesses: Sequence[Access], of_checks: bool) -> None:
        """For `--watch`."""

    def _open_launcher(self, tests: Sequence[PlannedTest]) -> Launcher:
        if self._launcher is None:
            modules = dict.fromkeys(name for test in tests for name in adapter_for(test.definition).preload)
            options, preload = self._options, list(modules)
            libraries = list({test.device_library for test in tests if not test.definition.program.python})
            try:
                self._launcher_resources.enter_context(self._cache)
                env = {**self._cache.env, **({FIXED_HASH_SEEDS: "1"} if options.against else {})}
                self._launcher = FillingLauncher(
                    open_launcher(options.launcher, preload, env, options.slurm, libraries)
                )
            except OSError as error:  # Such as no room for a temporary file.
                raise UsageError(f"cannot start the launcher: {error}") from None
            self._launcher_resources.enter_context(closing(self._launcher))
        return self._launcher

    def _begin(
        self, selection: Selection, tests: Sequence[PlannedTest], store: ResultStore, listener: Listener
    ) -> None:
        """Announce the run, and store every test as skipped or not yet run."""
        devices = self._devices
        listener(RunStarted(self._options.out, devices.kind, len(selection.tests)))
        if devices.notice:
            simulated = {test.device == "simulated" for test in tests if test.device != "cuda"}
            who = "Those of tests with cuda_on_cpu" if False in simulated else "They"
            listener(
                Notice(
                    devices.notice + (f" {who} get simulated GPUs if they ask for one." if True in simulated else "")
                )
            )
        for warning in self._cache.warnings:
            store.warn(warning)
        try:
            keep_earlier_failures(self._options.out, selection.left_out)
        except OSError as error:
            store.warn(f"the failures of earlier runs could not be kept for the page: {error.strerror}")
        store.start()
        output_folder.remove_reports(self._options.out)
        for result in store.result.tests:
            if result.status == "skipped":
                listener(TestJudged(result))


def _build_simulated_gpus(tests: Sequence[PlannedTest], listener: Listener) -> None:
    library = functools.cache(lambda python: device_library(python, lambda note: listener(Notice(note))))
    for test in tests:
        if test.device == "simulated":
            test.device_library = library(test.definition.program.python)


def _in_progress(result: RunResult) -> RunResult:
    """What the reports say if the runner is killed."""
    reason = "the run is still going, or was killed; `titan-test report` on this folder shows the verdicts so far"
    tests = [test.model_copy(update={"reason": reason}) if test.reason == NOT_RUN else test for test in result.tests]
    return result.model_copy(update={"tests": tests})


def _one_event_at_a_time(listener: Listener) -> Listener:
    lock = threading.Lock()

    def locked(event: Event) -> None:
        with lock:
            listener(event)

    return locked
