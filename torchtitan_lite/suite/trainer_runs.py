"""What each run of a test on the built-in trainer is meant to do, worked out from its config alone."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from torchtitan_lite.suite.arguments import job_arguments
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.trainer.config import JobConfig, load_job_config
from torchtitan_lite.trainer.validate import Degrees, check_job

_Saved = dict[int, bool]
"""By step, whether a folder's checkpoint holds only weights."""


@dataclass(frozen=True)
class TrainerRun:
    config: JobConfig
    degrees: Degrees
    steps: range
    """The trainer's own step numbers."""
    loads: int | None
    """The step of the checkpoint that it starts from."""
    leaves: tuple[int, ...] = ()
    """The steps of the checkpoints in its folder when it ends, other than those saved by the clock."""

    @property
    def checkpoint_folder(self) -> Path:
        return _checkpoint_folder(self.config)

    @property
    def exports(self) -> bool:
        checkpoint = self.config.checkpoint
        finishes = self.config.training.steps in self.steps
        return checkpoint.enable_checkpoint and checkpoint.model_weights_only and finishes

    @property
    def saves(self) -> list[int]:
        """The steps after which a checkpoint is due, other than by the clock."""
        checkpoint = self.config.checkpoint
        if checkpoint.create_seed_checkpoint:
            return [0]
        if not checkpoint.enable_checkpoint:
            return [step for step in self.steps if step == self.config.training.stop_after_step]
        by_steps = checkpoint.interval_type == "steps"
        return [step for step in self.steps if step == self.steps[-1] or (by_steps and step % checkpoint.interval == 0)]


def run_words(test: TestDefinition) -> tuple[tuple[str, ...], ...]:
    """The overrides of each job, with `resume_at` spelled out."""
    if not test.resume_at:
        return test.runs
    words = (*test.runs[0], "--checkpoint.enable_checkpoint")
    return (*((*words, "--training.stop_after_step", str(step)) for step in test.resume_at), words)


def trainer_runs(test: TestDefinition, folder: Path) -> list[TrainerRun]:
    """Empty for a user's own trainer."""
    runs: list[TrainerRun] = []
    on_disk: dict[Path, _Saved] = defaultdict(dict)
    for words in run_words(test) if test.program.config else ():
        config = load_job_config(job_arguments(test, words, folder), test.cwd)
        saved = on_disk[_checkpoint_folder(config)]
        loads = _step_to_load(config, saved)
        done = 0 if loads is None or saved.get(loads) else loads
        run = TrainerRun(config, check_job(config, test.ngpu), _steps(config, done), loads)
        _enter_saves(run, saved)
        runs.append(TrainerRun(config, run.degrees, run.steps, loads, tuple(sorted(saved))))
    return runs


def _checkpoint_folder(config: JobConfig) -> Path:
    return config.job.dump_folder / config.checkpoint.folder


def _step_to_load(config: JobConfig, saved: _Saved) -> int | None:
    if not config.checkpoint.enable_checkpoint:
        return None
    if config.checkpoint.load_step >= 0:
        return config.checkpoint.load_step
    return max((step for step, weights_only in saved.items() if step == 0 or not weights_only), default=None)


def _steps(config: JobConfig, done: int) -> range:
    if config.memory_estimation.enabled or config.checkpoint.create_seed_checkpoint:
        return range(1, 1)
    return range(done + 1, (config.training.stop_after_step or config.training.steps) + 1)


def _enter_saves(run: TrainerRun, saved: _Saved) -> None:
    for step in run.saves:
        saved[step] = step == 0 or (run.exports and step == run.steps[-1])
    if run.saves and (count := run.config.checkpoint.keep_latest_k):
        for step in sorted(step for step in saved if 0 < step <= run.saves[-1])[:-count]:
            del saved[step]
