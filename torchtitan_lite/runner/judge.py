"""Judge: a test's verdict is a function of its folder and its references' verdicts."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any

from torchtitan_lite.adapters import adapter_named
from torchtitan_lite.checks import run_checks
from torchtitan_lite.checks.base import CheckResult
from torchtitan_lite.checks.user_checks import as_results, stored_outcomes
from torchtitan_lite.core import folders
from torchtitan_lite.core.errors import DamagedEvidence
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.manifest import ReferenceLink, Tolerance, UserCheckOutcomes
from torchtitan_lite.core.records import MetricsRecord, UnfollowedRecord
from torchtitan_lite.evidence.load import Evidence, Reference, read_evidence
from torchtitan_lite.evidence.observed import observe
from torchtitan_lite.evidence.places import located
from torchtitan_lite.launch.simulated import needs_real_gpu
from torchtitan_lite.report.claims import could_not_check
from torchtitan_lite.results.model import (
    FAILURES,
    Attempt,
    Diagnosis,
    Finding,
    JobResult,
    Lint,
    Status,
    StoredCheck,
    TestResult,
)
from torchtitan_lite.results.steps import step_ranges

UserChecks = Callable[[Evidence, TestResult], UserCheckOutcomes]
"""Given the result of all other checks, the outcomes of the suite's own."""

_WITHOUT_TRITON = "on simulated GPUs the compiled graphs ran without Triton, so no generated kernel was tested"


@dataclass(frozen=True)
class Verdict:
    result: TestResult
    evidence: Evidence | None = None
    """Kept for the tests that are compared with this one."""
    passed_despite_xfail: bool = False
    missing_repeats: Collection[str] = ()
    """The folders of the repeats that the runner has to run first. Until then the result is not final."""


@dataclass(frozen=True)
class _Status:
    status: Status
    reason: str | None = None
    is_own_fault: bool = True
    """False for a failure of a reference or of the machine, which `xfail` does not excuse."""
    findings: Sequence[Finding] = ()
    """The cause comes first."""


def judge(
    out: Path,
    folder: str,
    references: Mapping[str, Verdict],
    user_checks: UserChecks = stored_outcomes,
    tolerance: Tolerance | None = None,
    can_repeat: bool = False,
) -> Verdict:
    """The verdict of the test in `out / folder`. Raises `DamagedEvidence` when the folder cannot be read.

    `references` has verdicts by folder, and needs those of the test's references if its jobs finished.
    The keys that `tolerance` sets win over the test's own. With `can_repeat`, a repeat that a check lacks, and that
    has no verdict in `references` yet, goes into `missing_repeats`.
    """
    evidence = read_evidence(out, folder)
    manifest = evidence.manifest
    if tolerance:
        manifest.tolerance = manifest.tolerance.model_copy(update=tolerance.model_dump(exclude_none=True))
    if module := adapter_named(manifest.adapter).checks:
        import_module(module)
    links = manifest.references if evidence.finished else []
    linked: dict[str, Reference] = {link.check: _reference(link, references[link.folder]) for link in links}
    found = list(run_checks(replace(evidence, references=linked)))
    results = sorted(_verdict_results(found), key=lambda result: result.is_secondary)
    missing = {one for one in _repeats_needed(results) if one not in references} if can_repeat else ()
    advice = [result for result in found if result.kind != "check" and result.passed is False]
    if manifest.user_checks and evidence.finished and not missing:
        so_far = _build_result(evidence, folder, results, advice, _status_of_attempt(evidence, results))
        results += as_results(manifest, user_checks(evidence, so_far))
    attempts = _failed_attempts(out, folder, references, tolerance)
    last = _status_of_attempt(evidence, results)
    result = _build_result(evidence, folder, results, advice, _final_status(last, manifest.xfail, attempts), attempts)
    return Verdict(result, evidence, bool(manifest.xfail) and last.status == "passed", missing)


def _verdict_results(found: Sequence[CheckResult]) -> Iterator[CheckResult]:
    """The checks' results, and the first of each lint that decides."""
    yield from (result for result in found if result.kind == "check")
    for _, results in groupby((result for result in found if result.kind == "lint"), lambda result: result.name):
        if first := next((result for result in results if result.decides), None):
            yield replace(first, is_secondary=True)


def _repeats_needed(results: Sequence[CheckResult]) -> Iterator[str]:
    """A comparison needs no repeat if the test has surely failed by the step at which it differs."""
    sure = [result for result in results if result.passed is False and not result.waits_for and not result.is_secondary]
    failed_at = min((result.divergence.step for result in sure if result.divergence), default=math.inf)
    for result in results:
        # A lint's experiment may explain a loss that is not finite, or a change. Other failures name their own cause.
        if result.is_secondary and any(one.name not in ("trained", "unchanged") for one in sure):
            continue
        if not result.divergence or result.divergence.step < failed_at:
            yield from result.waits_for


def _reference(link: ReferenceLink, verdict: Verdict) -> Reference:
    is_usable = verdict.result.status in ("passed", "flaky", "inconclusive") and not needs_real_gpu(
        verdict.result.diagnosis
    )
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
    if not evidence.finished:
        return _status_of_unfinished(evidence)
    missing = _missing_evidence(evidence, results)
    # The earliest step is nearest to the cause. A fault that belongs to no step was there from the start.
    failures = [result for result in results if result.passed is False]
    failures.sort(key=lambda one: (one.is_secondary, one.divergence.step if one.divergence else 0))
    if not failures:
        return _because("inconclusive", missing) if missing else _Status("passed", _fake_world_summary(evidence))
    primary = [one for one in failures if not one.is_secondary] or failures
    findings = [_finding(evidence, one, "failure") for one in failures]
    return _because("failed", findings + missing, is_own_fault=not all(one.reference_failed for one in primary))


def _because(status: Status, findings: Sequence[Finding], is_own_fault: bool = True) -> _Status:
    return _Status(status, findings[0].reason, is_own_fault, findings)


def _finding(evidence: Evidence, result: CheckResult, level: str) -> Finding:
    return located(result.as_finding, evidence, result.site).model_copy(update={"check": result.name, "level": level})


def _status_of_unfinished(evidence: Evidence) -> _Status:
    last, diagnosis = evidence.jobs[-1], evidence.diagnosis
    where = f"in job {last.number}: " if last.number > 1 else ""
    if diagnosis is None:
        return _Status("interrupted", f"{where}it was stopped before it ended")
    if last.outcome.ending == "stall" and any(rank.written(UnfollowedRecord) for rank in last.ranks.values()):
        what = f"{where}its progress could not be seen: {evidence.why_unknown}"
        return _because("inconclusive", [Finding(what=what, level="unchecked")])
    finding = located(diagnosis.finding, evidence).model_copy(update={"what": where + diagnosis.summary})
    if needs_real_gpu(diagnosis):
        what = f"it cannot run on simulated GPUs, which is no fault of the script: {finding.what}"
        fix = "turn off what needs a real GPU, or run the test on a machine that has GPUs"
        return _because("inconclusive", [finding.model_copy(update={"what": what, "fix": fix, "level": "unchecked"})])
    is_own_fault = diagnosis.kind != "infrastructure"
    timed_out = is_own_fault and last.outcome.ending in ("stall", "deadline")
    return _because("timeout" if timed_out else "failed", [finding], is_own_fault)


def _missing_evidence(evidence: Evidence, results: Sequence[CheckResult]) -> list[Finding]:
    """The required checks that were not made. Those with one reason share a finding."""
    by_detail: dict[str, list[CheckResult]] = {}
    for result in results:
        if result.passed is None and result.is_required:
            by_detail.setdefault(result.detail, []).append(result)
    findings = [_finding(evidence, same[0], "unchecked") for same in by_detail.values()]
    for finding, same in zip(findings, by_detail.values(), strict=True):
        finding.what = f"{could_not_check([one.name for one in same])}: {finding.what}"
    return findings


def _fake_world_summary(evidence: Evidence) -> str | None:
    if not (ranks := evidence.manifest.fake_world):
        return None
    reports = (report for job in evidence.jobs for report in job.ranks[0].written(MetricsRecord))
    estimates = [peak for report in reports if (peak := report.values.get("estimated_peak_mib"))]
    peak_mib = max(estimates, default=(evidence.peak_memory_mb or 0) * 1e6 / 2**20)
    return f"fake world of {ranks} ranks, nothing was trained; a rank needs about {peak_mib:,.1f} MiB"


def _final_status(last: _Status, xfail: str | None, attempts: Sequence[Attempt]) -> _Status:
    if xfail and last.status == "passed":
        return _Status("failed", f"it passed, but is marked xfail: {xfail}")
    if xfail and last.status in FAILURES and last.is_own_fault:
        return replace(last, status="xfailed", reason=f"{xfail}; it failed with: {last.reason}")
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
    advice: Sequence[CheckResult],
    status: _Status,
    attempts: Sequence[Attempt] = (),
) -> TestResult:
    manifest, diagnosis = evidence.manifest, evidence.diagnosis
    divergences = [result.divergence for result in results if result.passed is False and result.divergence]
    advice = sorted(advice, key=lambda result: result.kind == "lint")
    lints = [
        Lint(id=one.name.removeprefix("lint:"), detail=one.detail, step=one.as_finding.step)
        for one in advice
        if one.kind == "lint"
    ]
    failing = {(one.name, one.detail) for one in results if one.passed is False}
    warning_lints = [one for one in advice if one.kind == "lint" and (one.name, one.detail) not in failing]
    without_triton = [_WITHOUT_TRITON] if evidence.compile and evidence.device == "simulated" else []
    copied: dict[str, Any] = manifest.model_dump(
        include={"name", "ngpu", "description", "tags", "features", "suite_file", "suite_line", "rerun"}
    )
    result = TestResult(
        **copied,
        status=status.status,
        reason=status.reason,
        findings=[*status.findings, *(_finding(evidence, one, "warning") for one in warning_lints)],
        folder=folder,
        device=evidence.device,
        cuda_on_cpu=evidence.device == "simulated" or manifest.cuda_on_cpu,
        fake_world=manifest.fake_world,
        started=evidence.jobs[0].outcome.started,
        seconds=sum(job.outcome.seconds for job in evidence.jobs),
        warnings=list(dict.fromkeys([*evidence.warnings, *without_triton, *(result.detail for result in advice)])),
        lints=lints,
        steps=[step.as_result() for step in evidence.training.steps if not manifest.fake_world],
        checks=[_as_stored(result) for result in results],
        comparisons=[result.comparison for result in results if result.comparison],
        change=next((result.change for result in results if result.change), None),
        divergence=min(divergences, key=lambda divergence: divergence.step, default=None),
        diagnosis=diagnosis and Diagnosis(**diagnosis.model_dump()),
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
