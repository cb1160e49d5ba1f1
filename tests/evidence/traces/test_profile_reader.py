"""`titan-test profile` on files from any job."""

import gzip
import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from tests.helpers import ROOT, titan_test

# Public traces with known answers, which are not ours to ship: pytorch/kineto's and HolisticTraceAnalysis's.
PUBLIC_TRACES = ROOT.parent / "shared" / "traces"
needs_public_traces = pytest.mark.skipif(not PUBLIC_TRACES.is_dir(), reason="the public GPU traces are not here")


def read_profile(path):
    process = titan_test("profile", path, "--json")
    assert process.returncode == 0, process.stderr
    summary = json.loads(process.stdout)
    return summary, {op["name"]: op for op in summary["ops"]}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        for _ in range(3):
            with record_function("a step"):
                model(torch.ones(4, 2, 16)).sum().backward()
                optimizer.step()
    profiler.export_chrome_trace(str(path := tmp_path_factory.mktemp("live") / "trace.json"))
    return path, profiler.key_averages()


def test_self_times_equal_key_averages(live):
    path, averages = live
    summary, ops = read_profile(path)
    assert set(ops) == {row.key for row in averages} and len(ops) > 40
    for row in averages:
        op = ops[row.key]
        theirs = (row.count, row.self_cpu_time_total, row.cpu_time_total)
        assert (op["calls"], op["self_cpu_us"], op["cpu_us"]) == pytest.approx(theirs, abs=0.01), row.key
    assert summary["self_cpu_us"] == pytest.approx(averages.self_cpu_time_total, abs=0.1)


def test_a_gzipped_trace_gives_the_same_times(live, tmp_path):
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(live[0].read_bytes()))
    assert read_profile(tmp_path / "trace.json.gz") == read_profile(live[0])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_cut_short_gives_what_is_there(live, tmp_path, pack):
    data = pack(live[0].read_bytes())
    (tmp_path / "cut.json").write_bytes(data[: len(data) // 3])
    process = titan_test("profile", tmp_path / "cut.json")
    assert process.returncode == 0 and "aten::" in process.stdout and "is cut short" in process.stderr


@pytest.mark.parametrize("command", ["profile", "compile-trace"])
def test_another_kind_of_file_gets_a_clear_error(command):
    process = titan_test(command, ROOT / "pyproject.toml")
    assert process.returncode == 2 and "pyproject.toml: not a " in process.stderr


@pytest.mark.parametrize("categories", [("Operator", "Runtime", "Kernel"), ("cpu_op", "cuda_runtime", "kernel")])
def test_a_kernel_counts_once_for_the_innermost_operator(tmp_path, categories):
    operator, runtime, kernel = categories
    rows = [
        (operator, "outer", 1, 0, 100),
        (operator, "inner", 1, 10, 50),
        (runtime, "cudaLaunchKernel", 1, 20, 5),
        (kernel, "gemm", 7, 200, 30),
        ("gpu_user_annotation", "outer", 7, 200, 30),
    ]
    keys = ("cat", "name", "tid", "ts", "dur")
    events = [{"ph": "X", "args": {"correlation": 9}, **dict(zip(keys, row, strict=True))} for row in rows]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    summary, ops = read_profile(tmp_path / "trace.json")
    assert (summary["self_cpu_us"], summary["self_device_us"]) == (100, 30)
    assert [(ops[name]["self_device_us"], ops[name]["device_us"]) for name in ("outer", "inner")] == [(0, 30), (30, 30)]


@needs_public_traces
def test_resnet_gives_kinetos_own_times():
    summary, ops = read_profile(PUBLIC_TRACES / "kineto_resnet50_workers0.pt.trace.json.gz")
    known = json.loads((PUBLIC_TRACES / "kineto_resnet50_workers0.expected_ops.json").read_text())["data"]
    assert summary["self_device_us"] == 603_558
    assert {row["name"]: ops[row["name"]]["self_device_us"] for row in known} == {
        row["name"]: row["device_self_duration"] for row in known
    }


@needs_public_traces
def test_alexnet_gives_the_known_times():
    summary, ops = read_profile(PUBLIC_TRACES / "hta_alexnet.pt.trace.json.gz")
    assert summary["self_device_us"] == 66_203
    largest = [ops[f"aten::{name}"]["self_device_us"] for name in ("copy_", "cudnn_convolution", "addmm")]
    assert largest == [55_503, 5_375, 2_664]
