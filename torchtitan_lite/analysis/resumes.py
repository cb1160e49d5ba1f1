"""Finds the step that each of a script's later jobs resumed from, and what it restored."""

from collections.abc import Sequence

from torchtitan_lite.analysis.records import JobRecords
from torchtitan_lite.analysis.training import TrainedStep, Training
from torchtitan_lite.core.records import ResumeRecord, StateRecord


def restored_step(job: JobRecords) -> int | None:
    """The step after which the previous job had the weights that this one began with, if every rank agrees."""
    found = {resume.restored_step for records in job.values() for resume in records.all(ResumeRecord)}
    return found.pop() if len(found) == 1 else None


def follow_rollbacks(training: Training, jobs: Sequence[JobRecords]) -> None:
    """Renumbers the steps of a job that went back to an earlier checkpoint. They replace their first versions."""
    timeline: list[TrainedStep] = []
    for number, job in enumerate(jobs, 1):
        starts = [states[0].steps_done for records in job.values() if (states := records.all(StateRecord))]
        del timeline[max(starts, default=len(timeline)) :]
        for step in training.steps_of_job(number):
            step.number = len(timeline) + 1
            timeline.append(step)
    training.steps = timeline


def lost_optimizer_state(previous: JobRecords, job: JobRecords, step: int) -> list[str]:
    """The keys of the optimizer's state that `job` began with other values of than `previous` had after `step`."""
    lost = set()
    for rank, records in job.items():
        saved = [state for state in previous[rank].all(StateRecord) if state.steps_done == step]
        for start in (state for state in records.all(StateRecord) if state.steps_done == step and not state.is_after):
            # A script may change the state between two updates, and save before or after it does.
            candidates = [old.optimizer for old in saved if old.group == start.group]
            if candidates and start.optimizer not in candidates:
                old, new = candidates[0], start.optimizer
                lost |= {key for key in {*old, *new} if old.get(key) != new.get(key)}
    return sorted(lost)


def changes_weights_between_steps(job: JobRecords) -> bool:
    """As a script does that clamps or renormalizes its weights after each update."""
    seen: dict[tuple[int, str, int], int] = {}
    return any(
        seen.setdefault((rank, state.group, state.steps_done), state.weights) != state.weights
        for rank, records in job.items()
        for state in records.all(StateRecord)
    )
