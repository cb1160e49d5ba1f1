"""How a rank's time is split, on made-up traces whose answer is known."""

import json

import pytest

from torchtitan_lite.analysis.traces.profile import summarize_profile_files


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
