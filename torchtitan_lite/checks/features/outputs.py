"""The files and figures that a job was asked for are there."""

import math

from torchtitan_lite.checks.features.seen import Judgement, SeenRun, holds, lacks, unseen
from torchtitan_lite.core.records import MetricsRecord, SaveRecord


def async_checkpoint(seen: SeenRun) -> Judgement | None:
    if seen.config.checkpoint.async_mode != "async" or not seen.run.saves:
        return None
    for rank, kinds in seen.ranks.items():
        if not kinds.all(SaveRecord) or not all(save.in_background for save in kinds.all(SaveRecord)):
            return lacks(f"checkpoint.async_mode is async, but rank {rank} did not save in the background")
    return holds("every save ran in the background")


def tensorboard(seen: SeenRun) -> Judgement | None:
    settings = seen.config.metrics
    if not settings.enable_tensorboard:
        return None
    if not any(step % settings.log_freq == 0 for step in seen.run.steps):
        return unseen("no step is a multiple of metrics.log_freq")
    files = (seen.config.job.dump_folder / settings.save_tb_folder).rglob("events.out.tfevents.*")
    # A tag is stored as plain text in each of its events.
    count = sum(b"grad_norm" in file.read_bytes() for file in files)
    if count < (due := 1 if settings.rank_0_only else seen.degrees.world_size):
        return lacks(f"TensorBoard is on, but {count} event files hold figures, not {due}")
    return holds(f"event files with figures: {count}")


def profiling(seen: SeenRun) -> Judgement | None:
    settings = seen.config.profiling
    return _file_per_rank(seen, settings.save_traces_folder, "trace") if settings.enable_profiling else None


def memory_snapshot(seen: SeenRun) -> Judgement | None:
    settings = seen.config.profiling
    folder = settings.save_memory_snapshot_folder
    return _file_per_rank(seen, folder, "memory snapshot") if settings.enable_memory_snapshot else None


def memory_estimate(seen: SeenRun) -> Judgement | None:
    if not seen.config.memory_estimation.enabled:
        return None
    # A rank holds at least its shard of the float32 weights, of their gradients and of Adam's two moments.
    floor = 16 * seen.parameter_count * seen.degrees.dp_replicate / seen.degrees.world_size / 2**20
    if seen.config.training.enable_cpu_offload and seen.device != "cpu":
        floor = 0.0
    peaks = []
    for rank, kinds in seen.ranks.items():
        peak = next((report.values.get("estimated_peak_mib") for report in kinds.all(MetricsRecord)), None)
        if peak is None:
            return lacks(f"rank {rank} reported no memory estimate")
        if not floor <= peak < math.inf:
            return lacks(f"rank {rank} estimates {peak:.1f} MiB, but its weights and their state take {floor:.1f}")
        peaks.append(peak)
    return holds(f"{max(peaks):.1f} MiB a rank on {seen.degrees.world_size} ranks; the floor is {floor:.1f} MiB")


def _file_per_rank(seen: SeenRun, folder: str, what: str) -> Judgement:
    steps = [step for step in seen.run.steps if step % seen.config.profiling.profile_freq == 0]
    if not steps:
        return unseen("no step is a multiple of profiling.profile_freq")
    for step in steps:
        for rank in seen.ranks:
            if not any((seen.config.job.dump_folder / folder).glob(f"rank{rank}_step{step}.*")):
                return lacks(f"rank {rank} left no {what} of step {step}")
    return holds(f"each rank left a {what} of step {', '.join(map(str, steps))}")
