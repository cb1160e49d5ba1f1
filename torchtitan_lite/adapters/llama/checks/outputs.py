"""The files and metrics that a job was asked for exist, and an export holds the trained weights."""

import math
from collections.abc import Iterator, Sequence

from torchtitan_lite.adapters.llama.checks.feature import NoEffect, ObservedJob, feature, is_built_in, observed_jobs
from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.compare.differences import weight_errors, worst
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.fingerprints import unpack
from torchtitan_lite.core.records import MetricsRecord, SaveRecord
from torchtitan_lite.core.text import share
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.results.model import Divergence
from torchtitan_lite.trainer.checkpoint_folder import CheckpointFolder
from torchtitan_lite.trainer.flavors import model_shape

# A few times the dtype's rounding, since a fingerprint only estimates the difference.
_EXPORT_ERROR = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


@check(applies=is_built_in)
def checkpoints(evidence: Evidence) -> Iterator[CheckResult]:
    jobs = observed_jobs(evidence)
    if saves := [str(step) for job in jobs for step in job.plan.saves]:
        problem = next(_wrong_saves(jobs), None) or next(_wrong_folders(jobs), None)
        yield (
            failed("checkpoints", problem)
            if problem
            else passed("checkpoints", f"saved after steps {', '.join(saves)}")
        )


def _wrong_saves(jobs: Sequence[ObservedJob]) -> Iterator[str]:
    for job in jobs:
        expected, is_timed = job.plan.saves, job.config.checkpoint.interval_type != "steps"
        for rank, records in job.evidence.ranks.items():
            saved = sorted({job.plan.first_step - 1 + save.steps_done for save in records.all(SaveRecord)})
            if not set(expected) <= set(saved) or (saved != expected and not is_timed):
                yield f"rank {rank} saved after steps {saved}, but checkpoints were expected after {expected}"


def _wrong_folders(jobs: Sequence[ObservedJob]) -> Iterator[str]:
    last_writers = {job.plan.checkpoint_folder: job for job in jobs if job.plan.saves}
    for path, job in last_writers.items():
        present = job.files.checkpoint_steps
        # The folder may also hold checkpoints that the test did not plan: timed ones, or those that it started from.
        users = [other.plan for other in jobs if other.plan.checkpoint_folder == path]
        if users[0].loads is None and all(user.config.checkpoint.interval_type == "steps" for user in users):
            if present != list(job.plan.leaves):
                yield f"{path.name}/ holds the steps {present}, and should hold {list(job.plan.leaves)}"
        elif job.plan.saves[-1] not in present:
            yield f"{path.name}/ holds the steps {present}, and lacks step {job.plan.saves[-1]}"


@check(applies=is_built_in)
def export(evidence: Evidence) -> Iterator[CheckResult]:
    jobs = observed_jobs(evidence)
    for number, job in enumerate(jobs, 1):
        if not job.plan.exports:
            continue
        later = [other.plan for other in jobs[number:] if other.plan.checkpoint_folder == job.plan.checkpoint_folder]
        if any(job.plan.last_step in other.saves or job.plan.last_step not in other.leaves for other in later):
            yield not_checked("export", f"a later job replaced the export of job {number}")
        elif job.evidence.steps:
            yield _check_export(job)
        else:
            yield not_checked("export", f"job {number} recorded no trained weights to compare it with")


def _check_export(job: ObservedJob) -> CheckResult:
    last, files = job.evidence.steps[-1], job.files

    def wrong(parameter: str | None, detail: str, error: float | None = None, tolerance: float = 0.0) -> CheckResult:
        divergence = Divergence(
            step=last.number, quantity="export", parameter=parameter, error=error, tolerance=tolerance
        )
        return failed("export", detail, divergence)

    if files.export_error:
        return wrong(None, f"the export cannot be opened: {files.export_error}")
    dtype, tensors = job.config.checkpoint.export_dtype, files.export
    shapes = model_shape(job.config.model).parameter_shapes()
    for name in {**shapes, **tensors}:
        if name not in tensors:
            return wrong(name, f"the export lacks {name}")
        if name not in shapes:
            return wrong(name, f"the export holds {name}, which is no weight of the model")
        if tensors[name].shape != shapes[name]:
            return wrong(name, f"the export's {name} has shape {list(tensors[name].shape)}, not {list(shapes[name])}")
        if tensors[name].dtype != dtype:
            return wrong(name, f"the export's {name} is {tensors[name].dtype}, but {dtype} was asked for")
    exported = {name: unpack(tensor.fingerprint, "<f8") for name, tensor in tensors.items()}
    furthest, limit = worst("weights", weight_errors(exported, last.weights, shapes)), _EXPORT_ERROR[dtype]
    if furthest.error > limit:
        detail = f"the export's {furthest.parameter} is {share(furthest.error)} from the trained one"
        detail += f" (tolerance {share(limit)})"
        return wrong(furthest.parameter, detail, furthest.error, limit)
    return passed("export", f"{len(tensors)} weights in {dtype}, within {share(furthest.error)} of the trained ones")


@feature("initial_load")
def initial_load(job: ObservedJob) -> str | None:
    if (folder := job.plan.initial_weights) is None:
        return None
    later = (other.plan for other in observed_jobs(job.test)[job.evidence.number - 1 :])
    if any(folder == CheckpointFolder(plan.checkpoint_folder).of_step(step) for plan in later for step in plan.saves):
        raise MissingEvidence(f"a later save replaced {folder}")
    stored = {name: unpack(tensor.fingerprint, "<f8") for name, tensor in job.files.initial_weights.items()}
    starting = job.evidence.steps[0].starting_weights
    if not stored or not stored.keys() <= starting.keys():
        raise MissingEvidence(f"the weights in {folder}, or the job's starting weights, could not be read")
    furthest = worst("weights", weight_errors(starting, stored, model_shape(job.config.model).parameter_shapes()))
    if furthest.error > _EXPORT_ERROR["float32"]:
        raise NoEffect(
            f"the starting value of {furthest.parameter} is {share(furthest.error)} from the one in {folder}"
        )
    return f"training started from the {len(stored)} weights in {folder.name}"


@feature("async_checkpoint")
def async_checkpoint(job: ObservedJob) -> str | None:
    if job.config.checkpoint.async_mode != "async" or not job.plan.saves:
        return None
    for rank, records in job.evidence.ranks.items():
        if {save.in_background for save in records.all(SaveRecord)} != {True}:
            raise NoEffect(f"checkpoint.async_mode is async, but rank {rank} did not save in the background")
    return "every save ran in the background"


@feature("tensorboard")
def tensorboard(job: ObservedJob) -> str | None:
    settings = job.config.metrics
    if not settings.enable_tensorboard:
        return None
    if not any(step % settings.log_freq == 0 for step in job.plan.steps):
        raise MissingEvidence("no step is a multiple of metrics.log_freq")
    count, expected = job.files.tensorboard_files, 1 if settings.rank_0_only else job.degrees.world_size
    if count < expected:
        raise NoEffect(f"TensorBoard is on, but {count} event files hold metrics, not {expected}")
    return f"event files with metrics: {count}"


@feature("profiling")
def profiling(job: ObservedJob) -> str | None:
    return _file_per_rank(job, job.files.traces, "trace") if job.config.profiling.enable_profiling else None


@feature("memory_snapshot")
def memory_snapshot(job: ObservedJob) -> str | None:
    is_on = job.config.profiling.enable_memory_snapshot
    return _file_per_rank(job, job.files.memory_snapshots, "memory snapshot") if is_on else None


def _file_per_rank(job: ObservedJob, names: Sequence[str], what: str) -> str:
    steps = [step for step in job.plan.steps if step % job.config.profiling.profile_freq == 0]
    if not steps:
        raise MissingEvidence("no step is a multiple of profiling.profile_freq")
    for step in steps:
        for rank in job.evidence.ranks:
            if f"rank{rank}_step{step}" not in names:
                raise NoEffect(f"rank {rank} left no {what} of step {step}")
    return f"each rank left a {what} of step {', '.join(map(str, steps))}"


@feature("memory_estimate", needs_steps=False)
def memory_estimate(job: ObservedJob) -> str | None:
    if not job.config.memory_estimation.enabled:
        return None
    # A rank holds at least its shard of the float32 weights, of their gradients and of Adam's two moments.
    parameter_count = sum(map(math.prod, model_shape(job.config.model).parameter_shapes().values()))
    floor = 16 * parameter_count * job.degrees.dp_replicate / job.degrees.world_size / 2**20
    if job.config.training.enable_cpu_offload and job.test.manifest.device != "cpu":
        floor = 0.0
    peaks = []
    for rank, records in job.evidence.ranks.items():
        peak = next((report.values.get("estimated_peak_mib") for report in records.all(MetricsRecord)), None)
        if peak is None:
            raise NoEffect(f"rank {rank} reported no memory estimate")
        if not floor <= peak < math.inf:
            raise NoEffect(f"rank {rank} estimates {peak:.1f} MiB, but its weights and their state take {floor:.1f}")
        peaks.append(peak)
    return f"{max(peaks):.1f} MiB a rank on {job.degrees.world_size} ranks; the floor is {floor:.1f} MiB"
