"""torchtitan's integration tests, on its own trainer. TORCHTITAN names your checkout.

TORCHTITAN=~/torchtitan titan-test run outputs --suite examples/torchtitan/suite.py --ngpu 8 --tag features
"""

import os
import re
import sys
from pathlib import Path

from torchtitan_lite import OverrideDefinitions

# Short sequences suit the CPU. Simulated GPUs have no CUDA graphs.
SMALL = "--training.max_context_length 32 --training.num_tokens_per_microbatch_per_dp_rank 64"
COMMON = f"{SMALL} --training.disable_cuda_graphs --debug.seed 0 --dump_folder {{output_dir}}/checkpoint"
# The first would take hundreds of microbatches of that size, and the second's conversations are longer.
RESIZED = {
    "gradient_accumulation": "--training.num_tokens_per_train_step 256",
    "sft": "--training.max_context_length 512 --training.num_tokens_per_microbatch_per_dp_rank 512",
}
PRELOAD = ["torchao", "datasets", "grain.python", "spmd_types", "tyro", "torch._inductor.compile_fx"]


def build_test_list():
    checkout = Path(os.environ.get("TORCHTITAN", ".")).expanduser().absolute()
    if not (checkout / "tests" / "integration_tests" / "features.py").is_file():
        raise FileNotFoundError(f"{checkout} is not a checkout of torchtitan; set TORCHTITAN to one")
    sys.path.insert(0, str(checkout))
    from tests.integration_tests.features import build_features_test_list
    from tests.integration_tests.models import build_model_tests_list

    lists = {"features": build_features_test_list(), "models": build_model_tests_list()}
    return [convert(test, tag, checkout) for tag, tests in lists.items() for test in tests]


def convert(test, tag, checkout):
    jobs = [
        [f"--module {config.__module__} --config {config.__name__}", *extra, COMMON]
        for config, extra in zip(test.configs, test.override_args, strict=True)
    ]
    if test.test_name in RESIZED:
        jobs = [[*job, RESIZED[test.test_name]] for job in jobs]
    keys = {}
    if test.test_name == "seed_checkpoint":
        keys["expect"] = {"steps": 0}
    elif test.test_name == "model_only_hf_checkpoint":  # Its second job names a folder of torchtitan's own runner.
        jobs[1].append("--checkpoint.initial_load_path {output_dir}/checkpoint/hf_checkpoint/step-10")
    elif not any(re.search("checkpoint|save|validation", config.__name__) for config in test.configs):
        keys["max_steps"] = 2  # The others need all their steps, to save or to validate.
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
