"""The planted faults, each with the check and the step that must catch it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_lite.results.model import TestResult

HERE = Path(__file__).parent
PP = "--experimental.pipeline_parallel_degree 2"
BF16 = "--training.mixed_precision_param bfloat16"
FLOAT8 = "--float8.enable_float8_linear"
EXPERTS = "--model.flavor debugmodel_moe --experimental.expert_parallel_degree 2 --training.steps 2"
EXPORT = "--checkpoint.enable_checkpoint --checkpoint.model_weights_only"


@dataclass(frozen=True)
class Fault:
    description: str
    planted: str
    """A function of plant.py."""
    check: str
    step: int | None
    """None for a fault that belongs to no step."""
    overrides: str = ""
    ngpu: int = 2
    resume_at: tuple[int, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    variant: str = ""

    @property
    def name(self) -> str:
        return self.planted + self.variant


def _off_by(factor: float, precision: str, overrides: str = "") -> Fault:
    description = f"One gradient {100 * (factor - 1):g}% too large, {precision}"
    env = {"FACTOR": str(factor)}
    return Fault(description, "one_gradient_off", "matches", 1, overrides, env=env, variant=f"_{precision}")


FAULTS = [
    Fault("Gradients summed over the data-parallel ranks", "gradients_summed", "matches", 1),
    Fault("The same in bfloat16", "gradients_summed", "matches", 1, BF16, variant="_bfloat16"),
    Fault("A pipeline's microbatches not averaged", "microbatches_not_averaged", "matches", 1, PP),
    Fault(
        "Accumulated gradients rescaled on every pass",
        "rescaled_on_every_pass",
        "matches",
        1,
        f"{PP} --training.batch_size 4",
    ),
    Fault("Clipping by each pipeline stage's own norm", "clipped_per_stage", "matches", 1, PP),
    Fault(
        "Norm gradients not reduced under sequence parallel",
        "norm_gradients_not_reduced",
        "replicas",
        1,
        "--training.tensor_parallel_degree 2",
    ),
    Fault(
        "One bit of one DDP replica drifts",
        "one_replica_drifts",
        "replicas",
        4,
        "--training.data_parallel_shard_degree 1 --training.data_parallel_replicate_degree 2",
    ),
    Fault("Every rank reads the same data", "same_data_on_every_rank", "matches", 1),
    Fault(
        "Positions wrong under context parallel",
        "positions_restart_on_each_rank",
        "matches",
        1,
        "--experimental.context_parallel_degree 2",
    ),
    Fault(
        "Expert gradients scaled by the wrong group",
        "expert_gradients_scaled_by_the_wrong_group",
        "matches",
        1,
        EXPERTS,
    ),
    Fault(
        "Tokens returned from their experts in the wrong order",
        "tokens_returned_in_the_wrong_order",
        "matches",
        1,
        EXPERTS,
    ),
    Fault("The balancing loss taken from one rank", "balancing_loss_of_one_rank", "matches", 1, EXPERTS),
    Fault(
        "Padded validation samples counted twice",
        "padded_samples_counted",
        "validation_loss",
        2,
        "--validation.enable --validation.freq 2 --training.steps 2",
    ),
    Fault("A gradient's rows in reverse order", "gradient_rows_swapped", "matches", 1, ngpu=1),
    Fault("Gradients never cleared", "gradients_never_cleared", "matches", 2, ngpu=1),
    Fault("A NaN in one gradient", "gradient_not_finite", "trained", 6, ngpu=1),
    Fault("The schedule one step ahead", "schedule_one_step_ahead", "matches", 1, ngpu=1),
    Fault("Weight decay lost", "weight_decay_lost", "matches", 1, ngpu=1),
    _off_by(1.001, "float32"),
    _off_by(1.02, "bfloat16", BF16),
    _off_by(1.2, "float8", FLOAT8),
    Fault(
        "An uneven shard loses a row on resume",
        "uneven_shard_loses_a_row",
        "resume",
        5,
        "--model.vocab_size 257",
        resume_at=(4,),
    ),
    Fault("Only the second resume is wrong", "position_counted_from_the_resume", "resume", 5, "", 1, (2, 4)),
    Fault("The schedule not restored in warm-up", "schedule_not_restored", "resume", 3, "", 1, (2,)),
    Fault("Optimizer state not restored", "optimizer_not_restored", "resume", 5, "", 1, (4,)),
    Fault("Random state not restored", "random_state_not_restored", "resume", 5, "--model.dropout 0.1", 1, (4,)),
    Fault("Stages' optimizer state collides", "stages_share_optimizer_keys", "resume", 5, PP, resume_at=(4,)),
    Fault("An export in another dtype", "export_in_another_dtype", "export", 10, f"{BF16} {EXPORT}", 1),
    Fault("An export with one weight transposed", "export_transposed", "export", 10, EXPORT, 1),
    Fault(
        "A Hugging Face export with unpermuted rotary weights",
        "rotary_weights_not_permuted",
        "export",
        10,
        f"{EXPORT} --checkpoint.last_save_in_hf",
        1,
    ),
    Fault(
        "The checkpoint interval ignored",
        "interval_ignored",
        "checkpoints",
        None,
        "--checkpoint.enable_checkpoint --checkpoint.interval 4",
        1,
    ),
    Fault("Compile silently off", "compile_does_nothing", "feature:compile", None, "--training.compile", 1),
    Fault("Recomputation silently off", "recomputation_does_nothing", "feature:activation_checkpointing", None, "", 1),
    Fault("bfloat16 silently off", "bfloat16_does_nothing", "feature:dtype", None, BF16, 1),
    Fault(
        "A recompile for each new length", "recompiles_for_each_length", "max_recompiles", 2, "--training.compile", 1
    ),
    Fault("Exit 0 after 7 of 10 steps", "ends_early", "trained", 8, ngpu=1),
]


def suite_text(faults: Iterable[Fault]) -> str:
    config = HERE.parent.parent / "train_configs" / "debug_model.toml"
    lines = ["[suite]", f"config = {json.dumps(str(config))}"]
    for fault in faults:
        env = ", ".join(f'{name} = "{value}"' for name, value in {"FAULT": fault.planted, **fault.env}.items())
        lines += [
            "[[test]]",
            f'name = "{fault.name}"',
            f"ngpu = {fault.ngpu}",
            f"overrides = {json.dumps([fault.overrides] if fault.overrides else [])}",
            f"hooks = [{json.dumps(f'{HERE}/plant.py:at_each_step')}]",
            f"env = {{ {env} }}",
            *([f"resume_at = {list(fault.resume_at)}"] if fault.resume_at else []),
            *(["expect = { max_recompiles = 0 }"] if "--training.compile" in fault.overrides else []),
        ]
    return "\n".join(lines)


def failed_checks(result: TestResult) -> list[str]:
    return [check.name for check in result.checks if check.passed is False]


def first_step(result: TestResult) -> int | None:
    if result.divergence:
        return result.divergence.step
    ranks = result.compile.ranks if result.compile else []
    return min((recompile.step for rank in ranks for recompile in rank.recompiles if recompile.step), default=None)


def caught_as_planned(fault: Fault, result: TestResult) -> bool:
    return result.status == "failed" and fault.check in failed_checks(result) and first_step(result) == fault.step
