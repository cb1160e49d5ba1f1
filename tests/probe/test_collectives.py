"""What the probe knows of backends that cannot run here, shown on gloo and on a mock of NCCL's blocking send."""

import pytest
import torch
import torch.distributed as dist

from torchtitan_lite.compat import c10d
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import CollectivesRecord, NotRecordedRecord
from torchtitan_lite.evidence.records import read_job_records
from torchtitan_lite.probe.collectives import CollectiveCounter
from torchtitan_lite.probe.context import ProbeContext, ProbeSettings
from torchtitan_lite.probe.step import Step


@pytest.fixture
def tracker(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    context = ProbeContext(ProbeSettings(), JobFolders(tmp_path), "cpu")
    context.start_recording(0)
    yield CollectiveCounter(context)
    dist.destroy_process_group()


@pytest.mark.parametrize(("known", "counts", "gaps"), [(("gloo",), [1], []), ((), [], ["collectives"])])
def test_an_unknown_backend_gives_no_count_rather_than_zero(tracker, tmp_path, monkeypatch, known, counts, gaps):
    monkeypatch.setattr(c10d, "COUNTED_BACKENDS", known)
    dist.all_reduce(torch.ones(1))
    tracker.step_ended(Step(1))
    records = read_job_records(JobFolders(tmp_path))[0]
    assert [record.count for record in records.all(CollectivesRecord)] == counts
    assert [record.subject for record in records.all(NotRecordedRecord)] == gaps
    assert tracker.describe(with_history=True).counts["0/gloo"] == 1, "a hang is still diagnosed"


def test_a_fake_group_beside_real_ones_hides_no_count(tracker, tmp_path):
    import torch.testing._internal.distributed.fake_pg

    dist.new_group(backend="fake")
    dist.all_reduce(torch.ones(1))
    tracker.step_ended(Step(1))
    assert [record.count for record in read_job_records(JobFolders(tmp_path))[0].all(CollectivesRecord)] == [1]


def test_a_send_that_blocks_is_already_known(tracker):
    during_the_call = []

    def send(*_):
        during_the_call.extend(tracker.describe(with_history=True).messages)

    tracker.on_send(send, dist.group.WORLD, [torch.ones(4)], 0, 0)
    assert [(sent.operation, sent.peer, sent.count, sent.sizes) for sent in during_the_call] == [("send", 0, 1, [16])]


def test_a_reduce_scatter_is_counted_once_under_its_own_name(tracker, tmp_path):
    group = dist.group.WORLD
    method = next(name for name in ("reduce_scatter_single", "_reduce_scatter_base") if hasattr(group, name))
    tracker.on_reduce_scatter(getattr(type(group), method), group, torch.ones(2), torch.ones(2)).wait()
    dist.all_reduce(torch.ones(1))
    tracker.step_ended(Step(1))
    [record] = read_job_records(JobFolders(tmp_path))[0].all(CollectivesRecord)
    assert record.by_op == {"reduce_scatter": 1, "all_reduce": 1}
