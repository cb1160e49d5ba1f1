"""What `run` and `try` make of simulated GPUs, and of a machine that cannot build them."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.test_try import PROGRAMS, section, try_script
from tests.helpers import run_suite, run_tests
from torchtitan_lite.compare.runs import compare_runs
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.evidence.records import gpu_requests, read_job_records
from torchtitan_lite.launch import simulated
from torchtitan_lite.simulated_gpu import build

ASKS = ("asks", "hard_coded", "nccl", "asks default_mesh")
LEAVES_IT_TO_TORCH = ("default_backend", "default_mesh")
NEEDS_A_GPU = ("cuda_graph", "cuda_operator")
SUITE = f'[suite]\nscript = "{PROGRAMS / "defaults.py"}"\nngpu = 1\n'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    names = ("plain", *ASKS, *LEAVES_IT_TO_TORCH, *NEEDS_A_GPU)
    entries = "".join(f'[[test]]\nname = "{name}"\nargs = ["{name}"]\n' for name in names)
    for name in ("sound", "compiled"):
        entries += f'[[test]]\nname = "{name}"\nscript = "{PROGRAMS / "train.py"}"\nargs = ["{name}"]\nmax_steps = 2\n'
    return run_suite(tmp_path_factory.mktemp("simulated"), f"{SUITE}cuda_on_cpu = true\n{entries}")


def test_only_a_script_that_used_its_simulated_gpus_is_marked(run):
    assert [(run[name].status, run[name].device, run[name].cuda_on_cpu) for name in ("sound", "plain")] == [
        ("passed", "simulated", True),
        ("passed", "cpu", False),
    ]
    lines = {
        name: next(line for line in run.process.stdout.splitlines() if f"] {name} " in line)
        for name in ("sound", "plain")
    }
    assert lines["sound"].endswith(" s, on simulated GPUs)") and "simulated" not in lines["plain"]
    assert "device" not in [check.name for check in run["plain"].checks]
    assert run["sound"].jobs[0].command.endswith("# torchrun has no simulated GPUs: this uses real ones, if any")


def test_a_result_says_that_its_graphs_ran_without_triton(run):
    assert run["compiled"].status == "passed", run["compiled"].reason
    assert ["without Triton" in "".join(run[name].warnings) for name in ("compiled", "sound")] == [True, False]


@pytest.mark.parametrize("name", [*ASKS, *LEAVES_IT_TO_TORCH])
def test_the_records_tell_a_scripts_request_from_torchs_default(run, name):
    requests = gpu_requests([read_job_records(JobFolders(run.out / name, 1))])
    assert run[name].status == "failed" and requests
    assert ("program" in requests) == (name in ASKS)


@pytest.mark.parametrize("name", NEEDS_A_GPU)
def test_what_needs_a_real_gpu_is_not_blamed_on_the_script(run, name):
    assert run[name].status == "inconclusive" and "no fault of the script" in run[name].reason, run[name].reason


def test_device_simulated_fails_a_script_that_stays_on_the_cpu(tmp_path):
    test = run_suite(tmp_path, f'{SUITE}[[test]]\nname = "plain"', "--device", "simulated")["plain"]
    assert (test.status, test.device) == ("failed", "cpu") and "was to run on simulated GPUs" in test.reason


def test_try_takes_plain_cpu_ranks_when_only_torch_chose_the_gpu(tmp_path):
    run = try_script(tmp_path, "defaults.py", "--write", "suite.toml", "--", "default_backend")
    assert (run.process.returncode, {test.device for test in run.result.tests}) == (0, {"cpu"}), run.process.stdout
    assert "torch chose one by default" in section(run, "Not proved")
    assert "cuda_on_cpu" not in (tmp_path / "suite.toml").read_text()


def test_try_fails_a_tensor_on_the_wrong_device_in_a_script_that_would_pass_on_the_cpu(tmp_path):
    others = ["--use_cpu", "False", "--cpu_offload", "--offload_device", "cpu"]
    run = try_script(tmp_path, "defaults.py", "--ngpu", 1, "--", "asks", *others)
    assert run.process.returncode == 1 and "same device" in section(run, "Failed")


@pytest.mark.parametrize("flag", ["--use_cpu", "trainer.accelerator=cpu"])
def test_try_takes_plain_cpu_ranks_when_the_arguments_ask_for_them_and_gpus_break_the_script(tmp_path, flag):
    run = try_script(tmp_path, "defaults.py", "--ngpu", 1, "--", "asks", flag)
    assert (run.process.returncode, run.result.tests[0].device) == (0, "cpu"), run.process.stdout
    assert f"ask for the CPU with {flag}" in section(run, "Not proved") and "same device" in section(run, "Not proved")


def test_without_a_compiler_run_says_what_to_install(tmp_path, command, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "suite.toml").write_text(f'{SUITE}[[test]]\nname = "plain"')
    code, error = command("run", tmp_path / "out", "--suite", tmp_path / "suite.toml", "--device", "simulated")
    assert code == 2 and "there is no no-such-compiler" in error and "apt install g++" in error


def test_after_a_failed_build_try_and_its_suite_run_on_plain_cpu_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(simulated, "cache_home", lambda: tmp_path / "cache")
    monkeypatch.setattr(build, "_TORCH_FLAGS", "print('--no-such-option')")
    run = try_script(tmp_path, "defaults.py", "--ngpu", 1, "--write", "suite.toml", "--", "asks")
    assert run.process.returncode == 0 and "Trying plain CPU ranks" in run.process.stdout
    assert "did not build" in section(run, "Not proved")
    assert run_tests(tmp_path / "again", "--suite", tmp_path / "suite.toml").process.returncode == 0


def test_two_runners_share_one_build_and_neither_sees_half_of_it(tmp_path, monkeypatch):
    compiler = tmp_path / "slow.sh"
    compiler.write_text('for out; do :; done\necho >>builds\nprintf half >"$out"\nsleep 0.5\nprintf whole >"$out"\n')
    monkeypatch.setenv("CXX", f"sh {compiler}")
    monkeypatch.setattr(build, "_TORCH_FLAGS", "")
    both_need_it = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda _: build.library(tmp_path, both_need_it.wait).read_text(), range(2))
        assert list(found) == ["whole", "whole"]
    assert (tmp_path / "builds").read_text() == "\n"


def test_a_baseline_on_the_cpu_is_no_baseline_for_simulated_gpus(run):
    tests = [test.model_copy(update={"device": "cpu"}) for test in run.result.tests if test.name == "sound"]
    [caveat] = compare_runs(run.result.model_copy(update={"tests": tests}), run.result).caveats[-1:]
    assert "The device differs for sound" in caveat


def test_gpu_check_without_a_gpu_says_so_and_fails(tmp_path):
    command = [sys.executable, PROGRAMS.parents[2] / "scripts/gpu_check.py", tmp_path]
    process = subprocess.run(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert process.returncode == 1 and "torch sees no GPU" in process.stderr
