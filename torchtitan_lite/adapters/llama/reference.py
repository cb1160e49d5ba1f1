"""Derives the plain one-rank job that a test on the built-in trainer has to match."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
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
    runs = tuple(_overrides(options, in_file) for options in _reference_jobs(jobs))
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
    return None


def _reference_jobs(jobs: Sequence[LlamaJob]) -> list[Options]:
    """A job that only continues a stopped one is joined to it, so that the reference does not resume there."""
    joined: list[tuple[Options, range]] = []
    for job in filter(attrgetter("steps"), jobs):
        shared = (name for name, option in OPTIONS.items() if option.in_reference == "shared")
        options = {name: attrgetter(name)(job.config) for name in shared}
        options["training.global_batch_size"] = job.degrees.global_batch_size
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
