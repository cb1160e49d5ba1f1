"""Each of these fails when torch moves a private API of its distributed packages."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import schedules
from torch.distributed.tensor import DTensor, Shard
from torch.utils._debug_mode import DebugMode

from torchtitan_lite.compat import c10d, trainer


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_collective_is_counted_and_recorded(group):
    before = c10d.counters(group)["gloo"]
    dist.all_reduce(torch.ones(2, 3))
    assert (list(c10d.groups()), c10d.groups_made()) == ([(group, [0])], 1)
    assert c10d.counters(group) == {"gloo": before + 1}
    last = c10d.recorded_collectives()[-1]
    assert (last.operation, last.elements, last.dtype) == ("all_reduce", 6, "float")


def test_adam_on_local_shards_equals_adam_on_dtensors(group):
    mesh = init_device_mesh("cpu", (1,))
    weights = [torch.nn.Parameter(DTensor.from_local(torch.ones(3), mesh, [Shard(0)])) for _ in range(2)]
    optimizers = [torch.optim.AdamW([weight]) for weight in weights]
    trainer.update_local_shards(optimizers[0])
    dtensor_operators = []
    for weight, optimizer in zip(weights, optimizers, strict=True):
        weight.grad = DTensor.from_local(torch.arange(3.0), mesh, [Shard(0)])
        optimizer.step()
        with DebugMode() as debug:
            optimizer.step()
        dtensor_operators.append(debug.debug_string().count("dt:"))
    assert torch.equal(*(weight.to_local() for weight in weights)) and weights[0].to_local()[1] < 1
    assert isinstance(optimizers[0].state[weights[0]]["exp_avg"], DTensor)
    assert dtensor_operators[0] == 0 < dtensor_operators[1]


def test_a_fake_world_takes_fake_tensors():
    trainer.join_fake_process_group(3, 64)
    try:
        with trainer.fake_tensor_mode():
            dist.all_reduce(huge := torch.ones(2**40))
        assert (dist.get_rank(), dist.get_world_size(), huge.numel()) == (3, 64, 2**40)
    finally:
        dist.destroy_process_group()


def test_ring_attention_takes_its_arguments_in_our_order():
    ring = trainer._ring()
    forward, backward = (
        list(inspect.signature(function).parameters)
        for function in (ring._templated_ring_attention, ring._templated_ring_attention_backward)
    )
    assert forward[:7] == ["group", "seq_dim", "op", "query", "key", "value", "is_causal"]
    assert backward[3:11] == ["grad_out", "grad_out_name", "query", "key", "value", "out", "logsumexp", "is_causal"]


def test_a_schedule_can_be_given_as_actions():
    assert schedules._Action.from_str("2I1").microbatch_index == 1
    assert callable(schedules._PipelineScheduleRuntime._prepare_schedule_with_comms)


def test_the_allocators_history_can_be_recorded():
    assert "max_entries" in str(inspect.signature(torch.cuda.memory._record_memory_history))
    assert callable(torch.cuda.memory._dump_snapshot)
