"""What a script gets from simulated GPUs."""

import ast
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.helpers import run_suite

USES = Path(__file__).parent / "programs" / "uses.py"
NAMED_IN_THE_ERROR = {
    "cuda_graph": "a CUDA graph",
    "cuda_only_operator": "the operator aten::_masked_scale, which has no CPU kernel,",
    "cuda_extension": "the CUDA extension fast_norm",
    "driver_call": "torch._C._cuda_cudaCachingAllocator_raw_alloc",
    "triton_kernel": "the Triton kernel add_kernel",
    "deepspeed_extension": "DeepSpeed's CUDA extension fused_lamb",
    "hub_kernel": "the Hub kernel kernels-community/flash-attn3",
}
OPTIONAL_PACKAGES = {
    "triton_kernel": "triton",  # It comes only with a CUDA build of torch.
    "deepspeed_adam": "deepspeed",
    "deepspeed_extension": "deepspeed",
    "hub_kernel": "kernels",
}
FUNCTIONS = [node.name for node in ast.parse(USES.read_text()).body if isinstance(node, ast.FunctionDef)]
SUPPORTED = [name for name in FUNCTIONS if name not in (*NAMED_IN_THE_ERROR, "raises", "same_as_on_the_cpu")]

SUITE = f"""
[suite]
ngpu = 2
args = ["{{output_dir}}"]

[[test]]
name = "uses"
script = '{USES}'
cuda_on_cpu = true
replicas = false

[[test]]
name = "turned_off"
script = "no_gpu.py"
expect.steps = 0
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    (folder / "no_gpu.py").write_text("import torch\nassert not torch.cuda.is_available()")
    return run_suite(folder, SUITE)


def outcomes(run, use):
    if use in OPTIONAL_PACKAGES and not find_spec(OPTIONAL_PACKAGES[use]):
        pytest.skip(f"{OPTIONAL_PACKAGES[use]} is not installed")
    return [json.loads((run.out / "uses" / f"rank{rank}.json").read_text())[use] for rank in range(2)]


@pytest.mark.parametrize("use", SUPPORTED)
def test_a_use_of_cuda_works_as_on_a_gpu(run, use):
    if use == "fused_adam_with_narrow_moments" and torch.__version__ < "2.12":  # Its own optimizer refuses them.
        assert all("the same dtype" in outcome for outcome in outcomes(run, use))
    else:
        assert outcomes(run, use) == ["ok", "ok"]


@pytest.mark.parametrize("use", NAMED_IN_THE_ERROR)
def test_what_has_no_cpu_meaning_is_named(run, use):
    assert outcomes(run, use)[0].startswith(f"NotImplementedError: {NAMED_IN_THE_ERROR[use]} needs a real GPU")


def test_other_tests_of_the_run_see_no_gpu(run):
    assert (run["turned_off"].status, run["turned_off"].device) == ("passed", "cpu")
