"""Judge: a test's verdict is a function of its folder and its references' verdicts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from torchtitan_lite.adapters import adapter_named
from torchtitan_lite.analysis.evidence import Evidence, Reference, read_evidence
from torchtitan_lite.analysis.observed import observe
from torchtitan_lite.checks import CHECKS
from torchtitan_lite.checks.base import CheckResult, failed, not_checked, passed, run_checks
from torchtitan_lite.checks.checked_gradients import checked_gradients
from torchtitan_lite.checks.dry_run import dry_run
from torchtitan_lite.checks.recording import recording_warnings
from torchtitan_lite.checks.trained import trained, training_warnings
from torchtitan_lite.checks.user_checks import as_results, stored_outcomes
from torchtitan_lite.core import folders
from torchtitan_lite.core.errors import DamagedEvidence
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.manifest import Manifest, ReferenceLink, Tolerance, UserCheckOutcomes, load
from torchtitan_lite.core.records import MetricsRecord
from torchtitan_lite.core.text import name_list
from torchtitan_lite.lints import LintOutcome, run_lints
from torchtitan_lite.results.model import FAILURES, Attempt, JobResult, Lint, Status, StoredCheck, TestResult
from torchtitan_lite.results.steps import step_ranges

UserChecks = Callable[[Evidence, TestResult], UserCheckOutcomes]
"""Given the result of all other checks, the outcomes of the suite's own."""

# These need a long job or a reference. `fail_on = "all"` does not ask for either, but naming the lint does.
_LINTS_FOR_SOME_TESTS = ("memory_growth", "metric_differs")


@dataclass(frozen=True)
class Verdict:
    result: TestResult
    evidence: Evidence | None = None
    """Kept for the tests that are compared with this one."""
    passed_despite_xfail: bool = False


@dataclass(frozen=True)
class _Status:
    status: Status
    reason: str | None = None
    is_own_fault: bool = True
    """False for a failure of a reference or of the machine, which `xfail` does not excuse."""


def judge(
    out: Path,
    folder: str,
    references: Mapping[str, Verdict],
    user_checks: UserChecks = stored_outcomes,
    tolerance: Tolerance | None = None,
) -> Verdict:
    """The verdict of the test in `out / folder`. Raises `DamagedEvidence` when the folder cannot be read.

    `references` has verdicts by folder, and needs those of the test's references if its jobs finished.
    The keys that `tolerance` sets win over the test's own.
    """
    manifest = load(Manifest, out / folder / folders.MANIFEST)
    if tolerance:
        manifest.tolerance = manifest.tolerance.model_copy(update=tolerance.model_dump(exclude_none=True))
    evidence = read_evidence(out / folder, manifest)
    results: list[CheckResult] = []
    lints: list[Lint] = []
    if evidence.finished:
        linked: dict[str, Reference] = {
            link.check: _reference(link, references[link.folder]) for link in manifest.references
        }
        compared = replace(evidence, references=linked)
        general = [dry_run] if manifest.fake_world else CHECKS
        checks = [trained] if manifest.is_derived else [*general, *adapter_named(manifest.adapter).checks()]
        lint_results = [] if manifest.is_derived or manifest.fake_world else list(run_lints(compared))
        lints = [lint for one in lint_results for lint in one.found]
        steps = tuple(step.number for step in evidence.training.steps)
        results = list(run_checks(checks, compared))
        if manifest.expect.checked_gradients and not (manifest.is_derived or manifest.fake_world):
            results.extend(list(checked_gradients(steps, results)))
        results += (_as_check(one, manifest, steps) for one in lint_results if one.is_required)
        results = [replace(one, is_required=False) if _is_allowed(one, manifest) else one for one in results]
        results.sort(key=lambda result: result.is_secondary)
        if manifest.user_checks:
            so_far = _build_result(evidence, folder, results, lints, _status_of_attempt(evidence, results))
            results += as_results(manifest, user_checks(evidence, so_far))
    attempts = _failed_attempts(out, folder, references, tolerance)
    last = _status_of_attempt(evidence, results)
    result = _build_result(evidence, folder, results, lints, _final_status(last, manifest.xfail, attempts), attempts)
    return Verdict(result, evidence, passed_despite_xfail=bool(manifest.xfail) and last.status == "passed")


def _as_check(outcome: LintOutcome, manifest: Manifest, steps: tuple[int, ...]) -> CheckResult:
    name = f"lint:{outcome.id}"
    if outcome.found:
        return replace(failed(name, f"{outcome.id}: {outcome.found[0].detail}"), is_secondary=True)
    result = not_checked(name, outcome.missing) if outcome.missing else replace(passed(name, "not found"), steps=steps)
    is_asked_for = outcome.id in manifest.fail_on or outcome.id not in _LINTS_FOR_SOME_TESTS
    return replace(result, is_required=is_asked_for and manifest.expect.steps != 0)


def _is_allowed(result: CheckResult, manifest: Manifest) -> bool:
    return result.name in manifest.allow_unchecked or "all" in manifest.allow_unchecked


def _reference(link: ReferenceLink, verdict: Verdict) -> Reference:
    is_usable = verdict.result.status in ("passed", "flaky", "inconclusive")
    return Reference(link, verdict.evidence if is_usable else None, verdict.result.reason)


def _failed_attempts(
    out: Path, folder: str, references: Mapping[str, Verdict], tolerance: Tolerance | None
) -> list[Attempt]:
    """Each attempt that was retried is a whole test folder below `attempts`."""
    numbered = (f"{folder}/{folders.ATTEMPTS}/{number}" for number in count(1))
    attempts = []
    for path in takewhile(lambda path: (out / path / folders.MANIFEST).exists(), numbered):
        try:
            result = judge(out, path, references, tolerance=tolerance).result
        except DamagedEvidence as error:
            result = TestResult(name="", status="failed", reason=str(error))
        if result.status in FAILURES:
            attempts.append(Attempt(status=result.status, reason=result.reason, seconds=result.seconds, folder=path))
    return attempts


def _status_of_attempt(evidence: Evidence, results: Sequence[CheckResult]) -> _Status:
    if evidence.finished:
        failures = [result for result in results if result.passed is False]
        if not failures:
            missing = _missing_evidence(results)
            return _Status("inconclusive", missing) if missing else _Status("passed", _dry_run_summary(evidence))
        # The earliest step is nearest to the cause. A fault that belongs to no step was there from the start.
        first = min(failures, key=lambda one: (one.is_secondary, one.divergence.step if one.divergence else 0))
        primary = [one for one in failures if not one.is_secondary] or failures
        return _Status("failed", first.detail, is_own_fault=not all(one.reference_failed for one in primary))
    last, diagnosis = evidence.jobs[-1], evidence.diagnosis
    where = f"in job {last.number}: " if last.number > 1 else ""
    if diagnosis is None:
        return _Status("interrupted", f"{where}it was stopped before it ended")
    is_own_fault = diagnosis.kind != "infrastructure"
    timed_out = is_own_fault and last.outcome.ending in ("stall", "deadline")
    return _Status("timeout" if timed_out else "failed", where + diagnosis.summary, is_own_fault)


def _missing_evidence(results: Sequence[CheckResult]) -> str:
    """The required checks that were not made, grouped by their reason."""
    by_detail: dict[str, list[str]] = {}
    for result in results:
        if result.passed is None and result.is_required:
            by_detail.setdefault(result.detail.removeprefix("not checked: "), []).append(result.name)
    return "; ".join(f"{name_list(names, len(names))} could not be checked: {why}" for why, names in by_detail.items())


def _dry_run_summary(evidence: Evidence) -> str | None:
    if not (ranks := evidence.manifest.fake_world):
        return None
    reports = (report for job in evidence.jobs for report in job.ranks[0].all(MetricsRecord))
    estimates = [peak for report in reports if (peak := report.values.get("estimated_peak_mib"))]
    peak_mib = max(estimates, default=(evidence.peak_memory_mb or 0) * 1e6 / 2**20)
    return f"dry run on {ranks} simulated ranks, nothing was trained; a rank needs about {peak_mib:,.1f} MiB"


def _final_status(last: _Status, xfail: str | None, attempts: Sequence[Attempt]) -> _Status:
    if xfail and last.status == "passed":
        return _Status("failed", f"it passed, but is marked xfail: {xfail}")
    if xfail and last.status in FAILURES and last.is_own_fault:
        return _Status("xfailed", f"{xfail}; it failed with: {last.reason}")
    if attempts and last.status == "passed":
        return _Status("flaky", f"it passed at attempt {len(attempts) + 1}, after: {attempts[0].reason}")
    if attempts and last.status == "inconclusive":
        return replace(last, reason=f"{last.reason}; attempt 1 failed with: {attempts[0].reason}")
    return last


def _as_stored(result: CheckResult) -> StoredCheck:
    return StoredCheck(
        name=result.name,
        passed=result.passed,
        detail=result.detail,
        required=result.is_required,
        steps=step_ranges(result.steps),
        gradient_factor=result.gradient_factor,
    )


def _build_result(
    evidence: Evidence,
    folder: str,
    results: Sequence[CheckResult],
    lints: list[Lint],
    status: _Status,
    attempts: Sequence[Attempt] = (),
) -> TestResult:
    manifest, diagnosis = evidence.manifest, evidence.diagnosis
    divergences = [result.divergence for result in results if result.passed is False and result.divergence]
    warnings = [
        *evidence.warnings,
        *recording_warnings(evidence),
        *(training_warnings(evidence) if evidence.finished else ()),
    ]
    copied: dict[str, Any] = manifest.model_dump(
        include={"name", "ngpu", "description", "tags", "features", "suite_file", "suite_line", "rerun"}
    )
    result = TestResult(
        **copied,
        status=status.status,
        reason=status.reason,
        folder=folder,
        device=evidence.device,
        cuda_on_cpu=manifest.cuda_on_cpu,
        fake_world=manifest.fake_world,
        started=evidence.jobs[0].outcome.started,
        seconds=sum(job.outcome.seconds for job in evidence.jobs),
        warnings=list(dict.fromkeys([*warnings, *(lint.detail for lint in lints)])),
        lints=lints,
        steps=[step.as_result() for step in evidence.training.steps if not manifest.fake_world],
        checks=[_as_stored(result) for result in results],
        comparisons=[result.comparison for result in results if result.comparison],
        divergence=min(divergences, key=lambda divergence: divergence.step, default=None),
        diagnosis=diagnosis,
        culprit_ranks=diagnosis.culprit_ranks if diagnosis else [],
        jobs=[
            JobResult(
                overrides=job.manifest.overrides,
                command=job.manifest.command,
                launcher=job.outcome.launcher,
                seconds=job.outcome.seconds,
                exit_codes=list(job.outcome.exit_codes),
                logs=[JobFolders(Path(folder), job.number).log(rank).as_posix() for rank in range(manifest.ngpu)],
            )
            for job in evidence.jobs
        ],
        attempts=list(attempts),
        observed=observe(evidence),
        compile=evidence.compile,
        cache_waits=evidence.cache_waits,
        profile=evidence.profile,
        peak_memory_mb=evidence.peak_memory_mb,
        collectives_per_step=evidence.collectives_per_step,
        artifact_bytes=evidence.files.sizes,
    )
    result._output_dir = evidence.folder
    return result
