"""`run --fake-world`: one step on simulated ranks, never reported as training."""

import re

import pytest

from tests.helpers import DEBUG_MODEL, run_suite, titan_test

SCRIPT = """
import sys
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mode, ranks = sys.argv[1], int(sys.argv[2])
model = torch.nn.Linear(64, 64)
if mode == "ddp":
    dist.init_process_group("gloo")
    dist.barrier(dist.new_group(backend="gloo"))
    model = torch.nn.parallel.DistributedDataParallel(model)
else:
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("copies", "shards")))
assert dist.get_world_size() == ranks == 16
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while mode != "idle":
    model(torch.ones(4, 256 // ranks if mode == "only_4_ranks" else 64)).sum().backward()
    optimizer.step()
"""
SUITE = f"""
[[test]]
name = "experts"
config = '{DEBUG_MODEL}'
ngpu = 8
model_flavor = "debugmodel_moe"
resume_at = [2]
overrides = [
    "--parallelism.pipeline_parallel_degree 2 --parallelism.tensor_parallel_degree 2",
    "--parallelism.expert_parallel_degree 2 --compile.enable",
]
expect = {{ max_recompiles = 0 }}

[[test]]
name = "script"
script = "train.py"
matrix = {{ mode = {{ ddp = "ddp {{ngpu}}", hsdp = "hsdp {{ngpu}}", idle = "idle 16", shape = "only_4_ranks 16" }} }}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dry")
    (folder / "train.py").write_text(SCRIPT)
    return run_suite(folder, SUITE, "--fake-world", "16")


@pytest.mark.parametrize("name", ["experts", "script-mode_ddp", "script-mode_hsdp"])
def test_a_sound_test_is_reported_as_a_fake_world_with_its_memory(run, name):
    result = run[name]
    assert result.status == "passed", result.reason
    assert (result.fake_world, result.steps, len(result.jobs[0].exit_codes)) == (16, [], 1)
    assert run.check(name, "trained").passed is None
    assert float(re.fullmatch(r"fake world of 16 .* about (.+) MiB", result.reason)[1]) > 0
    assert "a fake world that trained nothing" in run.process.stdout


def test_a_shape_that_is_wrong_only_on_that_many_ranks_fails(run):
    assert run["script-mode_shape"].status == "failed" and "4x16" in run["script-mode_shape"].reason


def test_a_script_that_takes_no_step_fails(run):
    assert run.check("script-mode_idle", "dry_run").passed is False


def test_a_config_that_does_not_fit_is_refused(run):
    process = titan_test("run", run.out, "--suite", run.out.parent / "suite.toml", "--fake-world", 64)
    assert process.returncode == 2 and "global_batch_size 8 is not a multiple of 16" in process.stderr


def test_a_fake_world_does_not_count_as_a_pass_for_last_failed(run):
    flags = "--suite", run.out.parent / "suite.toml", "--last-failed", "--dry-run"
    assert "# script-mode_ddp" in titan_test("run", run.out, *flags).stdout
