"""From the files of a piece of work to its verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torchtitan_lite.analysis.diagnosis import diagnose
from torchtitan_lite.analysis.observations import observe
from torchtitan_lite.analysis.records import JobRecords, read_job_records
from torchtitan_lite.analysis.traces.files import shrink_traces, write_tlparse_pages
from torchtitan_lite.analysis.training import Training, read_training
from torchtitan_lite.checks.budgets import check_budgets
from torchtitan_lite.checks.checkpoints import check_checkpoints
from torchtitan_lite.checks.features import check_features
from torchtitan_lite.checks.finding import Finding, failed, not_checked
from torchtitan_lite.checks.matches import Reference, check_matches, check_seen_loss
from torchtitan_lite.checks.replicas import check_replicas
from torchtitan_lite.checks.tolerances import EXACT, limits_for
from torchtitan_lite.checks.trained import check_trained, doubts
from torchtitan_lite.checks.user_checks import run_user_checks
from torchtitan_lite.core.folders import CHECKPOINT, JobFolders
from torchtitan_lite.core.records import CollectivesRecord
from torchtitan_lite.results.model import FAILURES, TestResult
from torchtitan_lite.runner import artifacts
from torchtitan_lite.runner.jobs import Execution
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import Work
from torchtitan_lite.trainer.config import idle_options


@dataclass
class Judged:
    result: TestResult
    training: Training | None = None
    """Kept for as long as another test has to be compared with it."""
    is_own_fault: bool = True
    """False when it failed only because a reference or the machine did."""


@dataclass(frozen=True)
class Judge:
    options: RunOptions
    device: str

    def judge(self, work: Work, execution: Execution, result: TestResult, needs: Mapping[Work, Judged]) -> Judged:
        """Fill in `result`. `needs` has the verdicts of the work's references, unless its own jobs failed."""
        test = work.test
        records = [read_job_records(JobFolders(work.folder, run + 1)) for run in range(len(execution.outcomes))]
        training = read_training(records, test.replicas)
        _add_figures(result, work, execution, records, training)
        judged = Judged(result, training if work.dependents else None)
        if execution.finished:
            findings = list(self._findings(work, records, training, result, needs))
            _add_findings(result, findings)
            failures = [finding for finding in findings if finding.check.passed is False]
            broken = {name for name, needed in _references(work) if not _is_usable(needs[needed])}
            judged.is_own_fault = not failures or any(finding.check.name not in broken for finding in failures)
        else:
            _add_job_failure(result, work, execution)
            judged.is_own_fault = result.diagnosis is None or result.diagnosis.kind != "infrastructure"
        artifacts.compress_records(work.folder)
        shrink_traces(work.folder)
        if result.status in FAILURES:
            write_tlparse_pages(work.folder)
        result.artifact_bytes = artifacts.sizes_by_kind(work)
        if execution.finished:
            self._hold_to_the_suite(work, result)
        if result.status == "passed" and self.options.keep != "all" and not test.xfail:
            artifacts.drop_checkpoints(work)
            result.artifact_bytes.pop(CHECKPOINT, None)
        return judged

    def _findings(
        self,
        work: Work,
        records: Sequence[JobRecords],
        training: Training,
        result: TestResult,
        needs: Mapping[Work, Judged],
    ) -> Iterator[Finding]:
        test = work.test
        planned = [run.steps for run in work.runs] or None
        yield check_trained(training, test.ngpu, planned, test.expect.steps)
        if work.is_derived:
            return
        for name, needed in _references(work):
            yield from self._compare(name, work, training, needed, needs[needed])
        if work.why_no_reference:
            yield not_checked("matches", work.why_no_reference)
        if replicas := check_replicas(training):
            yield replicas
        if work.runs:
            yield from check_checkpoints(work.runs, records, training)
            yield from check_features(work.runs, records, training, result.compile, self.device)

    def _compare(self, name: str, work: Work, training: Training, needed: Work, judged: Judged) -> Iterator[Finding]:
        if not _is_usable(judged) or judged.training is None:
            where = f"see {needed.relative_folder}"
            yield failed(name, f"its reference, {needed.label}, failed ({where}): {judged.result.reason}")
            return
        reference = Reference(needed.label, judged.training, needed.relative_folder)
        # The dtype in which gradients travel leaves no mark that the probe could see.
        reduced_in = [run.config.training.mixed_precision_reduce for run in (*work.runs, *needed.runs)]
        limits = limits_for([training.precision, judged.training.precision, *reduced_in], work.test.tolerance)
        exact = name == "resume" and self.device == "cpu"
        yield check_matches(name, training, reference, EXACT if exact else limits, _degrees(work))
        if seen_loss := check_seen_loss(training, reference, limits):
            yield seen_loss

    def _hold_to_the_suite(self, work: Work, result: TestResult) -> None:
        # The size budget is about what a pass leaves behind.
        kept = {kind: size for kind, size in result.artifact_bytes.items() if kind != CHECKPOINT}
        measured = result if self.options.keep == "all" else result.model_copy(update={"artifact_bytes": kept})
        _add_findings(result, [Finding(check) for check in check_budgets(work.test.expect, measured)])
        _add_findings(result, list(run_user_checks(work.test, result)))


def _references(work: Work) -> list[tuple[str, Work]]:
    return [(name, needed) for name, needed in [("resume", work.unbroken), ("matches", work.reference)] if needed]


def _is_usable(judged: Judged) -> bool:
    return judged.result.status in ("passed", "flaky")


def _degrees(work: Work) -> dict[str, int]:
    if not work.runs:
        return {"the number of ranks": work.test.ngpu}
    degrees = work.runs[0].degrees
    return {
        "the data-parallel degree": degrees.dp,
        "the number of microbatches": degrees.microbatches,
        "the number of accumulation steps": degrees.accumulation_steps,
        "the context-parallel degree": degrees.cp,
        "the tensor-parallel degree": degrees.tp,
        "the pipeline degree": degrees.pp,
        "the number of ranks": degrees.world_size,
    }


def _add_figures(
    result: TestResult, work: Work, execution: Execution, records: Sequence[JobRecords], training: Training
) -> None:
    seen = observe(work.folder, records)
    counts = [
        record.count for job in records for rank in job.values() for record in _steady(rank.all(CollectivesRecord))
    ]
    result.status = "passed"
    result.reason = None
    result.steps = [step.as_result() for step in training.steps]
    result.compile, result.cache_waits, result.profile = seen.compile, seen.cache_waits, seen.profile
    result.peak_memory_mb = seen.peak_memory_mb
    result.collectives_per_step = max(counts, default=None)
    warnings = [warning for outcome in execution.outcomes for warning in outcome.warnings]
    warnings += [warning for run in work.runs for warning in idle_options(run.config)]
    warnings += doubts(training, has_a_plan=bool(work.runs)) if execution.finished else []
    result.warnings = list(dict.fromkeys([*warnings, *seen.warnings]))


def _steady(steps: Sequence[CollectivesRecord]) -> Sequence[CollectivesRecord]:
    """A job's first step also holds its set-up."""
    return steps[1:] or steps


def _add_findings(result: TestResult, findings: Sequence[Finding]) -> None:
    result.checks += [finding.check for finding in findings]
    result.comparisons += [finding.comparison for finding in findings if finding.comparison]
    failures = [finding for finding in findings if finding.check.passed is False]
    if failures and result.status == "passed":
        # The earliest step is nearest to the cause. A fault that belongs to no step was there from the start.
        first = min(failures, key=lambda finding: finding.divergence.step if finding.divergence else 0)
        divergences = [finding.divergence for finding in failures if finding.divergence]
        result.status, result.reason = "failed", first.check.detail
        result.divergence = min(divergences, key=lambda divergence: divergence.step, default=None)


def _add_job_failure(result: TestResult, work: Work, execution: Execution) -> None:
    if execution.error:
        result.status, result.reason = "failed", execution.error
        return
    outcome = execution.outcomes[-1]
    diagnosis = result.diagnosis = diagnose(JobFolders(work.folder, len(execution.outcomes)), outcome)
    timed_out = outcome.ending in ("stall", "deadline") and diagnosis and diagnosis.kind != "infrastructure"
    result.status = "interrupted" if diagnosis is None else "timeout" if timed_out else "failed"
    result.reason = diagnosis.summary if diagnosis else "it was stopped before it ended"
    result.culprit_ranks = diagnosis.culprit_ranks if diagnosis else []
    if len(execution.outcomes) > 1:
        result.reason = f"in run {len(execution.outcomes)}: {result.reason}"
