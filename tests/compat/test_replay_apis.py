"""Each of these fails when torch moves a private API that replay relies on."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torchtitan_lite.compat import autograd, c10d, function_modes, group_copies, tensors, trainer, twins


def test_a_module_keeps_its_hooks_and_contents_under_the_known_names():
    assert {*twins.CALL_HOOKS, twins.HOOKS_WITH_KWARGS, *twins.MODULE_CONTENTS} <= vars(nn.Module()).keys()
    linear = nn.Linear(1, 1)
    assert twins.wrapped_module(checkpoint_wrapper(linear)) is linear and twins.wrapped_module(linear) is None


@pytest.mark.parametrize("tensor_parallel", [False, True])
def test_fsdp_tells_which_mesh_splits_a_gathered_parameter(tensor_parallel):
    trainer.join_fake_process_group(0, 4)
    try:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        linear = nn.Linear(4, 4)
        if tensor_parallel:
            parallelize_module(linear, mesh["tp"], ColwiseParallel())
        fully_shard(linear, mesh=mesh["dp"])
        held = fully_shard.state(linear)._fsdp_param_group.fsdp_params[0]
        [(_, groups), _] = c10d.fsdp_reduction(fully_shard.state(linear)._fsdp_param_group)
        assert list(map(c10d.members, groups)) == [[0, 2]]
        assert twins.mesh_after_gathering(held) == (mesh["tp"] if tensor_parallel else None)
    finally:
        dist.destroy_process_group()


def test_an_edge_tells_the_shape_and_dtype_of_its_gradient():
    output = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True).sin()
    ones = autograd.implied_gradient(torch.autograd.graph.get_gradient_edge(output))
    assert (ones.tolist(), ones.dtype) == ([[1]], torch.bfloat16)


@pytest.mark.parametrize("reentrant", [True, False])
def test_plain_execution_recomputes_nothing(reentrant):
    calls = []

    def function(x):
        calls.append(x)
        return x.sin().sin()

    x = torch.ones(1, requires_grad=True)
    with twins.plain_execution():
        checkpoint(function, x, use_reentrant=reentrant).backward()
    assert len(calls) == 1
    checkpoint(function, x, use_reentrant=reentrant).backward()
    assert len(calls) == 3


def test_a_dispatch_mode_misses_unobserved_operators():
    matrix = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter, tensors.unobserved():
        torch.mm(matrix, matrix)
    assert counter.get_total_flops() == 0


def test_function_modes_can_be_set():
    modes = [torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode()]
    function_modes.set_function_modes(modes)
    found = function_modes.function_modes()
    function_modes.set_function_modes([])
    assert found == modes and not function_modes.function_modes()


def test_tracing_is_noticed():
    seen = []
    torch.vmap(lambda x: seen.append(tensors.is_being_traced()) or x)(torch.ones(1))
    assert seen == [True] and not tensors.is_being_traced()


def test_both_kinds_of_collective_are_redirected(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names = ("original", "copy")
    original, copy = (group_copies.gloo_group(dist.HashStore(), name, 0, 1, timedelta(seconds=60)) for name in names)
    seen = []

    def redirect(group, operation, args):
        seen.append((group.group_name, operation))
        return copy

    with group_copies.redirected_collectives(redirect):
        original.allreduce([torch.ones(1)]).wait()
        assert _functional_collectives.all_reduce(torch.ones(1), "sum", "original").item() == 1
    original.allreduce([torch.ones(1)]).wait()
    assert seen == [("original", "allreduce"), ("original", "all_reduce")]


def test_every_way_to_apply_a_function_is_watched():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, factor: x * factor)

    class Inherits(Scale):
        pass

    class WithoutContext(torch.autograd.Function):
        forward = staticmethod(lambda x, factor=4: x * factor)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    bound, forward, x, seen = Scale.apply, Scale.forward, torch.ones((), requires_grad=True), []
    with twins.watched_functions(lambda _: True, lambda function, args: seen.append((function, *args))):
        outputs = [bound(x, 2), Inherits.apply(x, 3), WithoutContext.apply(x)]
        by_keyword = torch.__version__ >= "2.13"  # torch 2.11 refuses keywords.
        outputs.append(WithoutContext.apply(x, factor=5) if by_keyword else WithoutContext.apply(x, 5))
        with torch.no_grad():
            bound(x, 6)
    bound(x, 7)
    assert seen == [(Scale, x, 2), (Inherits, x, 3), (WithoutContext, x, 4), (WithoutContext, x, 5)]
    assert outputs == [2, 3, 4, 5]
    assert Scale.forward is forward and "forward" not in vars(Inherits)
