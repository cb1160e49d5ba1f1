"""Scripts that name CUDA, on CPU ranks."""

import ast
import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_suite

PROGRAMS = Path(__file__).parent / "programs"
NAMED_IN_THE_ERROR = {
    "cuda_graph": "a CUDA graph",
    "cuda_only_operator": "the operator uses.fused.default, which has no CPU kernel,",
    "cuda_extension": "the CUDA extension fast_norm",
    "driver_call": "torch.cuda.memory.caching_allocator_alloc",
    "triton_kernel": "the Triton kernel add_kernel",
}
USES = [node.name for node in ast.parse((PROGRAMS / "uses.py").read_text()).body if isinstance(node, ast.FunctionDef)]

SUITE = f"""
[suite]
cwd = '{PROGRAMS}'
script = '{PROGRAMS}/train.py'
ngpu = 2

[[test]]
name = "uses"
script = '{PROGRAMS}/uses.py'
args = ["{{output_dir}}"]
cuda_on_cpu = true
replicas = false

[[test]]
name = "written_for_cpu"
args = ["cpu gloo"]

[[test]]
name = "written_for_cuda"
args = ["cuda nccl"]
cuda_on_cpu = true
preload = ["asks_for_a_gpu"]
matches = "written_for_cpu"

[[test]]
name = "turned_off"
args = ["cuda gloo"]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("cuda_on_cpu"), SUITE, env={"PYTHONPATH": f"{ROOT}:{PROGRAMS}"})


def outcomes(run, use):
    return [json.loads((run.out / "uses" / f"rank{rank}.json").read_text())[use] for rank in range(2)]


@pytest.mark.parametrize("use", [use for use in USES if use not in NAMED_IN_THE_ERROR])
def test_a_use_of_cuda_gets_its_cpu_meaning(run, use):
    assert outcomes(run, use) == ["ok", "ok"]


@pytest.mark.parametrize("use", NAMED_IN_THE_ERROR)
def test_what_has_no_cpu_meaning_is_named(run, use):
    if use == "triton_kernel" and not find_spec("triton"):
        pytest.skip("Triton comes only with a CUDA build of torch")
    assert outcomes(run, use)[0].startswith(f"NeedsGpuError: {NAMED_IN_THE_ERROR[use]} needs a real GPU")


def test_a_cuda_script_trains_exactly_as_its_cpu_twin(run):
    cuda, cpu = run["written_for_cuda"], run["written_for_cpu"]
    assert (cuda.status, len(cuda.steps), cuda.warnings) == ("passed", 3, []), cuda.reason
    assert (cuda.steps, cuda.collectives_per_step) == (cpu.steps, cpu.collectives_per_step)


def test_results_say_when_it_was_on(run):
    assert [test.name for test in run.result.tests if test.cuda_on_cpu] == ["uses", "written_for_cuda"]
    assert "cuda_on_cpu" in next(line for line in run.process.stdout.splitlines() if "] written_for_cuda" in line)


def test_other_tests_of_the_run_see_no_gpu(run):
    assert (run["turned_off"].status, run["turned_off"].steps) == ("failed", [])
