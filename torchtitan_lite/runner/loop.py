"""Takes each test of a run through execute, judge and tidy, and retries failures."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchtitan_lite.checks.user_checks import run_user_checks
from torchtitan_lite.core import folders
from torchtitan_lite.core.errors import DamagedEvidence, describe_own_error
from torchtitan_lite.core.file_access import Access
from torchtitan_lite.core.manifest import UserCheckOutcomes, save
from torchtitan_lite.evidence.load import Evidence, read_evidence
from torchtitan_lite.results.model import FAILURES, TestResult
from torchtitan_lite.results.output_folder import OwnedFolder
from torchtitan_lite.runner.execute import Executed, Executor, RunContext
from torchtitan_lite.runner.judge import RepeatsNeeded, Verdict, judge
from torchtitan_lite.runner.plan import PlannedTest, plan_repeat
from torchtitan_lite.runner.reuse import PassCache, forget_pass
from torchtitan_lite.runner.store import ResultStore, without_secrets
from torchtitan_lite.runner.tidy import discard_changes, tidy

# An import is worth preloading when its CPU time in a run exceeds both.
_SLOW_IMPORT_SECONDS = 2.0
_SLOW_IMPORT_SECONDS_PER_RANK = 0.05


def run_tests(
    tests: Sequence[PlannedTest],
    cached: Mapping[PlannedTest, TestResult],
    context: RunContext,
    store: ResultStore,
    pass_cache: PassCache,
) -> None:
    queue = _JudgingQueue(tests)
    import_times = _ImportTimes()
    with Executor(context, tests) as executor:
        for test, stored in cached.items():
            if queue.is_needed(test):
                queue.verdicts[test.relative_folder] = _cached_verdict(context.options.out, test, stored)
        for ended in executor:
            for note in ended.notes:
                store.warn(note)
            if ended.holds_gpus:
                store.warn(f"the run stops, because processes of {ended.test.name} cannot be killed and hold its GPUs")
            queue.add(ended)
            while executed := queue.next_ready():
                test = executed.test
                accesses = list(executed.accesses)
                try:
                    verdict = _judge(executed, queue, context, store, accesses)
                except RepeatsNeeded as needed:
                    for repeat in queue.wait_for_repeats(executed, needed):
                        executor.add(repeat)
                    continue
                import_times.add(test, verdict)
                retry = _should_retry(test, verdict, queue.verdicts, context)
                result, retry = _tidy(executed, verdict, retry, context, pass_cache, accesses)
                if retry:
                    test.retries_used += 1
                    executor.add(test)
                    continue
                queue.settle(test, verdict)
                store.add(test, result)
                if context.options.fail_fast and test.is_selected and result.status in FAILURES:
                    store.warn(f"--fail-fast stopped the run after {test.name}")
                    context.cancel.set()
    slow_imports = import_times.worth_preloading()
    if slow_imports and len(tests) > 1:
        key = f"preload = {json.dumps(slow_imports)}"
        store.warn(f"ranks spent seconds importing modules; to import them once for all tests, add {key} to [suite]")


class _ImportTimes:
    """The CPU time that a run's ranks spent importing modules that were not preloaded."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._ranks = 0

    def add(self, test: PlannedTest, verdict: Verdict) -> None:
        for job in verdict.evidence.jobs if verdict.evidence else ():
            self._ranks += len(job.outcome.exit_codes)
            for name in job.outcome.import_seconds.keys() - test.definition.preload:
                self._seconds[name] += job.outcome.import_seconds[name]

    def worth_preloading(self) -> list[str]:
        slow = max(_SLOW_IMPORT_SECONDS, _SLOW_IMPORT_SECONDS_PER_RANK * self._ranks)
        return sorted(name for name, seconds in self._seconds.items() if seconds > slow)


class _JudgingQueue:
    """Holds each executed test back until its references, and the repeats that its checks need, have their verdicts."""

    def __init__(self, tests: Sequence[PlannedTest]) -> None:
        self._unjudged_dependents = Counter(one for test in tests for one in test.references.values())
        self.verdicts: dict[str, Verdict] = {}
        """By folder."""
        self._waiting: dict[PlannedTest, Executed] = {}
        self._ready: deque[Executed] = deque()
        self._repeats: dict[str, PlannedTest] = {}
        """By folder."""
        self._needed: dict[PlannedTest, list[PlannedTest]] = defaultdict(list)
        """The repeats that each test has asked for."""

    def is_needed(self, reference: PlannedTest) -> bool:
        return self._unjudged_dependents[reference] > 0

    def add(self, executed: Executed) -> None:
        self._waiting[executed.test] = executed
        self._release(executed.test)

    def wait_for_repeats(self, executed: Executed, needed: RepeatsNeeded) -> list[PlannedTest]:
        """Returns those that no other test has asked for yet."""
        test, new = executed.test, []
        sources = [(one, self.verdicts[one.relative_folder].evidence) for one in test.references.values()]
        for source, evidence in [(test, needed.evidence), *sources]:
            for kind, folder in evidence.manifest.repeats.items() if evidence else ():
                if evidence and folder in needed.folders:
                    if folder not in self._repeats:
                        new.append(self._repeats.setdefault(folder, plan_repeat(source, evidence, kind)))
                    self._repeats[folder].dependents.append(test)
                    self._needed[test].append(self._repeats[folder])
        self._waiting[test] = executed
        return new

    def next_ready(self) -> Executed | None:
        return self._ready.popleft() if self._ready else None

    def settle(self, test: PlannedTest, verdict: Verdict) -> None:
        self.verdicts[test.relative_folder] = verdict
        self._unjudged_dependents.subtract(test.references.values())
        # Evidence is large, so it is dropped once no test is left to compare with it.
        for one in (test, *test.references.values()):
            if one.relative_folder in self.verdicts and not self.is_needed(one):
                self.verdicts[one.relative_folder] = replace(self.verdicts[one.relative_folder], evidence=None)
        for dependent in test.dependents:
            self._release(dependent)

    def _release(self, test: PlannedTest) -> None:
        """A test whose jobs did not finish needs no reference. One whose reference was interrupted stays unjudged."""
        verdicts = [self.verdicts.get(one.relative_folder) for one in (*test.references.values(), *self._needed[test])]
        can_compare = all(verdict and verdict.result.status != "interrupted" for verdict in verdicts)
        if test in self._waiting and (can_compare or not self._waiting[test].finished):
            self._ready.append(self._waiting.pop(test))


def _cached_verdict(out: Path, test: PlannedTest, stored: TestResult) -> Verdict:
    try:
        return Verdict(stored, read_evidence(out, test.relative_folder))
    except DamagedEvidence as error:
        forget_pass(test.folder)
        return Verdict(stored.model_copy(update={"status": "failed", "reason": str(error)}))


def _judge(
    executed: Executed, queue: _JudgingQueue, context: RunContext, store: ResultStore, accesses: list[Access]
) -> Verdict:
    """Adds to `accesses` what the suite's own checks read and write."""
    test = executed.test
    if executed.error:
        return Verdict(store.failure(test, executed.error))
    try:
        out, user_checks = context.options.out, partial(_run_user_checks, executed, accesses)
        return judge(out, test.relative_folder, queue.verdicts, user_checks, repeats_done=queue.verdicts)
    except RepeatsNeeded:
        raise
    except DamagedEvidence as error:
        return Verdict(store.failure(test, str(error)))
    except Exception as error:  # A fault of ours in one verdict must not cost the others.
        return Verdict(store.failure(test, describe_own_error("check", error)))


def _run_user_checks(
    executed: Executed, accesses: list[Access], evidence: Evidence, result: TestResult
) -> UserCheckOutcomes:
    definition = executed.test.definition
    isolation = executed.isolation if evidence.jobs[-1].outcome.has_private_files else None
    called, seen = run_user_checks(definition.checks, str(definition.cwd), result, isolation)
    accesses += seen
    outcomes = without_secrets(UserCheckOutcomes(by_function=called), definition)
    save(outcomes, evidence.folder / folders.USER_CHECKS)
    return outcomes


def _should_retry(test: PlannedTest, verdict: Verdict, verdicts: dict[str, Verdict], context: RunContext) -> bool:
    references = filter(None, (verdicts.get(reference.relative_folder) for reference in test.references.values()))
    has_failed_reference = any(reference.result.status in (*FAILURES, "xfailed") for reference in references)
    can_pass = not has_failed_reference and not verdict.passed_despite_xfail and not context.cancel.is_set()
    return verdict.result.status in FAILURES and can_pass and test.retries_used < context.options.retries


def _tidy(
    executed: Executed,
    verdict: Verdict,
    retry: bool,
    context: RunContext,
    pass_cache: PassCache,
    accesses: list[Access],
) -> tuple[TestResult, bool]:
    """The result as it is stored, with the sizes of what stays, and whether the folder is ready for a retry."""
    test = executed.test
    result = without_secrets(verdict.result, test.definition)
    folder = OwnedFolder(context.options.out, test.relative_folder)
    if not (folder.path / folders.OWNERSHIP).exists():  # The runner failed before it could move its files in.
        return result, False
    try:
        if executed.isolation:
            keeps_files = result.status not in ("passed", "flaky") or context.options.keep == "all"
            discard_changes(folder, executed.isolation, keeps_files)
        if verdict.evidence:
            sizes = tidy(folder, verdict.evidence.manifest, result.status)
            result = result.model_copy(update={"artifact_bytes": sizes})
        if retry:
            folder.keep_attempt(test.retries_used + 1)
        else:
            if result.status == "passed" and not test.source:
                pass_cache.store(test, result, accesses, folder.users_files())
            folder.end(folder.written_by(accesses))
    except OSError as error:
        warning = f"its folder could not be tidied: {error.strerror}"
        return result.model_copy(update={"warnings": [*result.warnings, warning]}), False
    return result, retry
