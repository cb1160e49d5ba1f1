"""The loop of a run: starts work as devices come free, and judges it while the next runs."""

import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from torchtitan_lite.launch.compile_cache import CompileCache
from torchtitan_lite.launch.job import JobControl, Launcher
from torchtitan_lite.launch.scheduler import Scheduler
from torchtitan_lite.results import output_folder
from torchtitan_lite.results.events import Listener, RankOutput, WorkEnded, WorkProgressed, WorkStarted
from torchtitan_lite.results.model import FAILURES, Attempt, TestResult
from torchtitan_lite.runner.describe import blank_result
from torchtitan_lite.runner.jobs import Execution, build_jobs, run_jobs
from torchtitan_lite.runner.judge import Judge, Judged
from torchtitan_lite.runner.ledger import Ledger
from torchtitan_lite.runner.machine import Devices, default_jobs
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.order import priorities
from torchtitan_lite.runner.plan import Work


@dataclass(frozen=True)
class Equipment:
    options: RunOptions
    devices: Devices
    launcher: Launcher
    cache: CompileCache
    cancel: threading.Event


class Dispatcher:
    """Only the thread in `run` touches the state. Other threads hand it their results through the inbox."""

    def __init__(self, equipment: Equipment, ledger: Ledger, listener: Listener) -> None:
        self._equipment = equipment
        self._options = options = equipment.options
        self._ledger = ledger
        self._listener = listener
        self._judge = Judge(options, equipment.devices.kind)
        jobs = options.jobs or default_jobs(options, equipment.devices)
        self._scheduler: Scheduler[Work] = Scheduler(equipment.devices.pool, jobs)
        self._runners = ThreadPoolExecutor(jobs, "titan-job")
        self._judges = ThreadPoolExecutor(1, "titan-judge")
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._outstanding = 0
        self._priorities: dict[Work, float] = {}
        self._awaiting: dict[Work, Execution] = {}
        self._verdicts: dict[Work, Judged] = {}
        self._attempts: dict[Work, list[Attempt]] = defaultdict(list)

    def run(self, works: Sequence[Work]) -> None:
        self._priorities = priorities(works)
        for work in works:
            self._scheduler.add(work, work.test.ngpu, self._priorities[work])
        with self._runners, self._judges:
            try:
                while self._start_work():
                    self._inbox.get()()
                    self._outstanding -= 1
            except BaseException:
                self._equipment.cancel.set()
                raise

    def _start_work(self) -> bool:
        """Whether anything is still under way."""
        for work, gpus in [] if self._equipment.cancel.is_set() else self._scheduler.take():
            self._listener(WorkStarted(work.test.name, work.test.ngpu, not work.is_selected))
            self._outstanding += 1
            self._runners.submit(self._execute, work, gpus, bool(self._attempts[work]))
        return self._outstanding > 0

    def _execute(self, work: Work, gpus: Sequence[str], is_retry: bool) -> None:
        equipment, name = self._equipment, work.test.name
        execution = Execution(self._ledger.elapsed)
        control = JobControl(
            cancel=equipment.cancel,
            on_progress=lambda phase, step: self._listener(WorkProgressed(name, phase, step)),
            on_output=(lambda rank, line: self._listener(RankOutput(name, rank, line)))
            if self._options.verbose
            else None,
        )
        try:
            if not is_retry:
                output_folder.begin(work.folder)
            jobs = build_jobs(work, self._options, equipment.devices, gpus)
            run_jobs(work, jobs, equipment.launcher, equipment.cache, control, execution)
        except Exception as error:  # One test's trouble, such as a full disk, must not stop the rest.
            execution.error = _explain("run", error)
        finally:
            # It may have waited first, for the warm server or in a queue.
            execution.started = max(execution.started, self._ledger.elapsed - execution.seconds)
            self._inbox.put(partial(self._executed, work, execution))

    def _executed(self, work: Work, execution: Execution) -> None:
        if self._equipment.devices.pool and any(outcome.unkillable for outcome in execution.outcomes):
            self._ledger.warn(
                f"the run stops, because processes of {work.test.name} cannot be killed and hold its GPUs"
            )
            self._equipment.cancel.set()
        self._scheduler.release(work)
        self._listener(WorkEnded(work.test.name))
        self._awaiting[work] = execution
        self._judge_if_ready(work)

    def _judge_if_ready(self, work: Work) -> None:
        if work not in self._awaiting:
            return
        needs = {needed: self._verdicts[needed] for needed in work.needs if needed in self._verdicts}
        comparable = [judged for judged in needs.values() if judged.result.status != "interrupted"]
        if len(comparable) == len(work.needs) or not self._awaiting[work].finished:
            self._outstanding += 1
            self._judges.submit(self._assess, work, self._awaiting.pop(work), needs)

    def _assess(self, work: Work, execution: Execution, needs: dict[Work, Judged]) -> None:
        result = blank_result(work.test, work.runs, self._options.rerun)
        result.folder, result._output_dir = work.relative_folder, work.folder
        result.started, result.seconds, result.jobs = execution.started, execution.seconds, execution.jobs
        judged = Judged(result, is_own_fault=False)
        try:
            judged = self._judge.judge(work, execution, result, needs)
        except Exception as error:
            result.status, result.reason = "failed", execution.error or _explain("check", error)
        finally:
            self._inbox.put(partial(self._assessed, work, judged))

    def _assessed(self, work: Work, judged: Judged) -> None:
        result = judged.result
        try:
            if self._deserves_retry(work, judged):
                return self._retry(work, result)
            output_folder.end(work.folder)
        except OSError as error:
            result.warnings.append(f"its folder could not be tidied: {error.strerror}")
        result.attempts = self._attempts[work]
        _settle_status(work, judged)
        self._verdicts[work] = judged
        self._ledger.enter(work, result)
        if self._options.fail_fast and work.is_selected and result.status in FAILURES:
            self._ledger.warn(f"--fail-fast stopped the run after {result.name}")
            self._equipment.cancel.set()
        for needed in work.needs:
            if needed in self._verdicts and all(dependent in self._verdicts for dependent in needed.dependents):
                self._verdicts[needed].training = None
        for dependent in work.dependents:
            self._judge_if_ready(dependent)

    def _deserves_retry(self, work: Work, judged: Judged) -> bool:
        if judged.result.status not in FAILURES or self._equipment.cancel.is_set():
            return False
        expected = work.test.xfail and judged.is_own_fault
        hopeless = any(
            self._verdicts[n].result.status in (*FAILURES, "xfailed") for n in work.needs if n in self._verdicts
        )
        return not expected and not hopeless and len(self._attempts[work]) < self._options.retries

    def _retry(self, work: Work, result: TestResult) -> None:
        attempts = self._attempts[work]
        kept = output_folder.set_aside(work.folder, len(attempts) + 1).relative_to(work.folder)
        folder = f"{work.relative_folder}/{kept.as_posix()}"
        attempts.append(Attempt(status=result.status, reason=result.reason, seconds=result.seconds, folder=folder))
        self._scheduler.add(work, work.test.ngpu, self._priorities[work])


def _settle_status(work: Work, judged: Judged) -> None:
    result, xfail = judged.result, work.test.xfail
    if xfail and result.status == "passed":
        result.status, result.reason = "failed", f"it passed, but is marked xfail: {xfail}"
    elif xfail and result.status in FAILURES and judged.is_own_fault:
        result.status, result.reason = "xfailed", f"{xfail}; it failed with: {result.reason}"
    elif result.attempts and result.status == "passed":
        first = result.attempts[0].reason
        result.status, result.reason = "flaky", f"it passed at attempt {len(result.attempts) + 1}, after: {first}"


def _explain(verb: str, error: Exception) -> str:
    if isinstance(error, OSError):
        return f"the runner could not {verb} it: {error}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"the runner could not {verb} it: {type(error).__name__}: {error} ({place.filename}:{place.lineno})"
