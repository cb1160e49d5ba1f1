"""torchtitan's integration tests, on its own trainer. TORCHTITAN names your checkout.

TORCHTITAN=~/torchtitan titan-test run outputs --suite examples/torchtitan/suite.py --ngpu 8 --tag features
"""

import logging
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

from torchtitan_lite import OverrideDefinitions

# Simulated GPUs have no CUDA graphs.
COMMON = "--training.disable_cuda_graphs --debug.seed 0 --dump_folder {output_dir}/checkpoint"
AXES = ["data_parallel_replicate", "data_parallel_shard", "tensor_parallel", "context_parallel", "pipeline_parallel"]
# Type checking refuses a mesh of one rank.
ONE_RANK = [f"--parallelism.{axis}_degree 1" for axis in [*AXES, "expert_parallel"]] + ["--debug.no-spmd-typechecking"]
PRELOAD = ["torchao", "datasets", "grain.python", "spmd_types", "tyro", "torch._inductor.compile_fx"]


def build_test_list():
    checkout = Path(os.environ.get("TORCHTITAN", ".")).expanduser().absolute()
    if not (checkout / "tests" / "integration_tests" / "features.py").is_file():
        raise FileNotFoundError(f"{checkout} is not a checkout of torchtitan; set TORCHTITAN to one")
    sys.path.insert(0, str(checkout))
    from tests.integration_tests.features import build_features_test_list
    from tests.integration_tests.models import build_model_tests_list

    lists = {"features": build_features_test_list(), "models": build_model_tests_list()}
    logging.disable(logging.WARNING)  # Each config warns as it is built, and does so again in its job's log.
    try:
        return [convert(one, tag, checkout) for tag, tests in lists.items() for test in tests for one in apart(test)]
    finally:
        logging.disable(logging.NOTSET)


def needs_every_step(test):
    return any(re.search("checkpoint|save|validation", config.__name__) for config in test.configs)


def apart(test):
    """Only a test of one job is compared with one rank, so jobs that share no checkpoint become tests of their own."""
    if needs_every_step(test):
        return [test]
    return [
        replace(test, test_name=test.test_name + f"-{n}" * (n > 1), configs=[config], override_args=[extra])
        for n, (config, extra) in enumerate(zip(test.configs, test.override_args, strict=True), 1)
    ]


def small_batch(test, config):
    """Options for a batch that suits the CPU. They name the step's total, so that one rank accumulates as much."""
    layout, training = config.parallelism, config.training
    context = 512 if "sft" in test.test_name else 32  # Its conversations are longer.
    # Context parallelism gives each rank two of FlexAttention's blocks.
    tokens = max(64, context, 256 * layout.context_parallel_degree if layout.context_parallel_degree > 1 else 0)
    model_ranks = layout.tensor_parallel_degree * layout.context_parallel_degree * layout.pipeline_parallel_degree
    microbatches = layout.num_pp_microbatches if layout.pipeline_parallel_degree > 1 else 1
    accumulation = 2 if training.num_tokens_per_train_step > 0 else 1
    total = tokens * microbatches * accumulation * test.ngpu // model_ranks
    return (
        f"--training.max_context_length {context} --training.num_tokens_per_microbatch_per_dp_rank {tokens} "
        f"--training.num_tokens_per_train_step {total}"
    )


def convert(test, tag, checkout):
    try:
        batches = [small_batch(test, config()) for config in test.configs]
    except ModuleNotFoundError as missing:
        return OverrideDefinitions([[]], test.test_descr, test.test_name, skip=str(missing), tags=[tag])
    jobs = [
        [f"--module {config.__module__} --config {config.__name__}", *extra, COMMON, batch]
        for config, extra, batch in zip(test.configs, test.override_args, batches, strict=True)
    ]
    keys = {"reference_args": ONE_RANK} if test.ngpu > 1 and len(jobs) == 1 else {}
    if test.test_name == "seed_checkpoint":
        keys["expect"] = {"steps": 0}
    elif test.test_name == "model_only_hf_checkpoint":  # Its second job names a folder of torchtitan's own runner.
        jobs[1].append("--checkpoint.initial_load_path {output_dir}/checkpoint/hf_checkpoint/step-10")
    elif not needs_every_step(test):
        keys["max_steps"] = 2
    return OverrideDefinitions(
        jobs,
        test.test_descr,
        test.test_name,
        test.ngpu,
        disabled=test.disabled,
        module="torchtitan.train",
        cwd=checkout,
        cuda_on_cpu=True,
        preload=PRELOAD,
        tags=[tag],
        **keys,
    )
