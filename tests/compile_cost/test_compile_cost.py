"""`titan-test compile-cost`, on stock torch and with a slow partitioner planted."""

import json
import re

import pytest

from tests.evidence.traces.suites import PROGRAMS
from tests.helpers import titan_test

OWN = """
import torch
from torchtitan_lite import CompileBenchmark

def sines(size):
    def forward(x):
        for _ in range(size):
            x = x.sin()
        return x
    return forward, [torch.ones(2)]

def build_benchmarks():
    return [CompileBenchmark("sines", sines, (4, 8), backend="eager")]
"""


def cost(folder, *flags):
    return titan_test("compile-cost", "--count", "calls", *flags, cwd=folder)


def counts(process):
    return [int(count.replace(",", "")) for count in re.findall(r"nodes +([\d,]+)", process.stdout)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cost")
    (folder / "own.py").write_text(OWN)
    return folder


@pytest.fixture(scope="module")
def first(folder):
    return cost(folder, "--update", "--benchmarks", "own.py")


def test_stock_torch_passes_and_a_benchmark_with_no_entry_does_not_gate(first, folder):
    assert first.returncode == 0, first.stdout + first.stderr
    assert first.stdout.count("no expected count yet") == 11
    [(key, written)] = json.loads((folder / "compile_cost.json").read_text())["counts"].items()
    assert re.fullmatch(r"calls, torch 2\.\S+, python 3\.\d+", key)
    assert list(written) == ["llama_block", "context_parallel", "fusible_chains", "sines"]


def test_counts_repeat_and_one_above_the_margin_fails(first, folder):
    expected = json.loads((folder / "compile_cost.json").read_text())
    [written] = expected["counts"].values()
    written["sines"]["8"] = int(written["sines"]["8"] / 1.05)
    (folder / "lower.json").write_text(json.dumps(expected))
    again = cost(folder, "--expected", "lower.json", "--benchmarks", "own.py", "--only", "fusible_chains,sines")
    assert counts(again) == pytest.approx(counts(first)[-5:], rel=1e-3)
    assert again.returncode == 1 and again.stdout.endswith("failed: sines\n") and "5.0% more" in again.stdout


def test_without_the_partitioners_duplicate_check_the_growth_fails_by_itself(tmp_path):
    process = cost(tmp_path, "--benchmarks", PROGRAMS / "slow_partitioner.py", "--only", "fusible_chains")
    assert process.returncode == 1, process.stdout + process.stderr
    assert "the count grows faster than the graph" in process.stdout
    assert len(counts(process)) == 2, "the last size would take minutes"


def test_the_process_that_forks_runs_no_backward_pass(tmp_path):
    """On a CUDA build that would start autograd's threads, and every benchmark with a gradient would fail."""
    spy = """
import os
from torch.autograd import Variable

class Engine:
    def __getattr__(self, name, engine=Variable._execution_engine, parent=os.getpid()):
        if name == "run_backward":
            print("backward in the", "parent" if os.getpid() == parent else "fork", flush=True)
        return getattr(engine, name)

Variable._execution_engine = Engine()
"""
    own = OWN.replace("torch.ones(2)", "torch.ones(2, requires_grad=True)")
    (tmp_path / "own.py").write_text(own + spy)
    process = cost(tmp_path, "--benchmarks", "own.py", "--only", "sines")
    assert process.returncode == 0, process.stdout + process.stderr
    assert set(re.findall(r"backward in the (\w+)", process.stderr)) == {"fork"}


def test_an_error_in_the_backend_is_named(tmp_path):
    backend = """
@torch._dynamo.register_backend
def broken(graph, inputs):
    raise ValueError("no kernel for sin")
"""
    (tmp_path / "own.py").write_text(OWN.replace('"eager"', '"broken"') + backend)
    process = cost(tmp_path, "--benchmarks", "own.py", "--only", "sines")
    assert process.returncode == 1 and "ValueError: no kernel for sin" in process.stdout, process.stdout


def test_a_duplicate_name_is_refused(folder):
    process = cost(folder, "--benchmarks", "own.py", "--benchmarks", "own.py")
    assert process.returncode == 2 and "already a benchmark named 'sines'" in process.stderr
