"""The parts of a result that come from a test's definition."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from torchtitan_lite.core.secrets import hide, secret_values
from torchtitan_lite.results.model import TestResult
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.suite.trainer_runs import TrainerRun

NOT_RUN = "the run ended before this test did"
_IDENTIFIERS = frozenset({"name", "status", "kind", "folder", "logs"})


def blank_result(test: TestDefinition, runs: Sequence[TrainerRun], rerun: Sequence[str]) -> TestResult:
    return TestResult(
        name=test.name,
        status="skipped" if test.skip else "interrupted",
        reason=test.skip or NOT_RUN,
        ngpu=test.ngpu,
        description=test.description,
        tags=list(test.tags),
        features=_features(test, runs) if runs else list(test.tags),
        suite_file=str(test.suite_file) if test.suite_file else None,
        suite_line=test.suite_line,
        rerun=shlex.join([*rerun, "--test", test.name]) if rerun else None,
    )


def without_secrets(result: TestResult, test: TestDefinition) -> TestResult:
    secrets = secret_values(os.environ) + secret_values({**test.env, "remote cache": test.remote_cache or ""})

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in _IDENTIFIERS else cleaned(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cleaned(item) for item in value]
        if isinstance(value, str):
            # A file name that is not valid UTF-8 would stop the JSON from being written.
            return hide(value, secrets).encode(errors="replace").decode()
        return value

    return TestResult.model_validate(cleaned(result.model_dump()))


def _features(test: TestDefinition, runs: Sequence[TrainerRun]) -> list[str]:
    features: dict[str, bool] = {}
    for run in runs:
        config, degrees, ac = run.config, run.degrees, run.config.activation_checkpoint
        of_run = {
            "fsdp": degrees.dp_shard > 1 and degrees.dp_replicate == 1,
            "ddp": degrees.dp_shard == 1 and degrees.dp_replicate > 1,
            "hsdp": degrees.dp_shard > 1 and degrees.dp_replicate > 1,
            "tp": degrees.tp > 1,
            "pp": degrees.pp > 1,
            "cp": degrees.cp > 1,
            "compile": config.training.compile,
            "full ac": ac.mode == "full",
            "per-op ac": ac.mode == "selective" and ac.selective_ac_option == "op",
            "bfloat16": config.training.mixed_precision_param == "bfloat16",
            "float8": config.float8.enable_float8_linear,
            "accumulation": degrees.accumulation_steps > 1,
            "offload": config.training.enable_cpu_offload,
            "fused optimizer": config.optimizer.fused,
            "step in backward": config.optimizer.early_step_in_backward,
            "checkpoint": bool(run.saves),
            "resume": run.steps.start > 1,
            "export": run.exports,
            "profile": config.profiling.enable_profiling or test.profile,
            "memory estimate": config.memory_estimation.enabled,
        }
        features = {name: features.get(name, False) or is_on for name, is_on in of_run.items()}
    return [name for name, is_on in features.items() if is_on]
