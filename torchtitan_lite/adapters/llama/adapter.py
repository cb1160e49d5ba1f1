"""Validates and plans tests on the built-in trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchtitan_lite.adapters.base import Adapter, JobPlan, NoReference, TrainerPlan
from torchtitan_lite.adapters.llama.jobs import LlamaJob, job_overrides, llama_jobs, trainer_args
from torchtitan_lite.adapters.llama.output_files import read_output_files
from torchtitan_lite.adapters.llama.reference import one_rank_reference
from torchtitan_lite.core.errors import DoesNotFit, UsageError
from torchtitan_lite.launch.tool import RunTool
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.trainer.checkpoint_folder import CheckpointFolder
from torchtitan_lite.trainer.config import JobConfig, UnsupportedOptions, idle_options, load_job_config
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.validate import check_job, missing_requirement

_MODULE = "torchtitan_lite.trainer"
# Stands for the test's folder where the answer does not depend on it.
_ANY_FOLDER = Path("OUT")
_FAKE_LAYER_COST = 0.25


class LlamaAdapter(Adapter):
    name = "llama"
    plain_fork = True
    checks = "torchtitan_lite.adapters.llama.checks"
    preload = (f"{_MODULE}.preload",)

    def validate(self, test: TestDefinition) -> str | None:
        problems: list[tuple[str, UsageError]] = []
        missing = None
        for number, overrides in enumerate(test.runs, 1):
            config, errors = _checked_config(test, overrides)
            problems += [(f"job {number}: " if len(test.runs) > 1 else "", error) for error in errors]
            missing = missing or (missing_requirement(config) if config else None)
        if problems:
            kind = DoesNotFit if all(isinstance(error, DoesNotFit) for _, error in problems) else UsageError
            raise kind("\n".join(job + line for job, error in problems for line in str(error).splitlines()))
        return missing

    def fake_world_jobs(self, test: TestDefinition, ranks: int) -> tuple[tuple[str, ...], ...]:
        estimate = ("--memory_estimation.enabled", f"--memory_estimation.world_size={ranks}")
        return tuple(run + estimate for run in test.runs)

    def plan(self, test: TestDefinition, folder: Path, device: str) -> TrainerPlan:
        jobs = llama_jobs(test, folder)
        deterministic = ("--training.deterministic",) if device != "cpu" else ()
        estimated = [job.config.model for job in jobs if job.config.memory_estimation.enabled]
        return TrainerPlan(
            jobs=[
                JobPlan(
                    overrides,
                    trainer_args(test, overrides + deterministic, folder),
                    job.steps,
                    settings=job.to_settings(),
                )
                for overrides, job in zip(job_overrides(test), jobs, strict=True)
            ],
            module=_MODULE,
            compiles="yes" if any(job.config.training.compile and job.steps for job in jobs) else "no",
            features=_features(test, jobs),
            warnings=[warning for job in jobs for warning in idle_options(job.config)],
            checkpoint_folders=[job.checkpoint_folder for job in jobs if job.saves],
            divisors=_divisors(jobs[0]),
            hidden_precisions=[job.config.training.mixed_precision_reduce for job in jobs],
            extra_cost=_FAKE_LAYER_COST * sum(model_shape(model).n_layers for model in estimated),
        )

    def derive_reference(self, test: TestDefinition) -> TestDefinition | NoReference:
        return one_rank_reference(test, llama_jobs(test, _ANY_FOLDER))

    def refuse_stale_files(self, test: TestDefinition, folder: Path) -> None:
        for job in llama_jobs(test, folder):
            path, settings = job.checkpoint_folder.resolve(), job.config.checkpoint
            loads_the_latest = settings.enable_checkpoint and settings.load_step < 0
            if loads_the_latest and not path.is_relative_to(folder.resolve()) and CheckpointFolder(path).steps():
                raise UsageError(
                    f"{test.origin}: it would resume from an old checkpoint in {path}; "
                    "remove that, or name its step in checkpoint.load_step"
                )

    def read_output_files(self, plan: TrainerPlan, run_tool: RunTool) -> list[dict[str, Any]]:
        return [read_output_files(LlamaJob.from_settings(job.settings), run_tool).model_dump() for job in plan.jobs]


def _checked_config(test: TestDefinition, overrides: Sequence[str]) -> tuple[JobConfig | None, list[UsageError]]:
    errors: list[UsageError] = []
    try:
        config = load_job_config(trainer_args(test, overrides, _ANY_FOLDER / test.name), test.cwd)
    except UnsupportedOptions as error:
        config, errors = error.config, [error]
    except UsageError as error:
        return None, [error]
    try:
        check_job(config, test.ngpu)
    except UsageError as error:
        errors.append(error)
    if test.resume_at and test.resume_at[-1] >= config.training.steps:
        late = f"'resume_at' has step {test.resume_at[-1]}, but training.steps is {config.training.steps}"
        errors.append(UsageError(f"{late}: nothing would be left to resume"))
    return config, errors


def _divisors(job: LlamaJob) -> dict[str, int]:
    degrees = job.degrees
    return {
        "the data-parallel degree": degrees.dp,
        "the number of microbatches": degrees.microbatches,
        "the number of accumulation steps": degrees.accumulation_steps,
        "the context-parallel degree": degrees.cp,
        "the tensor-parallel degree": degrees.tp,
        "the expert-parallel degree": degrees.ep,
        "the pipeline degree": degrees.pp,
        "the number of ranks": degrees.world_size,
    }


def _features(test: TestDefinition, jobs: Sequence[LlamaJob]) -> list[str]:
    features: dict[str, bool] = {}
    for job in jobs:
        config, degrees, ac = job.config, job.degrees, job.config.activation_checkpoint
        of_job = {
            "fsdp": degrees.dp_shard > 1 and degrees.dp_replicate == 1,
            "ddp": degrees.dp_shard == 1 and degrees.dp_replicate > 1,
            "hsdp": degrees.dp_shard > 1 and degrees.dp_replicate > 1,
            "tp": degrees.tp > 1,
            "pp": degrees.pp > 1,
            "cp": degrees.cp > 1,
            "moe": model_shape(config.model).n_experts > 0,
            "ep": degrees.ep > 1,
            "validation": config.validation.enable,
            "compile": config.training.compile,
            "full ac": ac.mode == "full",
            "per-op ac": ac.mode == "selective" and ac.selective_ac_option == "op",
            "bfloat16": config.training.mixed_precision_param == "bfloat16",
            "float8": config.float8.enable_float8_linear,
            "accumulation": degrees.accumulation_steps > 1,
            "offload": config.training.enable_cpu_offload,
            "fused optimizer": config.optimizer.fused,
            "step in backward": config.optimizer.early_step_in_backward,
            "checkpoint": bool(job.saves),
            "resume": job.first_step > 1,
            "export": job.exports,
            "hugging face": job.exports and config.checkpoint.last_save_in_hf,
            "profile": config.profiling.enable_profiling or test.profile,
            "memory estimate": config.memory_estimation.enabled,
        }
        features = {name: features.get(name, False) or is_on for name, is_on in of_job.items()}
    return [name for name, is_on in features.items() if is_on]
