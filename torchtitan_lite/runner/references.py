"""Derives the plain one-rank job that a test on the built-in trainer has to match."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from torchtitan_lite.suite.model import Expect, TestDefinition, Tolerance
from torchtitan_lite.suite.trainer_runs import TrainerRun
from torchtitan_lite.trainer.config import OPTIONS, JobConfig, load_job_config

# Options that decide what is trained. Every other one only decides how, and the reference has it off.
_SAME = (
    *(name for name in OPTIONS if name.startswith(("model.", "float8."))),
    "optimizer.name",
    "optimizer.lr",
    "training.dataset",
    "training.dataset_path",
    "training.seq_len",
    "training.steps",
    "training.warmup_steps",
    "training.max_norm",
    "training.seed",
    "training.deterministic",
    "training.mixed_precision_param",
    "training.mixed_precision_reduce",
)
_LEFT_AS_IN_THE_FILE = ("job.", "comm.", "metrics.log_freq", "checkpoint.interval", "profiling.profile_freq")
_PLAIN = JobConfig()

Options = dict[str, Any]


def why_not_derived(test: TestDefinition, runs: Sequence[TrainerRun]) -> str | None:
    if not runs:
        return "the test names no reference; set matches to another test's name"
    if not test.reference:
        return "the test sets reference = false"
    if any(run.config.model.dropout for run in runs):
        return "dropout draws other masks under another layout, so one rank is no reference"
    if runs[0].loads is not None:
        return "it starts from a checkpoint that was not written by this test"
    if any(run.loads and run.steps.start == 1 for run in runs):
        return "a run starts afresh from exported weights"
    return None


def one_rank_reference(test: TestDefinition, runs: Sequence[TrainerRun]) -> TestDefinition:
    """Tests that share a reference get equal definitions, and so one name."""
    assert test.program.config is not None
    in_file = load_job_config(["--job.config_file", str(test.program.config)], test.cwd)
    words = tuple(_words(options, in_file) for options in _plain_runs(runs))
    program = replace(test.program, args=())
    # The test's variables may be the very thing under test. Only another interpreter may need them to start.
    env = dict(test.env) if program.python else {}
    digest = hashlib.sha256(repr((program, words, sorted(env.items()))).encode()).hexdigest()
    return TestDefinition(f"one-rank-{digest[:8]}", program, test.cwd, words, ngpu=1, env=env, reference=False)


def unbroken_run(test: TestDefinition) -> TestDefinition:
    plain = replace(test, name=f"{test.name}-unbroken", resume_at=(), matches=None, xfail=None, reference=False)
    return replace(plain, checks=(), expect=Expect(), tolerance=Tolerance(), profile=False)


def _plain_runs(runs: Sequence[TrainerRun]) -> list[Options]:
    """A run that only carries on a stopped one is joined to it, so that the reference does not resume there."""
    joined: list[tuple[Options, range]] = []
    for run in filter(attrgetter("steps"), runs):
        options = {name: attrgetter(name)(run.config) for name in _SAME}
        options["training.global_batch_size"] = run.degrees.global_batch_size
        if joined and joined[-1][0] == options and joined[-1][1].stop == run.steps.start:
            joined[-1] = options, range(joined[-1][1].start, run.steps.stop)
        else:
            joined.append((options, run.steps))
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


def _words(options: Options, in_file: JobConfig) -> tuple[str, ...]:
    wanted = {name: attrgetter(name)(_PLAIN) for name in OPTIONS if not name.startswith(_LEFT_AS_IN_THE_FILE)}
    wanted |= {"activation_checkpoint.mode": "none", **options}
    differing = [(name, value) for name, value in wanted.items() if value != attrgetter(name)(in_file)]
    return tuple(f"--{name}={'' if value in (None, ()) else value}" for name, value in differing)
