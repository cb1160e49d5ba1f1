"""What each run of a test on the built-in trainer is meant to do, worked out from its config alone."""

from dataclasses import dataclass
from pathlib import Path

from torchtitan_lite.suite.arguments import job_arguments
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.trainer.config import JobConfig, load_job_config
from torchtitan_lite.trainer.validate import Degrees, check_job


@dataclass(frozen=True)
class TrainerRun:
    config: JobConfig
    degrees: Degrees
    steps: range
    """The trainer's own step numbers."""

    @property
    def checkpoint_folder(self) -> Path:
        return self.config.job.dump_folder / self.config.checkpoint.folder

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
    for words in run_words(test) if test.program.config else ():
        config = load_job_config(job_arguments(test, words, folder), test.cwd)
        runs.append(TrainerRun(config, check_job(config, test.ngpu), _steps(config, runs)))
    return runs


def _steps(config: JobConfig, earlier: list[TrainerRun]) -> range:
    checkpoint, training = config.checkpoint, config.training
    if config.memory_estimation.enabled or checkpoint.create_seed_checkpoint:
        return range(1, 1)
    done = 0
    if checkpoint.enable_checkpoint:
        saves = [step for run in earlier if run.config.checkpoint.folder == checkpoint.folder for step in run.saves]
        done = checkpoint.load_step if checkpoint.load_step >= 0 else max(saves, default=0)
    last = training.stop_after_step if training.stop_after_step > done else training.steps
    return range(done + 1, last + 1)
