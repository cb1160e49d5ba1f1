"""Derives the plain one-rank job that a test on the built-in trainer has to match."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from os.path import normpath, relpath
from pathlib import Path
from typing import Any

from torchtitan_lite.adapters.base import NoReference
from torchtitan_lite.adapters.llama.jobs import LlamaJob
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.trainer.config import OPTIONS, JobConfig, load_job_config

_DEFAULTS = JobConfig()

Options = dict[str, Any]


def one_rank_reference(test: TestDefinition, jobs: Sequence[LlamaJob]) -> TestDefinition | NoReference:
    if not any(job.steps for job in jobs):
        return NoReference(None)
    if why := _why_not_derived(test, jobs):
        return NoReference(why)
    in_file = load_job_config(["--job.config_file", str(test.program.config)], test.cwd)
    reference_jobs = _mirrored_jobs(jobs) if _hands_weights_on(jobs) else _joined_jobs(jobs)
    runs = tuple(_overrides(options, in_file) for options in reference_jobs)
    program = replace(test.program, args=())
    # The test's variables may be the very thing under test. Only another interpreter may need them to start.
    env = dict(test.env) if program.python else {}
    digest = hashlib.sha256(repr((program, runs, sorted(env.items()))).encode()).hexdigest()
    return TestDefinition(f"one-rank-{digest[:8]}", program, test.cwd, runs, ngpu=1, env=env, reference=False)


def _why_not_derived(test: TestDefinition, jobs: Sequence[LlamaJob]) -> str | None:
    if not test.reference:
        return "the test sets reference = false"
    if any(job.config.model.dropout for job in jobs):
        return "dropout draws other masks under another layout, so one rank is no reference"
    if jobs[0].loads is not None:
        return "it starts from a checkpoint that was not written by this test"
    if any(job.loads and job.first_step == 1 for job in jobs):
        return "a job starts afresh from exported weights"
    if _hands_weights_on(jobs) and not all(_is_inside(job.checkpoint_folder, job) for job in jobs):
        return "its jobs hand weights on, and save checkpoints outside the test's folder"
    return None


def _is_inside(path: Path | None, job: LlamaJob) -> bool:
    return path is not None and Path(normpath(path)).is_relative_to(normpath(job.config.job.dump_folder))


def _hands_weights_on(jobs: Sequence[LlamaJob]) -> bool:
    return any(_is_inside(job.config.checkpoint.initial_load_path, job) for job in jobs)


def _shared_options(job: LlamaJob) -> Options:
    shared = (name for name, option in OPTIONS.items() if option.in_reference == "shared")
    options = {name: attrgetter(name)(job.config) for name in shared}
    return options | {"training.global_batch_size": job.degrees.global_batch_size}


def _mirrored_jobs(jobs: Sequence[LlamaJob]) -> list[Options]:
    """Each job saves and loads as the test's does, in the reference's folder, and never in Hugging Face's format."""
    mirrored = []
    for job in (job for job in jobs if job.steps or job.saves):
        checkpoint, dump_folder = job.config.checkpoint, job.config.job.dump_folder
        options = _shared_options(job) | {f"checkpoint.{key}": value for key, value in vars(checkpoint).items()}
        options |= {
            "training.stop_after_step": job.config.training.stop_after_step,
            "checkpoint.folder": relpath(job.checkpoint_folder, dump_folder),
            "checkpoint.model_weights_only": checkpoint.exports,
            "checkpoint.last_save_in_hf": False,
        }
        if (path := checkpoint.initial_load_path) and _is_inside(path, job):
            options["checkpoint.initial_load_path"] = f"{{output_dir}}/{relpath(path, dump_folder)}"
        mirrored.append(options)
    return mirrored


def _joined_jobs(jobs: Sequence[LlamaJob]) -> list[Options]:
    """A job that only continues a stopped one is joined to it, so that the reference does not resume there."""
    joined: list[tuple[Options, range]] = []
    for job in filter(attrgetter("steps"), jobs):
        options = _shared_options(job)
        if joined and joined[-1][0] == options and joined[-1][1].stop == job.first_step:
            joined[-1] = options, range(joined[-1][1].start, job.steps.stop)
        else:
            joined.append((options, job.steps))
    resumed_from = {steps.start - 1 for _, steps in joined} - {0}
    for options, steps in joined:
        if steps[-1] < options["training.steps"]:
            options["training.stop_after_step"] = steps[-1]
        if resumed_from:
            options["checkpoint.enable_checkpoint"] = True
            options["checkpoint.interval"] = 1 if not resumed_from.isdisjoint(steps[:-1]) else steps[-1]
        if steps.start > 1:
            options["checkpoint.load_step"] = steps.start - 1
        elif resumed_from and options is not joined[0][0]:
            options["checkpoint.folder"] = "checkpoint-fresh"
    return [options for options, _ in joined]


def _overrides(options: Options, in_file: JobConfig) -> tuple[str, ...]:
    reset = (name for name, option in OPTIONS.items() if option.in_reference != "config_file")
    wanted = {name: attrgetter(name)(_DEFAULTS) for name in reset} | {"activation_checkpoint.mode": "none", **options}
    differing = [(name, value) for name, value in wanted.items() if value != attrgetter(name)(in_file)]
    return tuple(f"--{name}={'' if value in (None, ()) else value}" for name, value in differing)
