"""The readers on a plain PyTorch program's dump, and on any damage to a trace."""

import gzip
import json
import os
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.evidence.traces.suites import PROGRAMS
from tests.helpers import titan_test
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.records import PROBE_SPAN
from torchtitan_lite.evidence.traces.compile import read_records, summarize_compile_files
from torchtitan_lite.evidence.traces.files import shrink_traces
from torchtitan_lite.evidence.traces.profile import summarize_profile_files
from torchtitan_lite.evidence.traces.reading import TraceInput

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
values = st.sampled_from(["X", "B", "E", "cpu_op", "kernel", "gloo:all_reduce", "PP:0F", "\ud800", -1, 1e30, [], {}])
values |= st.integers(0, 50) | st.floats() | st.none()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@pytest.fixture(scope="module")
def program(folder):
    """Its dump, and the seconds that it measured by itself."""
    env = {**os.environ, "TORCH_TRACE": str(folder / "trace")}
    printed = subprocess.check_output([sys.executable, PROGRAMS / "over_count.py"], env=env)
    [dump] = (folder / "trace").iterdir()
    return dump, json.loads(printed)


def test_spans_over_count_and_our_total_does_not(program):
    """The over-count of pytorch/pytorch#152136."""
    dump, measured = program
    spans = [
        json.loads(record.payload()) for record in read_records(TraceInput(dump)) if record.kind == "chromium_event"
    ]
    all_spans = sum({"B": -1, "E": 1}.get(span["ph"], 0) * int(span["ts"]) for span in spans) / 1e6
    summary = json.loads(titan_test("compile-trace", dump, "--json").stdout)
    [rank] = summary["ranks"]
    assert all_spans > 2 * measured["metrics"] + measured["region"]
    assert summary["seconds"] == pytest.approx(measured["metrics"], abs=1e-5) and summary["seconds"] < measured["wall"]
    assert 0.3 <= rank["unattributed"]["uncounted_region"] <= measured["region"] and "inner" not in rank["unattributed"]
    assert summary["unattributed_seconds"] == pytest.approx(sum(rank["unattributed"].values()), abs=1e-5)
    assert list(rank["runtime"]) == ["CUDAGraphNode.record"] and rank["runtime"]["CUDAGraphNode.record"] >= 0.2


def test_a_dump_cut_short_gives_what_is_there(program, tmp_path):
    data = program[0].read_bytes()
    (tmp_path / "cut.log").write_bytes(data[: data.rindex(b"CUDAGraphNode")])
    process = titan_test("compile-trace", tmp_path / "cut.log", "--json")
    assert "is cut short" in process.stderr
    assert json.loads(process.stdout)["seconds"] == pytest.approx(program[1]["metrics"], abs=1e-5)


@pytest.mark.parametrize("cut", [0, 20])
def test_shrinking_a_dump_changes_neither_its_summary_nor_its_warnings(program, tmp_path, cut):
    (tmp_path / "compile_trace").mkdir()
    data = program[0].read_bytes()
    (dump := tmp_path / "compile_trace" / program[0].name).write_bytes(data[: len(data) - cut])
    before = summarize_compile_files([dump])
    shrink_traces(tmp_path)
    assert summarize_compile_files([dump]) == before and bool(before.warnings) == bool(cut)


def test_the_readers_do_not_import_torch(program):
    process = titan_test("compile-trace", program[0], env={"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "pydantic" in modules and "torch" not in modules


@seeded
@given(
    st.floats(0, 1), st.integers(0, 3000), st.binary(max_size=4) | values.map(json.dumps).map(str.encode), st.booleans()
)
def test_any_damage_to_a_dump_gives_a_summary_or_a_clear_error(program, folder, where, length, patch, packed):
    data = program[0].read_bytes()
    data = gzip.compress(data, 1) if packed else data
    start = int(where * len(data))
    (path := folder / "damaged.log").write_bytes(data[:start] + patch + data[start + length :])
    with suppress(UsageError):
        summary = summarize_compile_files([path])
        assert summary.model_dump_json() and (summary.ranks or summary.warnings) and summary.seconds >= 0


good_events = st.fixed_dictionaries(
    {
        "ph": st.just("X"),
        "cat": st.sampled_from(["cpu_op", "user_annotation", "cuda_runtime", "kernel"]),
        "name": st.sampled_from(
            ["a", "gloo:all_reduce", "gloo:recv", "c10d::allreduce_", "PP:0F", "ncclKernel", PROBE_SPAN]
        ),
        "tid": st.integers(0, 1),
        "ts": st.integers(0, 50),
        "dur": st.integers(0, 50),
        "args": st.fixed_dictionaries({"correlation": st.integers(0, 2)}),
    }
)
corruptions = st.dictionaries(st.sampled_from(["ph", "cat", "name", "pid", "ts", "dur", "args"]), values, max_size=1)
traces = st.lists(st.builds(dict.__or__, good_events, corruptions) | values, max_size=8)


@seeded
@given(st.lists(traces, min_size=1, max_size=3), st.integers(0, 40))
def test_any_profiles_give_a_summary_or_a_clear_error(folder, ranks, cut):
    paths = [folder / f"rank{rank}.json" for rank in range(len(ranks))]
    for path, events in zip(paths, ranks, strict=True):
        path.write_text(json.dumps({"traceEvents": events})[: -cut or None])
    summary = summarize_profile_files(paths)
    assert summary.model_dump_json() and (summary.ops or summary.warnings)
    assert all(0 <= op.self_cpu_us <= op.cpu_us for op in summary.ops)
