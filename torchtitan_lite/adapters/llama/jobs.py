"""What each job of a test on the built-in trainer is expected to do, worked out from its config alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from torchtitan_lite.adapters.base import fill_placeholders
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.trainer.config import JobConfig, load_job_config
from torchtitan_lite.trainer.validate import Degrees, check_job

_SET_BY_THE_RUNNER = {
    "--job.config_file": "name the job config with the key 'config'",
    "--job.dump_folder": "each test writes into its own folder, which arguments can name as {output_dir}",
}

_Checkpoints = dict[int, bool]
"""By step, whether a folder's checkpoint holds only weights."""


@dataclass(frozen=True)
class LlamaJob:
    """The manifest stores it as a job's `settings`, so a new field needs a default."""

    config: JobConfig
    degrees: Degrees
    first_step: int
    last_step: int
    loads: int | None
    """The step of the checkpoint that it starts from."""
    leaves: tuple[int, ...] = ()
    """The steps of the checkpoints in its folder when it ends, other than those saved on a time interval."""

    @staticmethod
    def from_settings(settings: dict[str, Any]) -> "LlamaJob":
        return _as_json().validate_python(settings)

    def to_settings(self) -> dict[str, Any]:
        return _as_json().dump_python(self, mode="json")

    @property
    def steps(self) -> range:
        """The trainer's own step numbers."""
        return range(self.first_step, self.last_step + 1)

    @property
    def checkpoint_folder(self) -> Path:
        return _checkpoint_folder(self.config)

    @property
    def exports(self) -> bool:
        return self.config.checkpoint.exports and self.config.training.steps in self.steps

    @property
    def initial_weights(self) -> Path | None:
        """`checkpoint.initial_load_path`, unless a checkpoint in the job's own folder wins over it."""
        return self.config.checkpoint.initial_load_path if self.steps and self.loads is None else None

    @property
    def saves(self) -> list[int]:
        """The steps after which a checkpoint is expected, other than on a time interval."""
        checkpoint = self.config.checkpoint
        if self.config.memory_estimation.enabled:
            return []
        if checkpoint.create_seed_checkpoint:
            return [0]
        if not checkpoint.enable_checkpoint:
            return [step for step in self.steps if step == self.config.training.stop_after_step]
        by_steps = checkpoint.interval_type == "steps"
        return [step for step in self.steps if step == self.last_step or (by_steps and step % checkpoint.interval == 0)]


@cache
def _as_json() -> TypeAdapter[LlamaJob]:
    return TypeAdapter(LlamaJob)


def trainer_args(test: TestDefinition, overrides: Sequence[str], folder: Path) -> tuple[str, ...]:
    args = fill_placeholders(test, overrides, folder)
    for arg in args:
        option = arg.partition("=")[0]
        if advice := _SET_BY_THE_RUNNER.get(option[:2] + option[2:].replace("-", "_")):
            raise UsageError(f"the runner sets {option}; {advice}")
    return ("--job.config_file", str(test.program.config), *args, "--job.dump_folder", str(folder))


def job_overrides(test: TestDefinition) -> tuple[tuple[str, ...], ...]:
    """The overrides of each job, with `max_steps` and `resume_at` spelled out."""
    runs = tuple(_limited(test, overrides) for overrides in test.runs)
    if not test.resume_at:
        return runs
    first = (*runs[0], "--checkpoint.enable_checkpoint")
    starts = [first, *[(*first, *test.resume_args)] * len(test.resume_at)]
    stops = [*(("--training.stop_after_step", str(step)) for step in test.resume_at), ()]
    return tuple(start + stop for start, stop in zip(starts, stops, strict=True))


def _limited(test: TestDefinition, overrides: tuple[str, ...]) -> tuple[str, ...]:
    if test.max_steps:
        training = load_job_config(trainer_args(test, overrides, Path()), test.cwd).training
        if test.max_steps < (training.stop_after_step or training.steps):
            return (*overrides, "--training.stop_after_step", str(test.max_steps))
    return overrides


def llama_jobs(test: TestDefinition, folder: Path) -> list[LlamaJob]:
    jobs = []
    on_disk: dict[Path, _Checkpoints] = defaultdict(dict)
    for overrides in job_overrides(test):
        config = load_job_config(trainer_args(test, overrides, folder), test.cwd)
        saved = on_disk[_checkpoint_folder(config)]
        loads = _step_to_load(config, saved)
        done = 0 if loads is None or saved.get(loads) else loads
        job = LlamaJob(config, check_job(config, test.ngpu), *_first_and_last_step(config, done), loads)
        _add_saves(job, saved)
        jobs.append(replace(job, leaves=tuple(sorted(saved))))
    return jobs


def _checkpoint_folder(config: JobConfig) -> Path:
    return config.job.dump_folder / config.checkpoint.folder


def _step_to_load(config: JobConfig, saved: _Checkpoints) -> int | None:
    if not config.checkpoint.enable_checkpoint:
        return None
    if config.checkpoint.load_step >= 0:
        return config.checkpoint.load_step
    return max((step for step, weights_only in saved.items() if step == 0 or not weights_only), default=None)


def _first_and_last_step(config: JobConfig, done: int) -> tuple[int, int]:
    if config.memory_estimation.enabled or config.checkpoint.create_seed_checkpoint:
        return 1, 0
    return done + 1, config.training.stop_after_step or config.training.steps


def _add_saves(job: LlamaJob, saved: _Checkpoints) -> None:
    for step in job.saves:
        saved[step] = step == 0 or (job.exports and step == job.last_step)
    if job.saves and (count := job.config.checkpoint.keep_latest_k):
        for step in sorted(step for step in saved if 0 < step <= job.saves[-1])[:-count]:
            del saved[step]
