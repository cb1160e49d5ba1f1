"""Finds the step that each of a script's later jobs resumed from, and what it restored."""

from collections.abc import Iterator, Sequence

from torchtitan_lite.core.records import ResumeRecord, StateRecord
from torchtitan_lite.evidence.records import JobRecords, RankRecords
from torchtitan_lite.evidence.training import TrainedStep, Training


def restored_step(job: JobRecords) -> int | None:
    """The step after which the previous job had the weights that this one began with, if every rank agrees."""
    found = {resume.restored_step for records in job.values() for resume in records.all(ResumeRecord)}
    return found.pop() if len(found) == 1 else None


def follow_rollbacks(training: Training, jobs: Sequence[JobRecords]) -> None:
    """Renumbers the steps of a job that went back to an earlier checkpoint. They replace their first versions."""
    timeline: list[TrainedStep] = []
    for number, job in enumerate(jobs, 1):
        starts = [states[0].steps_done for records in job.values() if (states := records.written(StateRecord))]
        del timeline[max(starts, default=len(timeline)) :]
        for step in training.steps_of_job(number):
            step.number = len(timeline) + 1
            timeline.append(step)
    training.steps = timeline


def lost_weights(previous: JobRecords, job: JobRecords, step: int) -> list[str]:
    """The first parameter of each optimizer whose weights changed across the restart after `step`."""
    pairs = _starts_and_saved(previous, job, step)
    return sorted({new.first_parameter for new, saved in pairs if all(new.weights != old.weights for old in saved)})


def lost_optimizer_state(previous: JobRecords, job: JobRecords, step: int) -> list[str]:
    """The keys of the optimizer state that changed across the restart after `step`."""
    lost = set()
    for start, saved in _starts_and_saved(previous, job, step):
        if all(start.optimizer != old.optimizer for old in saved):
            old, new = saved[0].optimizer, start.optimizer
            lost |= {key for key in {*old, *new} if old.get(key) != new.get(key)}
    return sorted(lost)


def _starts_and_saved(
    previous: JobRecords, job: JobRecords, step: int
) -> Iterator[tuple[StateRecord, list[StateRecord]]]:
    """Each optimizer's state as `job` began, with its states after `step` and before the next step in `previous`.

    A script may change its state between two updates, and save before or after it does.
    """
    for rank, records in job.items():
        earlier = [state for state in previous.get(rank, RankRecords()).all(StateRecord) if state.steps_done == step]
        for start in (state for state in records.all(StateRecord) if state.steps_done == step and not state.is_after):
            if saved := [old for old in earlier if old.first_parameter == start.first_parameter]:
                yield start, saved


def changes_weights_between_steps(job: JobRecords) -> bool:
    """As a script does that clamps or renormalizes its weights after each update."""
    seen: dict[tuple[int, str, int], int] = {}
    return any(
        seen.setdefault((rank, state.first_parameter, state.steps_done), state.weights) != state.weights
        for rank, records in job.items()
        for state in records.all(StateRecord)
    )
