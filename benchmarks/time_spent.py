"""Splits a run's time by what the cores did. Each part is CPU time divided by the cores, so they add up."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import StepRecord
from torchtitan_lite.evidence.records import read_job_records
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.machine import usable_cores


def cpu_seconds_by_rank(folder: Path) -> Iterator[tuple[float, float]]:
    """For each rank of each job, its CPU seconds in training steps and those before them."""
    for job in range(1, len(list(folder.glob("records/run*"))) + 1):
        for records in read_job_records(JobFolders(folder, job)).values():
            if len(clock := [step.cpu_seconds for step in records.all(StepRecord)]) > 1:
                # The first step counts as an average step, and the rest of its time as start-up.
                steps = (clock[-1] - clock[0]) * len(clock) / (len(clock) - 1)
                yield steps, clock[-1] - steps


def time_spent(out: Path, seconds: float, runner_cpu: float, idle: float) -> dict[str, float]:
    result = load_results(out)
    ranks = [(test, *times) for test in result.tests if test.folder for times in cpu_seconds_by_rank(out / test.folder)]
    usual_start = fmean([before for test, _, before in ranks if "compile" not in test.features] or [0.0])
    compiling = sum(before - usual_start for test, _, before in ranks if "compile" in test.features)
    parts = {
        "Training steps (the floor)": sum(steps for _, steps, _ in ranks),
        "Start-up in the ranks": sum(before for _, _, before in ranks) - compiling,
        "Compiling in the ranks": compiling,
        "References": sum(sum(times) for run in result.references for times in cpu_seconds_by_rank(out / run.folder)),
        "The runner: analysis and reports": runner_cpu,
        "Idle": idle,
    }
    parts = {name: cpu / usable_cores() for name, cpu in parts.items()}
    return parts | {"The rest: warm servers, last checkpoints, exits, memory estimates": seconds - sum(parts.values())}
