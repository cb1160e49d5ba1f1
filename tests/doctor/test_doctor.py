import re
from dataclasses import replace

import pytest

from tests.helpers import titan_test
from torchtitan_lite.doctor import jobs, machine
from torchtitan_lite.launch.simulated import device_library
from torchtitan_lite.results.storage import load_results

CUDA_BUILD = machine.Torch("2.13.0+cu130", "CUDA 13.0", True, [], "")


@pytest.fixture(scope="module")
def no_compiler(tmp_path_factory):
    """A machine whose only problem is the compiler, which also spares this test a compile."""
    folder = tmp_path_factory.mktemp("doctor")
    device_library(None, print)  # Once built, simulated GPUs need no compiler.
    process = titan_test(
        "doctor", "--device", "cpu", cwd=folder, env={"CXX": "no-such-compiler", "TMPDIR": str(folder)}
    )
    [out] = folder.glob("titan-test-doctor-*/out")
    return process, load_results(out)


def test_each_known_job_gets_its_verdict_and_a_problem_gets_a_fix(no_compiler):
    process, _ = no_compiler
    assert process.returncode == 1
    assert re.findall(r"^problem +(\w+)", process.stdout, re.MULTILINE) == ["compiler"], process.stdout
    assert "fix: install g++" in process.stdout and "1 problem found" in process.stdout
    for subject in (
        "torch",
        "isolation",
        "warm fork",
        "backend",
        "profiler",
        "flight recorder",
        "a wrong job",
        "a hung job",
        "simulated GPUs",
    ):
        assert re.search(rf"^ok +{subject} ", process.stdout, re.MULTILINE)
    assert re.search(
        r"^ok +a correct job +passed; rounding errors: .*gradient \d\.\de-0[5-9]", process.stdout, re.MULTILINE
    )


@pytest.mark.parametrize(
    ("test", "change", "subjects"),
    [
        ("reference", {"status": "failed"}, ["warm fork"]),
        ("correct", {"status": "failed"}, ["a correct job"]),
        ("correct", {"collectives_per_step": None}, ["backend"]),
        ("profiled", {"profile": None}, ["profiler"]),
        ("profiled", {"device": "cuda"}, ["profiler"]),
        ("wrong", {"status": "passed"}, ["a wrong job"]),
        ("hung", {"culprit_ranks": [0]}, ["a hung job"]),
        ("hung", {"diagnosis": None}, ["flight recorder"]),
    ],
)
def test_a_wrong_verdict_is_a_problem(no_compiler, test, change, subjects):
    _, result = no_compiler
    tests = [one.model_copy(update=change) if one.name == test else one for one in result.tests]
    rows = jobs.job_rows(result.model_copy(update={"tests": tests}), "no compiler")
    assert [row.subject for row in rows if row.status == "problem" and row.subject != "compiler"] == subjects


@pytest.mark.parametrize(
    ("torch", "device", "has_driver", "status", "text"),
    [
        (replace(CUDA_BUILD, gpus=["H100"] * 2), "auto", True, "ok", "2 x H100"),
        (CUDA_BUILD, "auto", False, "ok", "ranks run on the CPU"),
        (CUDA_BUILD, "cuda", False, "problem", "no GPU driver"),
        (replace(CUDA_BUILD, toolkit=None), "auto", True, "problem", "torch is a CPU build"),
        (replace(CUDA_BUILD, warning="The NVIDIA driver is too old"), "auto", True, "problem", "too old"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_a_problem(torch, device, has_driver, status, text):
    row = machine.gpu_row(torch, device, has_driver, are_hidden=False)
    assert row.status == status and text in row.detail and bool(row.fix) == (status == "problem")


def test_simulated_gpus_that_cannot_be_built_are_a_problem(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(machine, "ask_torch", lambda: CUDA_BUILD)
    code, table = command("doctor", "--device", "simulated")
    assert code == 1 and re.search(r"^problem +simulated GPUs .*apt install g\+\+", table, re.MULTILINE)


def test_an_old_torch_and_missing_shared_memory_are_problems(tmp_path):
    assert machine.torch_row(replace(CUDA_BUILD, version="2.9.1")).fix == "install torch 2.11 or later"
    assert next(machine.space_rows(tmp_path, tmp_path / "absent")).status == "problem"
