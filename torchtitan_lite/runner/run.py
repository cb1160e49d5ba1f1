"""Runs a selection of tests into an output folder: plan, then for each test execute, judge and tidy."""

import json
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.analysis.evidence import Evidence
from torchtitan_lite.checks.user_checks import call_user_check
from torchtitan_lite.core import folders
from torchtitan_lite.core.errors import DamagedEvidence, describe_own_error
from torchtitan_lite.core.manifest import UserCheckOutcomes, save
from torchtitan_lite.launch.compile_cache import CompileCache
from torchtitan_lite.launch.job import Launcher
from torchtitan_lite.launch.launchers import open_launcher
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.results import output_folder
from torchtitan_lite.results.earlier_failures import keep_earlier_failures
from torchtitan_lite.results.events import Event, Listener, Notice, RunFinished, RunStarted, TestJudged
from torchtitan_lite.results.model import FAILURES, RunResult, TestResult
from torchtitan_lite.runner.execute import Executed, Executor, RunContext
from torchtitan_lite.runner.judge import Verdict, judge
from torchtitan_lite.runner.machine import choose_devices, describe_environment, find_gpus
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import PlannedTest, plan_tests, refuse_what_cannot_run
from torchtitan_lite.runner.store import ResultStore, without_secrets
from torchtitan_lite.runner.tidy import tidy
from torchtitan_lite.suite.model import Selection

_PROBE_PRELOAD = "torchtitan_lite.probe.steps"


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
        tests = plan_tests(selection, out, devices.kind, devices.most_gpus)
        refuse_what_cannot_run(tests, options)
        self._cancel = threading.Event()
        if self.interrupted:
            self._cancel.set()
        launcher = self._open_launcher(tests) if tests else None
        listener = _one_event_at_a_time(listener)
        store = self._begin(selection, tests, listener)
        try:
            if launcher:
                context = RunContext(options, devices, launcher, self._cache, listener, self._cancel, store.started)
                _run_tests(tests, context, store)
        finally:
            store.save()
            for warning in write_reports(store.result, out):
                store.warn(warning)
        listener(RunFinished(out, store.result))
        return store.result

    def _open_launcher(self, tests: Sequence[PlannedTest]) -> Launcher:
        if self._launcher is None:
            self._resources.enter_context(self._cache)
            modules = dict.fromkeys(name for test in tests for name in adapter_for(test.definition).preload)
            options = self._options
            self._launcher = open_launcher(options.launcher, [_PROBE_PRELOAD, *modules], self._cache.env, options.slurm)
            self._resources.enter_context(closing(self._launcher))
        return self._launcher

    def _begin(self, selection: Selection, tests: Sequence[PlannedTest], listener: Listener) -> ResultStore:
        """Announce the run, and store every test as skipped or not yet run."""
        devices = self._devices
        environment = describe_environment(devices, selection.tests[0].cwd if selection.tests else Path.cwd())
        store = ResultStore(self._options, selection, tests, devices.kind, environment, listener)
        listener(RunStarted(self._options.out, devices.kind, len(selection.tests)))
        if devices.notice:
            listener(Notice(devices.notice))
        for warning in self._cache.warnings:
            store.warn(warning)
        try:
            keep_earlier_failures(self._options.out, selection.left_out)
        except OSError as error:
            store.warn(f"the failures of earlier runs could not be kept for the page: {error.strerror}")
        for result in store.result.tests:
            if result.status == "skipped":
                listener(TestJudged(result))
        store.save()
        return store


def _run_tests(tests: Sequence[PlannedTest], context: RunContext, store: ResultStore) -> None:
    queue = _JudgingQueue()
    slow_imports: set[str] = set()
    with Executor(context, tests) as executor:
        for ended in executor:
            if ended.holds_gpus:
                store.warn(f"the run stops, because processes of {ended.test.name} cannot be killed and hold its GPUs")
            queue.add(ended)
            while executed := queue.next_ready():
                test = executed.test
                verdict = _judge(executed, queue.verdicts, context, store)
                for job in verdict.evidence.jobs if verdict.evidence else ():
                    slow_imports.update(set(job.outcome.slow_imports) - set(test.definition.preload))
                retry = _should_retry(test, verdict, queue.verdicts, context)
                result, retry = _tidy(test, verdict, retry)
                if retry:
                    executor.retry(test)
                    continue
                queue.settle(test, verdict)
                store.add(test, result)
                if context.options.fail_fast and test.is_selected and result.status in FAILURES:
                    store.warn(f"--fail-fast stopped the run after {test.name}")
                    context.cancel.set()
    if slow_imports and len(tests) > 1:
        key = f"preload = {json.dumps(sorted(slow_imports))}"
        store.warn(f"ranks spent seconds importing modules; to import them once for all tests, add {key} to [suite]")


class _JudgingQueue:
    """Holds each executed test back until its references have their verdicts."""

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict] = {}
        """By folder."""
        self._waiting: dict[PlannedTest, Executed] = {}
        self._ready: list[Executed] = []

    def add(self, executed: Executed) -> None:
        self._waiting[executed.test] = executed
        self._release(executed.test)

    def next_ready(self) -> Executed | None:
        return self._ready.pop(0) if self._ready else None

    def settle(self, test: PlannedTest, verdict: Verdict) -> None:
        self.verdicts[test.relative_folder] = verdict
        # Evidence is large, so it is dropped once no test is left to compare with it.
        for one in (test, *test.references.values()):
            if one.relative_folder in self.verdicts and all(d.relative_folder in self.verdicts for d in one.dependents):
                self.verdicts[one.relative_folder] = replace(self.verdicts[one.relative_folder], evidence=None)
        for dependent in test.dependents:
            self._release(dependent)

    def _release(self, test: PlannedTest) -> None:
        """A test whose jobs did not finish needs no reference. One whose reference was interrupted stays unjudged."""
        verdicts = [self.verdicts.get(reference.relative_folder) for reference in test.references.values()]
        can_compare = all(verdict and verdict.result.status != "interrupted" for verdict in verdicts)
        if test in self._waiting and (can_compare or not self._waiting[test].finished):
            self._ready.append(self._waiting.pop(test))


def _judge(executed: Executed, verdicts: dict[str, Verdict], context: RunContext, store: ResultStore) -> Verdict:
    test = executed.test
    if executed.error:
        return Verdict(store.failure(test, executed.error))
    try:
        return judge(context.options.out, test.relative_folder, verdicts, partial(_run_user_checks, test))
    except DamagedEvidence as error:
        return Verdict(store.failure(test, str(error)))
    except Exception as error:  # A fault of ours in one verdict must not cost the others.
        return Verdict(store.failure(test, describe_own_error("check", error)))


def _run_user_checks(test: PlannedTest, evidence: Evidence, result: TestResult) -> UserCheckOutcomes:
    definition = test.definition
    called = {function: call_user_check(function, str(definition.cwd), result) for function in definition.checks}
    outcomes = without_secrets(UserCheckOutcomes(by_function=called), definition)
    save(outcomes, evidence.folder / folders.USER_CHECKS)
    return outcomes


def _should_retry(test: PlannedTest, verdict: Verdict, verdicts: dict[str, Verdict], context: RunContext) -> bool:
    references = filter(None, (verdicts.get(reference.relative_folder) for reference in test.references.values()))
    has_failed_reference = any(reference.result.status in (*FAILURES, "xfailed") for reference in references)
    can_pass = not has_failed_reference and not verdict.passed_despite_xfail and not context.cancel.is_set()
    return verdict.result.status in FAILURES and can_pass and test.retries < context.options.retries


def _tidy(test: PlannedTest, verdict: Verdict, retry: bool) -> tuple[TestResult, bool]:
    """The result with the sizes of what stays, and whether the folder is ready for a retry."""
    result = verdict.result
    try:
        if verdict.evidence:
            sizes = tidy(test.folder, verdict.evidence.manifest, result.status)
            result = result.model_copy(update={"artifact_bytes": sizes})
        if retry:
            output_folder.set_aside(test.folder, test.retries + 1)
        else:
            output_folder.end(test.folder)
    except OSError as error:
        warning = f"its folder could not be tidied: {error.strerror}"
        return result.model_copy(update={"warnings": [*result.warnings, warning]}), False
    return result, retry


def _one_event_at_a_time(listener: Listener) -> Listener:
    lock = threading.Lock()

    def locked(event: Event) -> None:
        with lock:
            listener(event)

    return locked
