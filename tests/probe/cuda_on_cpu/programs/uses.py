"""Each function uses CUDA in one way. The outcome of each, on this rank, is written to FOLDER/rank<N>.json."""

import copy
import io
import json
import os
import pickle
import sys
import threading
import traceback
import types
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


def devices_are_reported():
    assert torch.cuda.is_available() and torch.accelerator.is_available() and dist.is_nccl_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == WORLD
    assert torch.accelerator.current_accelerator().type == "cuda"
    torch.cuda.set_device(f"cuda:{RANK}")
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == RANK
    assert torch.cuda.is_bf16_supported() and torch.cuda.get_device_capability() >= (8, 0)
    assert torch.cuda.get_device_properties(RANK).total_memory == torch.cuda.mem_get_info()[1] > 0
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_stats()["active_bytes.all.peak"] == 0


def tensors_move():
    ones = torch.ones(2)
    made = [ones.cuda(), ones.cuda(RANK, non_blocking=True), ones.to(RANK), ones.to(GPU), ones.to(device="cuda:1")]
    made += [ones.pin_memory(), torch.ones(2, pin_memory=True), torch.ones(2, device=RANK), ones.to(torch.device(RANK))]
    made += [torch.ones_like(ones, device=GPU), ones.new_ones(2, device="cuda"), torch.cuda.FloatTensor([1, 1])]
    made += [ones.type("torch.cuda.FloatTensor"), ones.type(torch.cuda.FloatTensor)]
    assert all(tensor.device.type == "cpu" and tensor.tolist() == [1, 1] for tensor in made)
    assert ones.to("cuda", torch.float64).dtype == torch.float64 and ones.to("meta").is_meta


def modules_move():
    for layer in (
        nn.Linear(2, 2).cuda(),
        nn.Linear(2, 2).to(RANK),
        nn.Linear(2, 2, device="meta").to_empty(device=GPU),
    ):
        assert layer.weight.device.type == "cpu"
    assert nn.DataParallel(nn.Linear(2, 3).cuda())(torch.ones(4, 2)).shape == (4, 3)


def default_device():
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.device.type == "cpu"
    torch.set_default_device(GPU)
    assert torch.ones(1).cuda().device.type == "cpu"
    torch.set_default_device(None)


def other_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1).cuda()))
    thread.start()
    thread.join()
    assert made


def inside_backward():
    for reentrant in (False, True):
        leaf = torch.ones(2, requires_grad=True)
        leaf.register_hook(lambda gradient: gradient.cuda() * 2)
        checkpoint(lambda x: x * x * torch.arange(2, device="cuda"), leaf, use_reentrant=reentrant).sum().backward()
        assert leaf.grad.tolist() == [0, 4]


def autocast():
    square = torch.ones(2, 2)
    with torch.autocast("cuda"):
        assert (square @ square).dtype == torch.float16
    with torch.cuda.amp.autocast(dtype=torch.bfloat16):
        assert (square @ square).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
        assert torch.is_autocast_enabled()
        with torch.autocast("cuda", enabled=False):
            assert (square @ square).dtype == torch.float32 and not torch.is_autocast_enabled()
    assert not torch.is_autocast_enabled()


def custom_function_under_autocast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with torch.autocast("cuda", torch.bfloat16):
        assert Square.apply(torch.ones(2, 2).bfloat16()).dtype == torch.float32


def loss_scaler():
    for scaler in (torch.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler()):
        assert scaler.scale(torch.ones(())).item() == 2**16


def streams_and_events():
    side, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.device(RANK), torch.cuda.nvtx.range("work"):
        torch.ones(1).cuda().record_stream(side)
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
    assert first.tolist() == torch.rand(4, device=GPU).tolist() == torch.rand(4, generator=generator).tolist()


def map_location():
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    for location in ("cuda:1", GPU, {"cpu": "cuda:0"}, lambda storage, _: storage.cuda(RANK)):
        file.seek(0)
        assert torch.load(file, map_location=location).tolist() == [1, 1]


def pinned_loader():
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, pin_memory=True, num_workers=1)
    assert [batch.cuda().tolist() for batch in loader] == [[0, 1], [2, 3]]


def attention_kernels():
    query = torch.ones(1, 1, 2, 4)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert torch.allclose(F.scaled_dot_product_attention(query, query, query), query)


def capturable_optimizer():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    torch.optim.AdamW([weight], fused=True, capturable=True).step()
    torch.optim.AdamW([weight], capturable=True).step()
    assert weight < 1


def collectives():
    group = dist.new_group(backend="cuda:nccl,cpu:gloo", device_id=GPU)
    dist.barrier(device_ids=[RANK])
    value, received = torch.tensor([float(RANK)], device=GPU), [RANK]
    dist.all_reduce(value, dist.ReduceOp.AVG, group)
    dist.broadcast_object_list(received, src=1, device=GPU)
    part, exchanged = torch.empty(1, device=GPU), torch.empty(WORLD, device=GPU)
    dist.reduce_scatter_tensor(part, torch.ones(WORLD), dist.ReduceOp.AVG)
    dist.all_to_all_single(exchanged, torch.full([WORLD], float(RANK)))
    assert (value.item(), received, part.item(), exchanged.tolist()) == (0.5, [1], 1, [0, 1])
    assert dist.get_default_backend_for_device(GPU) == "gloo"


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
    (wrapped(batch[RANK::WORLD]).pow(3).sum() * WORLD).backward()
    torch.testing.assert_close(synced.state_dict(), whole.state_dict())
    gradients = [[parameter.grad for parameter in model.parameters()] for model in (synced, whole)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


def compiled_in_one_graph():
    def function(x):
        device = "cuda" if torch.cuda.is_available() else "meta"
        with torch.autocast("cuda", torch.bfloat16), torch.cuda.stream(torch.cuda.Stream()):
            x = x.cuda() @ torch.eye(2, device=device).to(torch.cuda.current_device())
        torch.cuda.synchronize()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            x = F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]
        return x.to(GPU) + torch.ones(2, device=torch.device("cuda"), dtype=x.dtype)

    compiled, leaf = torch.compile(function, backend="aot_eager", fullgraph=True), torch.ones(2, 2, requires_grad=True)
    compiled(leaf).sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(leaf), torch.full((2, 2), 2, dtype=torch.bfloat16))


def cuda_graph():
    torch.cuda.CUDAGraph()


def cuda_only_operator():
    @torch.library.custom_op("uses::fused", mutates_args=(), device_types="cuda")
    def fused(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    fused(torch.ones(1, device="cuda"))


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
        if isinstance(use, types.FunctionType) and use.__module__ == "__main__":
            try:
                outcomes[name] = use() or "ok"
            except Exception as error:
                traceback.print_exc()
                outcomes[name] = f"{type(error).__name__}: {error}"
    Path(sys.argv[1], f"rank{RANK}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
