"""Recognizes ways to train that may be sound, and that the records of optimizer steps do not describe."""

from collections.abc import Sequence

from torchtitan_lite.core.records import CollectivesRecord, StepRecord, StopRecord, UnfollowedRecord
from torchtitan_lite.evidence.records import JobRecords
from torchtitan_lite.evidence.step_tables import unequal_copies
from torchtitan_lite.evidence.training import Training

_REASONS = {
    "hand_update": "it has backward passes and no step of a torch.optim.Optimizer, as when weights are updated by hand",
    "exec": "it replaced its process through os.exec, and the probe does not run in the new program",
}


def why_unfollowed(jobs: Sequence[JobRecords], training: Training) -> str | None:
    for job in jobs:
        for records in job.values():
            for record in records.written(UnfollowedRecord):
                return _REASONS[record.reason]
        if reason := _steps_alone(job):
            return reason
    return _averaged_weights(training)


def _steps_alone(job: JobRecords) -> str | None:
    counts = {rank: len(records.written(StepRecord)) for rank, records in job.items()}
    was_stopped = any(records.written(StopRecord) for records in job.values())
    for rank, records in job.items():
        collectives = [record.count for record in records.written(CollectivesRecord)]
        alone = next((step for step, count in enumerate(collectives) if count), len(collectives))
        # Without a stop, the ranks must have taken the other steps together. Otherwise a rank did skip training.
        is_ahead = counts[rank] > min(counts.values())
        if alone and is_ahead and (was_stopped or 0 < counts[rank] - alone == min(counts.values())):
            return (
                f"rank {rank} took its first {alone} steps alone, as a learning-rate search does, so the ranks' steps "
                "cannot be paired; turn the search off in the test's arguments"
            )
    return None


def _averaged_weights(training: Training) -> str | None:
    """Copies that a fault has driven apart do not meet again."""
    apart_since = None
    for step in training.steps:
        records = step.tables.records.values()
        if len(records) < 2 or step.tables.lagging_ranks:
            continue
        is_apart = bool(unequal_copies(step.tables, "checksums"))
        changed = apart_since and all(record.checksums_before for record in records)
        if apart_since and (not is_apart or (changed and not unequal_copies(step.tables, "checksums_before"))):
            return (
                f"the ranks' weights differ after step {apart_since} and agree again by step {step.number}, as when "
                "weights are averaged in place of gradients"
            )
        apart_since = apart_since or (step.number if is_apart else None)
    return None
