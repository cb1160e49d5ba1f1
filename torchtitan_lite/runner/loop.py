"""Takes each test of a run through execute, judge and tidy, in the order that the plan's graph allows."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from torchtitan_lite.checks.user_checks import run_user_checks
from torchtitan_lite.core import folders
from torchtitan_lite.core.errors import DamagedEvidence, describe_own_error
from torchtitan_lite.core.manifest import UserCheckOutcomes, save
from torchtitan_lite.core.outcome import JobOutcome
from torchtitan_lite.evidence.load import Evidence, read_evidence
from torchtitan_lite.results.model import FAILURES, TestResult
from torchtitan_lite.results.output_folder import OwnedFolder
from torchtitan_lite.runner.cache_misses import repeated_misses
from torchtitan_lite.runner.execute import Executed, Executor, RunContext
from torchtitan_lite.runner.inputs import digest
from torchtitan_lite.runner.judge import Verdict, judge
from torchtitan_lite.runner.plan import PlannedTest, plan_repeat
from torchtitan_lite.runner.reuse import PassCache, definition_digest, forget_pass
from torchtitan_lite.runner.store import ResultStore, without_secrets
from torchtitan_lite.runner.tapes import Tapes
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
    tapes = Tapes(spans_machines=context.options.launcher == "slurm")
    run = _Run(context, store, pass_cache, tapes)
    with closing(tapes), Executor(context, tests) as executor:
        run.load_cached_references(tests, cached)
        for ended in executor:
            run.receive(ended)
            while executed := run.next_to_judge():
                verdict = run.judge(executed)
                if verdict.missing_repeats:
                    executor.add(run.wait_for_repeats(executed, verdict))
                elif run.should_retry(executed.test, verdict):
                    executor.add(run.retry(executed, verdict))
                else:
                    run.record(executed.test, verdict, run.tidy(executed, verdict))
    if len(tests) > 1 and (advice := _preload_advice(run.outcomes)):
        store.warn(advice)


class _Run:
    """The verdicts so far, and the executed tests that wait for their references or repeats."""

    def __init__(self, context: RunContext, store: ResultStore, pass_cache: PassCache, tapes: Tapes) -> None:
        self.outcomes: list[tuple[PlannedTest, JobOutcome]] = []
        self._context = context
        self._out = context.options.out
        self._store = store
        self._pass_cache = pass_cache
        self._tapes = tapes
        self._waiting: list[Executed] = []
        self._verdicts: dict[str, Verdict] = {}
        """By folder, as are the repeats."""
        self._repeats: dict[str, PlannedTest] = {}

    def load_cached_references(self, tests: Sequence[PlannedTest], cached: Mapping[PlannedTest, TestResult]) -> None:
        needed = {reference for test in tests for reference in test.references.values()}
        for test, stored in cached.items():
            try:
                verdict = Verdict(stored, read_evidence(self._out, test.relative_folder) if test in needed else None)
            except DamagedEvidence as error:
                forget_pass(test.folder)
                verdict = Verdict(stored.model_copy(update={"status": "failed", "reason": str(error)}))
            self._verdicts[test.relative_folder] = verdict

    def receive(self, ended: Executed) -> None:
        self._context.on_accesses(ended.test, ended.accesses, False)
        for note in ended.notes:
            self._store.warn(note)
        if ended.holds_gpus:
            name = ended.test.name
            self._store.warn(f"the run stops, because processes of {name} cannot be killed and hold its GPUs")
        self.outcomes += [(ended.test, outcome) for outcome in ended.outcomes]
        self._waiting.append(ended)

    def next_to_judge(self) -> Executed | None:
        """A test whose jobs did not finish waits for nothing. One that waits for an interrupted job stays unjudged."""
        for index, executed in enumerate(self._waiting):
            verdicts = (self._verdicts.get(one.relative_folder) for one in executed.test.waits_for)
            if not executed.finished or all(one and one.result.status != "interrupted" for one in verdicts):
                return self._waiting.pop(index)
        return None

    def judge(self, executed: Executed) -> Verdict:
        test, error = executed.test, executed.error
        if not error:
            user_checks = partial(_run_user_checks, executed, self._context)
            try:
                return judge(self._out, test.relative_folder, self._verdicts, user_checks, can_repeat=True)
            except DamagedEvidence as damage:
                error = str(damage)
            except Exception as fault:  # A fault of ours in one verdict must not cost the others.
                error = describe_own_error("check", fault)
        return Verdict(self._store.failure(test, error))

    def wait_for_repeats(self, executed: Executed, verdict: Verdict) -> list[PlannedTest]:
        """Adds the repeats of the test and of its references to the graph. Returns those that are new."""
        test, new = executed.test, []
        references = [(one, self._verdicts[one.relative_folder].evidence) for one in test.references.values()]
        for source, evidence in [(test, verdict.evidence), *references]:
            for kind, base in evidence.manifest.repeats.items() if evidence else ():
                for folder in sorted(set(verdict.missing_repeats) - self._repeats.keys()):
                    if evidence and f"{folder}.".startswith(f"{base}."):
                        self._repeats[folder] = plan_repeat(source, evidence, kind, folder, self._tapes)
                        new.append(self._repeats[folder])
        test.repeats += [self._repeats[folder] for folder in verdict.missing_repeats]
        self._waiting.append(executed)
        return new

    def should_retry(self, test: PlannedTest, verdict: Verdict) -> bool:
        needed = (one for check, one in test.references.items() if check != "unchanged")
        references = filter(None, (self._verdicts.get(one.relative_folder) for one in needed))
        has_failed_reference = any(reference.result.status in (*FAILURES, "xfailed") for reference in references)
        can_pass = not has_failed_reference and not verdict.passed_despite_xfail and not self._context.cancel.is_set()
        can_retry = test.retries_used < self._context.options.retries and (test.folder / folders.OWNERSHIP).exists()
        is_a_guess = test.controls.is_fed  # The next guess takes its place.
        return verdict.result.status in FAILURES and can_pass and can_retry and not is_a_guess

    def retry(self, executed: Executed, verdict: Verdict) -> list[PlannedTest]:
        """Returns the test for its next attempt. If its folder cannot be cleared, this attempt's verdict stands."""
        test, result = executed.test, self.tidy(executed, verdict)
        try:
            OwnedFolder(self._out, test.relative_folder).keep_attempt(test.retries_used + 1)
        except OSError as error:
            result.warnings = [*result.warnings, f"its folder could not be cleared for a retry: {error.strerror}"]
            self.record(test, verdict, result)
            return []
        test.retries_used += 1
        return [test]

    def tidy(self, executed: Executed, verdict: Verdict) -> TestResult:
        """Returns the result as it is stored, with the sizes of what stays. A pass is stored for `--changed`."""
        test = executed.test
        result = without_secrets(verdict.result, test.definition)
        folder = OwnedFolder(self._out, test.relative_folder)
        if not (folder.path / folders.OWNERSHIP).exists():  # The runner failed before it could move its files in.
            return result
        try:
            if executed.isolation:
                keeps_files = result.status not in ("passed", "flaky") or self._context.options.keep == "all"
                discard_changes(folder, executed.isolation, keeps_files)
            if verdict.evidence:
                result.artifact_bytes = tidy(folder, verdict.evidence.manifest, result.status)
            if test.source:
                self._pass_cache.add_repeat(test, executed.accesses)
            elif self._is_reusable(result):
                self._pass_cache.store(test, result, executed.accesses, folder.users_files())
            folder.end(folder.written_by(executed.accesses))
        except OSError as error:
            result.warnings = [*result.warnings, f"its folder could not be tidied: {error.strerror}"]
        return result

    def _is_reusable(self, result: TestResult) -> bool:
        """Under `--watch`, a run is also cancelled because its jobs may have used outdated code."""
        if self._context.options.watch:
            is_settled = result.status in ("passed", "failed", "inconclusive", "xfailed")
            is_the_machines = result.diagnosis and result.diagnosis.kind in ("infrastructure", "out_of_memory")
            return is_settled and not is_the_machines and not self._context.cancel.is_set()
        return result.status == "passed"

    def record(self, test: PlannedTest, verdict: Verdict, result: TestResult) -> None:
        self._verdicts[test.relative_folder] = verdict
        # Evidence is large, so it is dropped once no test is left to compare with it.
        for one in (test, *test.references.values()):
            if all(other.relative_folder in self._verdicts for other in (one, *one.dependents)):
                self._verdicts[one.relative_folder] = replace(self._verdicts[one.relative_folder], evidence=None)
        self._tapes.remove(test.name)
        self._store.add(test, result)
        if test.is_selected and not test.definition.cold_compile_cache and self._context.options.compile_cache:
            setup = digest(definition_digest(test.definition), test.device, self._store.result.environment.torch)
            for warning in repeated_misses(result, setup, self._context.cache.folder):
                self._store.warn(warning)
        if self._context.options.fail_fast and test.is_selected and result.status in FAILURES:
            self._store.warn(f"--fail-fast stopped the run after {test.name}")
            self._context.cancel.set()


def _run_user_checks(
    executed: Executed, context: RunContext, evidence: Evidence, result: TestResult
) -> UserCheckOutcomes:
    """What the suite's own checks read and write joins the test's accesses."""
    definition = executed.test.definition
    isolation = executed.isolation if evidence.jobs[-1].outcome.has_private_files else None
    called, accesses = run_user_checks(definition.checks, str(definition.cwd), result, isolation)
    executed.accesses.extend(accesses)
    context.on_accesses(executed.test, accesses, True)
    outcomes = without_secrets(UserCheckOutcomes(by_function=called), definition)
    save(outcomes, evidence.folder / folders.USER_CHECKS)
    return outcomes


def _preload_advice(outcomes: Sequence[tuple[PlannedTest, JobOutcome]]) -> str | None:
    seconds: dict[str, float] = defaultdict(float)
    for test, outcome in outcomes:
        for name in () if test.definition.learns_imports else outcome.import_seconds.keys() - test.definition.preload:
            seconds[name] += outcome.import_seconds[name]
    ranks = sum(len(outcome.exit_codes) for _, outcome in outcomes)
    limit = max(_SLOW_IMPORT_SECONDS, _SLOW_IMPORT_SECONDS_PER_RANK * ranks)
    if not (slow := sorted(name for name in seconds if seconds[name] > limit)):
        return None
    key = f"preload = {json.dumps(slow)}"
    return f"ranks spent seconds importing modules; to import them once for all tests, add {key} to [suite]"
