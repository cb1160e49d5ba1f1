"""Everything that a test's folder shows, read once and handed to every check."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torchtitan_lite.core import folders
from torchtitan_lite.core.controls import Repeat
from torchtitan_lite.core.errors import DamagedEvidence, MissingEvidence
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.live import end_of_log
from torchtitan_lite.core.manifest import FileEvidence, JobManifest, Manifest, ReferenceLink, load
from torchtitan_lite.core.outcome import JobOutcome
from torchtitan_lite.core.records import CollectivesRecord, DeviceRecord, MemoryRecord, ProfileRecord, StartRecord
from torchtitan_lite.core.text import plural, rank_list, see
from torchtitan_lite.evidence.batches import JobBatches
from torchtitan_lite.evidence.diagnosis import Diagnosed, diagnose
from torchtitan_lite.evidence.records import JobRecords, R, gpu_requests, read_job_records
from torchtitan_lite.evidence.resumes import follow_rollbacks
from torchtitan_lite.evidence.traces.cache_waits import summarize_cache_waits
from torchtitan_lite.evidence.traces.compile import summarize_compile
from torchtitan_lite.evidence.traces.profile import summarize_profiles
from torchtitan_lite.evidence.training import TrainedStep, Training, read_training
from torchtitan_lite.evidence.unfollowed import why_unfollowed
from torchtitan_lite.results.model import CacheWait, CompileSummary, ProfileSummary

NO_CALLS = "no call of the model with tensor inputs was seen, as when it is called inside a compiled function"


class NotRepeated(MissingEvidence):
    """The runner can get the evidence by running the jobs of `folders`."""

    def __init__(self, why: str, *folders: str, is_pending: bool = False, fix: str | None = None) -> None:
        super().__init__(why, fix)
        self.folders = folders
        self.is_pending = is_pending
        """They have not been tried yet."""


@dataclass(frozen=True)
class JobEvidence:
    number: int
    """From 1."""
    manifest: JobManifest
    outcome: JobOutcome
    ranks: JobRecords
    steps: Sequence[TrainedStep]

    @cached_property
    def batches(self) -> JobBatches:
        return JobBatches(self.ranks)

    def step_in_test(self, step: int) -> int:
        """Records count steps in each job, and results over the whole test."""
        return self.steps[0].number + step - 1

    def require_calls(self) -> None:
        if not any(self.batches.forwards.values()):
            raise MissingEvidence(NO_CALLS)

    def records(self, kind: type[R]) -> dict[int, list[R]]:
        """By rank. Raises unless every rank wrote one, so that no check can pass by looping over nothing."""
        found = {rank: records.all(kind) for rank, records in self.ranks.items()}
        if without := [rank for rank, records in found.items() if not records]:
            raise MissingEvidence(f"{rank_list(without)} wrote no {kind.kind} record")
        return found


@dataclass(frozen=True)
class Reference:
    """A test that another one is compared with."""

    link: ReferenceLink
    evidence: "Evidence | None"
    """None when the reference failed."""
    failure: str | None = None


@dataclass(frozen=True)
class Evidence:
    out: Path
    folder: Path
    manifest: Manifest
    jobs: Sequence[JobEvidence]
    """Those that started. A job that does not finish is the last."""
    training: Training
    diagnosis: Diagnosed | None
    """Why the last job did not finish."""
    files: FileEvidence
    compile: CompileSummary | None
    cache_waits: list[CacheWait]
    profile: ProfileSummary | None
    warnings: list[str]
    references: Mapping[str, Reference] = field(default_factory=dict)
    """By the check that uses each: `matches` or `resume`."""

    @cached_property
    def shared(self) -> dict[str, Any]:
        """Costly results that several checks need, while this evidence is judged once."""
        return {}

    @cached_property
    def _repeats(self) -> dict[str, "Evidence"]:
        return {}

    @property
    def finished(self) -> bool:
        return self.jobs[-1].outcome.finished

    @cached_property
    def why_unknown(self) -> str | None:
        """Why the records do not show what the test trained."""
        if error := self.training.recorder_error:
            return f"torchtitan-lite's probe failed with {error}"
        return (
            None if self.manifest.expect.steps == 0 else why_unfollowed([job.ranks for job in self.jobs], self.training)
        )

    @property
    def trained_jobs(self) -> list[JobEvidence]:
        return [job for job in self.jobs if job.steps]

    @property
    def step_numbers(self) -> tuple[int, ...]:
        return tuple(step.number for step in self.training.steps)

    def repeated(self, kind: Repeat, *variant: str) -> "Evidence":
        """The same jobs under a control. Raises `MissingEvidence` with a reason that follows "its repeat"."""
        if not (folder := self.manifest.repeats.get(kind)):
            raise MissingEvidence("would have written over checkpoints outside the test's folder")
        folder = ".".join([folder, *variant])
        if not (repeat := self._repeats.get(folder)):
            with suppress(DamagedEvidence):
                # An earlier run may have left the folder, so the manifest is read before the records.
                if load(Manifest, self.out / folder / folders.MANIFEST).repeat_of == self.jobs[0].outcome.job_id:
                    repeat = read_evidence(self.out, folder)
        if repeat is None:
            raise NotRepeated("was not run", folder, is_pending=True)
        if repeat.finished:  # Otherwise a retry may yet replace it.
            self._repeats[folder] = repeat
        if kind == "perturbation":
            return repeat  # Each of its experiments stands by itself, and may be why the job did not finish.
        if not repeat.finished:
            why = repeat.diagnosis.summary if repeat.diagnosis else "it was stopped"
            raise NotRepeated(f"did not finish {see(folder)}: {why}", folder)
        if repeat.why_unknown:
            raise MissingEvidence(f"shows nothing: {repeat.why_unknown}")
        for ours, theirs in zip(self.jobs, repeat.jobs, strict=True):
            needed = min(len(ours.steps), self.manifest.replay_steps) if kind == "replay" else len(ours.steps)
            if len(theirs.steps) < needed:
                log = end_of_log(JobFolders(repeat.folder, theirs.number), 0, 400).decode(errors="replace").strip()
                said = f", after printing: {log.splitlines()[-1]}" if log else ""
                took = f"took {plural(len(theirs.steps), 'step')}, and not {needed}"
                raise MissingEvidence(f"{took} {see(folder)}{said}")
        return repeat

    @property
    def device(self) -> str:
        """What the ranks trained on. If they took no step, what they were given, unless it was simulated and unused."""
        ranks = (records for job in self.jobs for records in job.ranks.values())
        types = {kind for records in ranks for record in records.written(DeviceRecord) for kind in record.types}
        if not types and self.manifest.device == "simulated":
            return (
                "simulated" if self.manifest.requires_device or gpu_requests(job.ranks for job in self.jobs) else "cpu"
            )
        used = min(types - {"cpu"}, default="cpu") if types else self.manifest.device
        return "simulated" if used == "cuda" and self.manifest.device == "simulated" else used

    @property
    def peak_memory_mb(self) -> float | None:
        ranks = (records for job in self.jobs for records in job.ranks.values())
        peaks = [sample.peak_bytes for records in ranks for sample in records.written(MemoryRecord)]
        return round(max(peaks) / 1e6, 3) if peaks else None

    @property
    def collectives_per_step(self) -> int | None:
        by_rank = (records.written(CollectivesRecord) for job in self.jobs for records in job.ranks.values())
        # A job's first step includes its set-up, so it counts only when it is the only one.
        return max((step.count for steps in by_rank for step in steps[1:] or steps), default=None)


def read_evidence(out: Path, relative: str) -> Evidence:
    """A damaged trace gives a warning. Any other missing or damaged file raises `DamagedEvidence`."""
    folder = out / relative
    manifest = load(Manifest, folder / folders.MANIFEST)
    outcomes, records = [], []
    for number in range(1, len(manifest.jobs) + 1):
        job_folders = JobFolders(folder, number)
        outcomes.append(load(JobOutcome, job_folders.outcome))
        records.append(read_job_records(job_folders))
        _refuse_other_jobs(records[-1], outcomes[-1], job_folders)
        if not outcomes[-1].finished:
            break
        _require_every_rank(records[-1], manifest.ngpu, job_folders)
    training = read_training(records, manifest.replicas, manifest.shards)
    steps = [training.steps_of_job(number) for number in range(1, len(records) + 1)]
    if manifest.is_script_resume and manifest.resume_at:
        follow_rollbacks(training, records)
    compiled, profile = summarize_compile(folder), summarize_profiles(folder)
    cache_waits, warnings = summarize_cache_waits(records)
    for summary in (compiled, profile):
        warnings += summary.warnings if summary else []
    if profile is None and any(rank.written(ProfileRecord) for job in records for rank in job.values()):
        warnings.append("no profile was taken: it needs a second optimizer step, and no profiler of the script's own")
    return Evidence(
        out=out,
        folder=folder,
        manifest=manifest,
        jobs=[
            JobEvidence(number, job, outcome, ranks, steps[number - 1])
            for number, (job, outcome, ranks) in enumerate(zip(manifest.jobs, outcomes, records, strict=False), 1)
        ],
        training=training,
        diagnosis=diagnose(JobFolders(folder, len(outcomes)), outcomes[-1]),
        files=load(FileEvidence, folder / folders.FILE_EVIDENCE),
        compile=compiled,
        cache_waits=cache_waits,
        profile=profile,
        warnings=[*(warning for outcome in outcomes for warning in outcome.warnings), *manifest.warnings, *warnings],
    )


def _refuse_other_jobs(records: JobRecords, outcome: JobOutcome, job_folders: JobFolders) -> None:
    starts = ((rank, start) for rank in records for start in records[rank].written(StartRecord))
    if foreign := [rank for rank, start in starts if start.job_id != outcome.job_id]:
        raise DamagedEvidence(f"the records of {rank_list(foreign)} in {job_folders.records} are from another job")


def _require_every_rank(records: JobRecords, ranks: int, job_folders: JobFolders) -> None:
    if missing := [rank for rank in range(ranks) if rank not in records or not records[rank].written(StartRecord)]:
        raise DamagedEvidence(f"the records of {rank_list(missing)} are missing from {job_folders.records}")
