"""Each of these fails when torch moves a private API that the probe relies on."""

import functools
import importlib.util
import sys

import pytest
import torch
from torch.distributed._composable.replicate import DDP
from torch.distributed._composable.replicate_with_fsdp import ReplicateModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from torchtitan_lite.compat import autograd, libraries, tensors, training_loop
from torchtitan_lite.probe.install import EARLY_INSTRUMENTS, INSTRUMENTS, instrument_class
from torchtitan_lite.probe.patches import PATCHES


def exists(module, path):
    return callable(
        functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), importlib.import_module(module))
    )


@pytest.mark.parametrize("handler", PATCHES)
def test_what_the_probe_wraps_is_there(handler):
    targets = [target for target in PATCHES[handler] if importlib.util.find_spec(target[0].partition(".")[0])]
    missing = [target for target in targets if not exists(*target)]
    if not hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.
        missing = [target for target in missing if target[0] != "torch.jit"]
    if torch.__version__ < "2.13":
        missing = [target for target in missing if target[1] != "all_gather_single"]
    assert len(missing) <= 2 if handler == "on_reduce_scatter" else not missing


def test_each_function_has_one_row_and_each_handler_an_instrument():
    targets = [target for row in PATCHES.values() for target in row]
    classes = map(instrument_class, (*EARLY_INSTRUMENTS, *INSTRUMENTS))
    handlers = {name for kind in classes for name in dir(kind) if name.startswith("on_")}
    assert len(targets) == len(set(targets)) and handlers == set(PATCHES)


def test_operator_libraries_have_finalizers_that_can_be_turned_off():
    assert libraries.keep_operators_at_exit() > 0


def test_wrappers_keep_their_modules_under_the_known_names():
    wrappers = [torch.compile(torch.nn.Linear(1, 1), backend="eager"), checkpoint_wrapper(torch.nn.Linear(1, 1))]
    names = {name for wrapper in wrappers for name, _ in wrapper.named_children()}
    assert names | {FSDP_WRAPPED_MODULE} == training_loop.WRAPPER_CHILDREN


def test_a_placement_says_which_indices_a_rank_holds():
    assert tensors.is_sharding(Shard(1)) and not tensors.is_sharding(Replicate())
    for placement in (Shard(0), _StridedShard(0, split_factor=2)):
        expected = placement._split_tensor(torch.arange(10, 21), 3, with_padding=False)[0]
        held = [list(tensors.shard_indices(placement, range(10, 21), 3, piece)) for piece in range(3)]
        assert held == [part.tolist() for part in expected]


def test_an_autograd_node_tells_its_outputs():
    output = torch.ones(2, 3, requires_grad=True).bfloat16()
    assert autograd.node_outputs(output.grad_fn) == [((2, 3), torch.bfloat16)]


def test_a_backward_pass_can_be_detected():
    seen, leaf = [], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: seen.append(autograd.in_backward()))
    leaf.sum().backward()
    assert seen == [True] and not autograd.in_backward()


def test_tensors_without_values_can_be_detected():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    assert tensors.holds_no_values(fake) and not tensors.holds_no_values(torch.ones(1))


def test_a_stack_shows_optimizer_steps_and_module_calls():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    assert (optimizer.step(training_loop.open_optimizer_steps), training_loop.open_optimizer_steps()) == (1, 0)
    module = torch.nn.Module()
    module.forward = lambda: training_loop.is_module_call(sys._getframe(1))
    assert module() and not module.forward()


def test_a_buffer_that_is_not_saved_can_be_detected():
    module = torch.nn.BatchNorm1d(1)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert training_loop.saved_buffer_names(module) == list(module.state_dict())[2:]


def test_data_parallel_wrappers_are_known_by_their_classes():
    classes = [torch.nn.parallel.DistributedDataParallel, DDP, ReplicateModule, FullyShardedDataParallel, FSDPModule]
    found = [training_loop.data_parallel_wrapper(kind) for kind in (*classes, type("DDP", (torch.nn.Module,), {}))]
    assert found == ["ddp", "ddp", "ddp", "fsdp1", "fsdp2", None]


def test_an_optimizers_own_hook_counts_as_custom_code():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    assert not training_loop.runs_custom_code(optimizer)
    optimizer.register_step_pre_hook(print)
    assert training_loop.runs_custom_code(optimizer)


def test_a_hidden_function_is_not_traced():
    is_traced = tensors.hidden_from_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: (x + 1, is_traced()), backend="eager")(torch.ones(1))[1] is False


def test_saved_values_are_read_without_running_a_hook():
    table, ids = torch.nn.Embedding(4, 2), torch.tensor([1, 3])
    assert autograd.saved_value(table(ids).grad_fn, "indices").tolist() == [1, 3]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda _: 1 / 0):
        assert autograd.saved_value(table(ids).grad_fn, "indices") is None
    picked = table(ids).gather(-1, torch.zeros(2, 1, dtype=torch.long)).grad_fn
    assert autograd.saved_value(picked, "dim") == -1
    assert autograd.saved_value(table(ids)[1:].grad_fn, "start") == 1


def test_only_an_iterable_dataset_has_streaming_workers():
    loaders = [torch.utils.data.DataLoader(data, num_workers=1) for data in ([1], torch.utils.data.ChainDataset([]))]
    assert [training_loop.streaming_workers(iter(loader)) for loader in loaders] == [0, 1]
