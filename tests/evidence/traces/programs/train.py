"""A tiny data-parallel trainer. Each argument plants a fault or picks a way to compile."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = 5
options = dict(arg.partition("=")[::2] for arg in sys.argv[1:])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Linear(8, 8, bias=False)
if "tensor_parallel" in options:
    from torch.distributed.tensor import parallel

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    parallel.parallelize_module(model, mesh, parallel.ColwiseParallel())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def forward(x):
    y = model(x)
    if "graph_break" in options:
        torch._dynamo.graph_break()  # planted break
    if "own_graph" in options and rank == 1:
        y = y * 1.0
    return y.sin() if "kernel" in options else y


def broken_backend(graph, inputs):
    raise RuntimeError("planted backend failure")


if options.get("backend") == "inductor":
    from torch._inductor import cpu_vec_isa

    cpu_vec_isa.supported_vec_isa_list.clear()  # Trying out each kind of vector instruction takes most of a cold start.
if "other_key" in options:
    torch.compiler.config.cache_key_tag = str(os.getpid())
if backend := options.get("backend"):
    forward = torch.compile(forward, backend=broken_backend if backend == "broken" else backend, dynamic=False)
if "allocate_mb" in options:
    torch.ones(int(options["allocate_mb"]) * 1_000_000, dtype=torch.uint8)
if "write_into" in options:
    Path(options["write_into"], "dump.bin").write_bytes(os.urandom(2_000_000))

for step in range(1, STEPS + 1):
    rows = 4 + step if "growing" in options and step >= 4 else 4
    forward(torch.ones(rows, 8)).square().mean().backward()
    if options.get("straggler") == str(rank):
        time.sleep(0.5)
    for _ in range(int(options.get("all_reduces", 1))):
        dist.all_reduce(model.weight.grad)
    if "all_to_all" in options:
        dist.all_to_all_single(torch.empty(1 << 20), torch.ones(1 << 20))
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
