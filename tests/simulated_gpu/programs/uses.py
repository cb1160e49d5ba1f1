"""Each function uses CUDA in one way. The outcome of each, on this rank, is written to FOLDER/rank<N>.json."""

import contextlib
import copy
import io
import json
import os
import pickle
import sys
import threading
import traceback
import types
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GPU = torch.device("cuda", RANK)
HELPERS = ("raises", "same_as_on_the_cpu")


@contextlib.contextmanager
def raises(text):
    try:
        yield
    except Exception as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no error said {text!r}")


def same_as_on_the_cpu(make, *inputs, call=lambda module, *inputs: module(*inputs)):
    """Outputs and gradients."""
    on_cpu, found = make(), []
    for module, device in ((copy.deepcopy(on_cpu).to(GPU), GPU), (on_cpu, "cpu")):
        moved = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in inputs]
        output = call(module, *moved)
        output = output[0] if isinstance(output, tuple) else output
        assert output.device == torch.device(device)
        output.sin().sum().backward()
        found.append([output, *(x.grad for x in (*moved, *module.parameters()) if x.grad is not None)])
    torch.testing.assert_close(*found, check_device=False, rtol=1e-4, atol=1e-4)


def devices_are_reported():
    assert torch.cuda.is_available() and torch.accelerator.is_available() and dist.is_nccl_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == WORLD
    assert torch.accelerator.current_accelerator().type == "cuda"
    torch.cuda.set_device(f"cuda:{RANK}")
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == RANK
    assert torch.cuda.is_bf16_supported() and torch.cuda.get_device_capability() >= (8, 0)
    assert torch.cuda.get_device_properties(RANK).total_memory == torch.cuda.mem_get_info()[1] > 0
    with raises("invalid device ordinal"):
        torch.ones(1, device=WORLD)


def memory_is_counted():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tensor = torch.ones(1000, device=GPU)
    assert torch.cuda.memory_allocated() - before == 4000
    tensor.untyped_storage().resize_(0)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 4000)
    assert "Allocated memory" in torch.cuda.memory_summary()


def a_wrong_device_fails():
    on_gpu, on_cpu, other = torch.ones(2, device=GPU), torch.ones(2), torch.ones(2, device=1 - RANK)
    for wrong in (on_cpu, other):
        for mix in (torch.add, torch.dot, lambda *both: torch.cat(both), lambda a, b: torch._foreach_add_([a], [b])):
            with raises("same device"):
                mix(on_gpu, wrong)
    with raises("same device"):
        torch.tensor(0.0).add_(on_gpu.sum())
    with raises("same device"):
        on_cpu[on_gpu.long()]
    with raises("numpy"):
        on_gpu.numpy()
    assert (on_gpu[on_cpu.long()] + torch.tensor(1.0)).tolist() == [2, 2]


def copies_and_views():
    tensor = torch.zeros(2, 3, device=GPU)
    snapshot, row, duplicate = tensor.cpu(), tensor.view(-1)[3:], copy.deepcopy(tensor)
    row += 1
    assert (snapshot.sum(), duplicate.sum(), tensor.sum(), tensor.type()) == (0, 0, 3, "torch.cuda.FloatTensor")
    grown = torch.empty(0, device=GPU)
    torch.add(tensor, 1, out=grown)
    assert grown.tolist() == [[1] * 3, [2] * 3] and torch.empty(0, device=GPU).set_(row).is_set_to(row)
    assert torch.from_dlpack(row).add(1).tolist() == [2] * 3


def tensors_move():
    ones = torch.ones(2)
    made = [ones.cuda(), ones.cuda(RANK, non_blocking=True), ones.to(RANK), ones.to(GPU), ones.to(device="cuda:1")]
    made += [torch.ones(2, device=RANK), ones.to(torch.device(RANK))]
    made += [torch.ones_like(ones, device=GPU), ones.new_ones(2, device="cuda"), torch.cuda.FloatTensor([1, 1])]
    made += [ones.type("torch.cuda.FloatTensor"), ones.type(torch.cuda.FloatTensor)]
    assert all(tensor.is_cuda and tensor.tolist() == [1, 1] for tensor in made)
    assert isinstance(made[0], torch.cuda.FloatTensor) and not isinstance(ones, torch.cuda.FloatTensor)
    assert ones.pin_memory().is_pinned() and torch.ones(2, pin_memory=True).is_pinned() and not ones.is_pinned()
    assert ones.to("cuda", torch.float64).dtype == torch.float64 and ones.to("meta").is_meta


def modules_move():
    for layer in (
        nn.Linear(2, 2).cuda(),
        nn.Linear(2, 2).to(RANK),
        nn.Linear(2, 2, device="meta").to_empty(device=GPU),
    ):
        assert layer.weight.device == GPU


def data_parallel():
    model = nn.DataParallel(nn.Linear(2, 3).cuda(0))
    model(torch.ones(4, 2)).sum().backward()
    assert model.module.bias.grad.tolist() == [4] * 3


def default_device():
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.device == GPU
    torch.set_default_device(GPU)
    assert torch.ones(1).device == GPU
    torch.set_default_device(None)


def other_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1).cuda()))
    thread.start()
    thread.join()
    assert made[0].device.index == 0  # A new thread starts on the first device.


def backward_has_its_own_thread():
    for reentrant in (False, True):
        leaf, threads = torch.ones(2, device=GPU, requires_grad=True), []
        leaf.register_hook(lambda gradient, threads=threads: threads.append(threading.get_ident()))
        checkpoint(lambda x: x * x * torch.arange(2, device="cuda"), leaf, use_reentrant=reentrant).sum().backward()
        assert leaf.grad.tolist() == [0, 2] and threads != [threading.get_ident()]


def autocast():
    square = torch.ones(2, 2, device=GPU, requires_grad=True)
    with torch.autocast("cuda"):
        product = square @ square
        assert (product.dtype, (square.cpu() @ square.cpu()).dtype) == (torch.float16, torch.float32)
        # The CPU's table leaves these in 16 bits.
        assert product.softmax(0).dtype == product.log_softmax(0).dtype == product.exp().dtype == torch.float32
        (product.softmax(0) + product.log_softmax(0)).sum().backward()
    with torch.autocast("cpu"):
        assert (square @ square).dtype == torch.float32


def layers():
    images, sequences = torch.randn(2, 4, 6, 6), torch.randn(5, 2, 4)
    same_as_on_the_cpu(lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)), images)
    same_as_on_the_cpu(lambda: nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ConvTranspose2d(4, 2, 2)), images)
    same_as_on_the_cpu(lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.RMSNorm(6), nn.LayerNorm(6)), images)
    same_as_on_the_cpu(lambda: nn.Sequential(nn.InstanceNorm2d(4), nn.Upsample(scale_factor=2)), images)
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        same_as_on_the_cpu(partial(kind, 4, 3, 2, bidirectional=True), sequences)
    same_as_on_the_cpu(lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), sequences)
    same_as_on_the_cpu(lambda: nn.Embedding(5, 3), torch.tensor([1, 1, 3]))


def sparse_gradients():
    table = nn.Embedding(5, 3, sparse=True).cuda()
    before, optimizer = table.weight.detach().cpu(), torch.optim.SparseAdam(table.parameters())
    table(torch.tensor([1, 1, 3]).cuda()).sum().backward()
    optimizer.step()
    assert table.weight.grad.is_sparse and (table.weight.cpu() != before).any(1).tolist() == [0, 1, 0, 1, 0]


def attention():
    query, key = torch.randn(2, 4, 5, 6), torch.randn(2, 2, 5, 6)
    for options in ({"is_causal": True}, {"scale": 0.3}):
        attend = partial(F.scaled_dot_product_attention, enable_gqa=True, **options)
        same_as_on_the_cpu(nn.Identity, query, key, key + 1, call=lambda _, *all, attend=attend: attend(*all))
    query = query.cuda().requires_grad_()
    assert (
        "Flash"
        in F.scaled_dot_product_attention(query, query, query, is_causal=True).grad_fn.next_functions[0][0].name()
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        F.scaled_dot_product_attention(query, query, query, dropout_p=0.5)


def flex_attention_trains():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 8, 8, device=GPU)
    query = torch.randn(1, 2, 8, 16, device=GPU, requires_grad=True)
    flexible = torch.compile(flex_attention)(query, query, query, block_mask=mask)
    plain = F.scaled_dot_product_attention(query, query, query, is_causal=True)
    torch.testing.assert_close(*[(x, torch.autograd.grad(x.square().sum(), query)) for x in (flexible, plain)])


def loss_scaler():
    for scaler in (torch.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler()):
        assert scaler.scale(torch.ones((), device=GPU)).item() == 2**16


def streams_and_events():
    side, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.device(RANK), torch.cuda.nvtx.range("work"):
        torch.ones(1).cuda().record_stream(side)
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    end.record()
    torch.cuda.synchronize()
    torch.accelerator.synchronize()
    assert start.elapsed_time(end) > 0


def random_state():
    torch.cuda.manual_seed(3)
    states, first = torch.cuda.get_rng_state_all(), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng(devices=[RANK]):
        torch.rand(4, device="cuda")
    generator = pickle.loads(pickle.dumps(torch.Generator(device=GPU).manual_seed(3)))
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    assert (
        first.tolist() == torch.rand(4, device=GPU).tolist() == torch.rand(4, generator=generator, device=GPU).tolist()
    )


def each_device_has_its_generator():
    torch.manual_seed(0)
    on_cpu, other = torch.get_rng_state(), torch.cuda.get_rng_state(1 - RANK)
    torch.cuda.manual_seed(1)
    first, second = (F.dropout(torch.ones(99, device=GPU)) for _ in range(2))
    assert not torch.equal(first, second) and len(other) == 16
    assert torch.equal(on_cpu, torch.get_rng_state()) and torch.equal(other, torch.cuda.get_rng_state(1 - RANK))
    with raises("Expected a 'cuda' device type for generator"):
        torch.rand(1, device=GPU, generator=torch.Generator())


def map_location():
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    for location in ("cuda:1", GPU, {"cpu": "cuda:0"}, lambda storage, _: storage.cuda(RANK)):
        file.seek(0)
        loaded = torch.load(file, map_location=location)
        assert loaded.is_cuda and loaded.tolist() == [1, 1]
    torch.save(loaded, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).device == GPU


def pinned_loader():
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, pin_memory=True, num_workers=1)
    assert [batch.cuda().tolist() for batch in loader] == [[0, 1], [2, 3]]


def a_fork_cannot_use_the_device():
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: torch.ones(1).cuda())
    with raises("Cannot re-initialize CUDA in forked subprocess"):
        list(loader)


def profiler():
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        torch.ones(2, 2, device=GPU).mm(torch.ones(2, 2, device=GPU))
    assert "aten::mm" in profile.key_averages().table(sort_by="self_cuda_time_total")


def capturable_optimizer():
    weight = torch.ones(1, device=GPU, requires_grad=True)
    weight.grad = torch.ones(1, device=GPU)
    torch.optim.AdamW([weight], fused=True, capturable=True).step()
    torch.optim.AdamW([weight], capturable=True).step()
    assert weight < 1


def fused_adam_with_narrow_moments():
    weights = [torch.ones(2, device=GPU, requires_grad=True) for _ in range(2)]
    for weight, dtype in zip(weights, (torch.float32, torch.bfloat16), strict=True):
        optimizer, weight.grad = torch.optim.AdamW([weight], fused=True), torch.full_like(weight, 0.3)
        moments = {name: torch.zeros_like(weight, dtype=dtype) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.zeros((), device=GPU), **moments}
        optimizer.step()
        torch.testing.assert_close(moments["exp_avg"], torch.full_like(weight, 0.03, dtype=dtype))
    assert torch.equal(*weights) and weights[0][0] < 1


def collectives():
    group = dist.new_group(backend="cuda:nccl,cpu:gloo", device_id=GPU)
    dist.barrier(device_ids=[RANK])
    value, received = torch.tensor([float(RANK)], device=GPU), [RANK]
    dist.all_reduce(value, dist.ReduceOp.AVG, group)
    dist.broadcast_object_list(received, src=1, device=GPU)
    part, exchanged = torch.empty(1, device=GPU), torch.empty(WORLD, device=GPU)
    dist.reduce_scatter_tensor(part, torch.ones(WORLD, device=GPU), dist.ReduceOp.AVG)
    dist.all_to_all_single(exchanged, torch.full([WORLD], float(RANK), device=GPU))
    assert (value.item(), received, part.item(), exchanged.tolist()) == (0.5, [1], 1, [0, 1])
    assert dist.get_default_backend_for_device(GPU) == "nccl"


def nccl_rules():
    own = torch.full((2, 1), RANK + 1.0, device=GPU, requires_grad=True)
    gathered = torch.empty(4, device=GPU)
    [result] = dist.all_gather_into_tensor(gathered, own, async_op=True).get_future().wait()
    assert result.device == GPU and gathered.tolist() == [1, 1, 2, 2]
    uneven = [torch.empty(size, device=GPU) for size in (1, 2)]
    dist.all_gather(uneven, own.detach().view(-1)[: RANK + 1])
    assert [part.tolist() for part in uneven] == [[1], [2, 2]]
    part = torch.empty(RANK + 1, device=GPU)
    dist.reduce_scatter(part, uneven, dist._make_nccl_premul_sum(0.25), async_op=True)
    torch.cuda.synchronize()
    assert part.tolist() == [[0.5], [1, 1]][RANK]
    total, flag = own.detach().clone(), torch.tensor(RANK == 0, device=GPU)
    dist.reduce(total, 0)
    dist.all_reduce(flag)
    assert flag and total.flatten().tolist() == [[3, 3], [2, 2]][RANK]
    with raises("No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with raises("world_size times input tensor size"):
        dist.all_gather_into_tensor(torch.empty(6, device=GPU), own)


def messages():
    sent, received = torch.full((2,), float(RANK), device=GPU), torch.empty(2, device=GPU)
    works = dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, 1 - RANK), dist.P2POp(dist.irecv, received, 1 - RANK)])
    for work in 2 * works:
        work.wait()
    assert received.tolist() == [1 - RANK] * 2
    dist.isend(sent + 5, 1 - RANK)  # NCCL needs no handle to be kept.
    dist.recv(received, 1 - RANK)
    assert received.tolist() == [6 - RANK] * 2


def subgroups_under_each_name_of_nccl():
    register = getattr(dist.Backend, "_ensure_backend_registered", lambda name: None)
    for backend in ("nccl", "nccl2", "nccl-lazy"):
        register(backend)
        if backend in dist.Backend.backend_list:
            last, both = (dist.new_group(ranks, backend=backend) for ranks in ([1], [0, 1]))
            for group, total in [(both, 3), (last, 2)][: RANK + 1]:
                value = torch.full((1,), RANK + 1.0, device=GPU)
                dist.all_reduce(value, dist._make_nccl_premul_sum(2.0), group)
                assert value == 2 * total, backend


def gloo_on_the_device():
    group, value = dist.new_group(backend="gloo"), torch.ones(1, device=GPU)
    dist.all_reduce(value, group=group)
    assert value == 2
    with raises("gloo cannot run"):
        dist.send(value, 1 - RANK, group)


def communication_hooks():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    model = DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[RANK], gradient_as_bucket_view=True)
    model.register_comm_hook(None, bf16_compress_hook)
    for _ in range(12):  # DDP times its first ten steps.
        model.zero_grad()
        model(torch.full((1,), float(RANK), device=GPU)).backward()
    assert model.module.weight.grad == 0.5


def meshes_split_from_the_default_group():
    from torch.distributed.device_mesh import init_device_mesh

    mesh, part = init_device_mesh("cuda", (WORLD, 1)), torch.empty(1, 1, device=GPU)
    dist.reduce_scatter_tensor(part, torch.ones(WORLD, device=GPU), dist._make_nccl_premul_sum(2.0), mesh.get_group(0))
    assert part == 4 and dist.get_backend(mesh.get_group(0)).endswith("nccl")


def sharding():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard

    for model in (
        fully_shard(nn.Linear(2, 2).cuda()),
        fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cuda", (WORLD,)), offload_policy=CPUOffloadPolicy()),
        FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.cuda.current_device(), sync_module_states=True),
        FullyShardedDataParallel(nn.Linear(2, 2).cuda()),
    ):
        model(torch.ones(1, 2, device="cuda")).sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())


def sync_batch_norm():
    torch.manual_seed(0)
    whole, batch = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3)), torch.randn(5, 2, 4, 4) + 3
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).cuda()
    whole(batch).pow(3).sum().backward()
    wrapped = DistributedDataParallel(synced, device_ids=[RANK], output_device=RANK)
    (wrapped(batch[RANK::WORLD].cuda()).pow(3).sum() * WORLD).backward()
    torch.testing.assert_close(synced.state_dict(), whole.state_dict(), check_device=False)
    gradients = [[parameter.grad for parameter in model.parameters()] for model in (synced, whole)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3, check_device=False)


def compiled_in_one_graph():
    def function(x):
        device = "cuda" if torch.cuda.is_available() else "meta"
        with torch.autocast("cuda", torch.bfloat16), torch.cuda.stream(torch.cuda.Stream()):
            x = x.cuda() @ torch.eye(2, device=device).to(torch.cuda.current_device())
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            x = F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]
        return x.to(GPU) + torch.ones(2, device=torch.device("cuda"), dtype=x.dtype)

    compiled, leaf = torch.compile(function, fullgraph=True), torch.ones(2, 2, requires_grad=True)
    compiled(leaf).sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(leaf), torch.full((2, 2), 2, dtype=torch.bfloat16, device=GPU))


def kernels_are_not_compiled():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def skipped(x):
        x.record_stream(torch.cuda.current_stream())
        return x.softmax(0)

    compiled = torch.compile(lambda x: skipped(x), backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.ones(2, device=GPU)).tolist() == [0.5, 0.5] and not graphs


def compiled_dropout_is_recomputed():
    def block(x):
        return checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=False)

    leaf = torch.ones(99, device=GPU, requires_grad=True)
    output = torch.compile(block, fullgraph=True)(leaf)
    output.sum().backward()
    assert torch.equal(leaf.grad, 2 * output)


def deepspeed_adam():
    from deepspeed.ops.adam import FusedAdam

    for decoupled, own in ((True, torch.optim.AdamW), (False, torch.optim.Adam)):
        weights = [torch.arange(3.0, device=GPU).requires_grad_() for _ in range(2)]
        for weight, make in zip(weights, (partial(FusedAdam, adam_w_mode=decoupled), own), strict=True):
            optimizer = make([weight], lr=0.1, betas=(0.8, 0.9), weight_decay=0.3)
            for _ in range(3):
                weight.grad = weight.detach().cos()
                optimizer.step()
        torch.testing.assert_close(*weights)
    weight = torch.zeros(1, device=GPU, requires_grad=True)
    weight.grad = torch.ones(1, device=GPU)
    FusedAdam([weight], lr=1, betas=(0.9, 0.96), bias_correction=False).step()
    torch.testing.assert_close(weight.item(), -0.1 / 0.04**0.5)


def deepspeed_extension():
    from deepspeed.ops.lamb import FusedLamb

    FusedLamb([torch.ones(1, device=GPU)])


def hub_kernel():
    import kernels

    assert not kernels.has_kernel("kernels-community/flash-attn3")
    kernels.get_kernel("kernels-community/flash-attn3")


def cuda_graph():
    torch.cuda.CUDAGraph()


def cuda_only_operator():
    torch.ops.aten._masked_scale(torch.ones(1, device=GPU), torch.ones(1, device=GPU).byte(), 1.0)


def cuda_extension():
    from torch.utils.cpp_extension import load_inline

    load_inline("fast_norm", "", cuda_sources="__global__ void norm() {}")


def driver_call():
    torch.cuda.caching_allocator_alloc(1, 0)


def triton_kernel():
    import triton

    @triton.jit
    def add_kernel(pointer):
        pass

    add_kernel[(1,)](torch.ones(1, device="cuda"))


if __name__ == "__main__":
    dist.init_process_group("nccl", device_id=GPU)
    outcomes = {}
    for name, use in list(globals().items()):
        if isinstance(use, types.FunctionType) and use.__module__ == "__main__" and name not in HELPERS:
            try:
                outcomes[name] = use() or "ok"
            except Exception as error:
                traceback.print_exc()
                outcomes[name] = f"{type(error).__name__}: {error}"
    Path(sys.argv[1], f"rank{RANK}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
