"""How a rank's time is split, on made-up traces whose answer is known."""

import json

import pytest

from torchtitan_lite.core.records import PROBE_SPAN
from torchtitan_lite.evidence.traces.profile import summarize_profile_files


def event(category, name, start_ms, end_ms, **args):
    times = {"ts": 1000 * (1 + start_ms), "dur": 1000 * (end_ms - start_ms)}
    return {"ph": "X", "cat": category, "name": name, "tid": 7 if category == "kernel" else 1, "args": args, **times}


def summarize(folder, *ranks):
    paths = [folder / f"rank{rank}.json" for rank in range(len(ranks))]
    for path, events in zip(paths, ranks, strict=True):
        path.write_text(json.dumps({"traceEvents": events}))
    return summarize_profile_files(paths)


@pytest.mark.parametrize(
    ("collective", "communication_ms"),
    [("all_to_all", 30), ("all_to_allv", 30), ("gather", 30), ("recv", 0), ("coalesced", 0)],
)
def test_nccls_send_and_receive_kernel_is_communication_when_it_runs_a_collective(
    tmp_path, collective, communication_ms
):
    args = {"Collective name": collective, "Process Group Name": "0"}
    ranks = [
        [event("kernel", "gemm", 0, arrival), event("kernel", "ncclDevKernel_SendRecv", arrival, 50, **args)]
        for arrival in (15, 20)
    ]
    times = [(rank.communication_us / 1000, rank.waiting_us / 1000) for rank in summarize(tmp_path, *ranks).ranks]
    assert times == [(communication_ms, 35 - communication_ms), (communication_ms, 30 - communication_ms)]


def test_the_probes_work_counts_towards_no_operator(tmp_path):
    events = [
        event("user_annotation", "train_step", 0, 100),
        event("user_annotation", "SGD.step", 10, 90),
        event("user_annotation", PROBE_SPAN, 20, 70),
        event("user_annotation", PROBE_SPAN, 25, 50),
        event("cpu_op", "aten::sum", 30, 40),
        event("cuda_runtime", "cudaLaunchKernel", 31, 32, correlation=1),
        event("kernel", "reduce", 33, 38, correlation=1),
        event("cpu_op", "aten::add_", 70, 80),
    ]
    summary = summarize(tmp_path, events)
    times = {op.name: (op.self_cpu_us / 1000, op.cpu_us / 1000) for op in summary.ops}
    assert times == {"train_step": (20, 50), "SGD.step": (20, 30), "aten::add_": (10, 10)}
    assert (summary.probe_us, summary.self_cpu_us, summary.self_device_us) == (50_000, 50_000, 0)


@pytest.mark.parametrize(("probe_launched_it", "straggler", "probe_ms"), [(True, None, 80), (False, 1, 0)])
def test_a_probe_that_waits_for_the_programs_kernel_hides_no_straggler(
    tmp_path, probe_launched_it, straggler, probe_ms
):
    on_time = [event("kernel", "gemm", 0, 10), event("kernel", "ncclAllReduce", 10, 100)]
    launch = 10 if probe_launched_it else 5
    late = [
        event("kernel", "gemm", 0, 10),
        event("user_annotation", PROBE_SPAN, 10, 90),
        event("cuda_runtime", "cudaLaunchKernel", launch, launch + 1, correlation=1),
        event("kernel", "slow", 10, 90, correlation=1),
        event("kernel", "ncclAllReduce", 90, 100),
    ]
    summary = summarize(tmp_path, on_time, late)
    assert (summary.straggler, summary.ranks[1].probe_us / 1000) == (straggler, probe_ms)
