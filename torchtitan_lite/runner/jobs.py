"""Runs one piece of work: its jobs, one after another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.outcome import JobOutcome
from torchtitan_lite.launch.command import torchrun_command
from torchtitan_lite.launch.compile_cache import WARM_UP, CompileCache, remote_cache_env
from torchtitan_lite.launch.job import Job, JobControl, Launcher
from torchtitan_lite.probe.context import ProbeSettings
from torchtitan_lite.results.model import JobResult
from torchtitan_lite.runner.machine import Devices
from torchtitan_lite.runner.options import DEFAULT_STALL_TIMEOUT, DEFAULT_TIMEOUT, RunOptions
from torchtitan_lite.runner.plan import Work
from torchtitan_lite.suite.arguments import job_arguments
from torchtitan_lite.suite.model import TRAINER_MODULE
from torchtitan_lite.suite.trainer_runs import run_words


@dataclass
class Execution:
    """One attempt at a piece of work."""

    started: float
    outcomes: list[JobOutcome] = field(default_factory=list)
    jobs: list[JobResult] = field(default_factory=list)
    error: str | None = None
    """Why the runner itself could not go on with it."""

    @property
    def finished(self) -> bool:
        return self.error is None and all(outcome.finished for outcome in self.outcomes)

    @property
    def seconds(self) -> float:
        return sum(outcome.seconds for outcome in self.outcomes)


def build_jobs(work: Work, options: RunOptions, devices: Devices, gpus: Sequence[str] = ()) -> list[Job]:
    test, program = work.test, work.test.program
    # A derived reference has the patience of the most patient test that needs it.
    owners = [dependent.test for dependent in work.dependents] if work.is_derived else [test]
    timeout = max(options.timeout or owner.timeout or DEFAULT_TIMEOUT for owner in owners)
    stall_timeout = max(options.stall_timeout or owner.stall_timeout or DEFAULT_STALL_TIMEOUT for owner in owners)
    comparable = ("--training.deterministic",) if program.config and devices.kind == "cuda" else ()
    probe = ProbeSettings(
        profile=test.profile,
        deterministic=test.deterministic,
        record_state=work.records_state,
        record_buffers=work.records_buffers,
        hooks=test.hooks,
    )
    return [
        Job(
            name=test.name,
            folders=JobFolders(work.folder, run),
            cwd=test.cwd,
            ngpu=test.ngpu,
            script=program.script,
            module=TRAINER_MODULE if program.config else program.module,
            args=tuple(job_arguments(test, (*words, *comparable), work.folder)),
            env=test.env,
            device=devices.kind,
            gpus=tuple(gpus),
            nnodes=test.nnodes,
            python=program.python,
            timeout=timeout,
            stall_timeout=stall_timeout,
            probe=probe,
            slurm=owners[0].slurm,
            warm_up=(WARM_UP,) if work.compiles and not test.cold_compile_cache else (),
        )
        for run, words in enumerate(run_words(test), 1)
    ]


def run_jobs(
    work: Work, jobs: Sequence[Job], launcher: Launcher, cache: CompileCache, control: JobControl, into: Execution
) -> None:
    """Stops at the first job that does not finish. The test's deadline covers all of them."""
    remote: Mapping[str, str] = remote_cache_env(work.test.remote_cache) if work.test.remote_cache else {}
    for job, words in zip(jobs, run_words(work.test), strict=True):
        with cache.for_job(work.test.cold_compile_cache) as cache_env:
            time_left = max(job.timeout - into.seconds, 0.001)
            outcome = launcher.run(replace(job, timeout=time_left, runner_env={**cache_env, **remote}), control)
        into.outcomes.append(outcome)
        into.jobs.append(
            JobResult(
                overrides=list(words),
                command=torchrun_command(job),
                launcher=outcome.launcher,
                seconds=outcome.seconds,
                exit_codes=list(outcome.exit_codes),
                logs=[_relative(job.folders.log(rank), work) for rank in range(job.ngpu)],
            )
        )
        if not into.finished:
            return


def _relative(path: Path, work: Work) -> str:
    return f"{work.relative_folder}/{path.relative_to(work.folder).as_posix()}"
