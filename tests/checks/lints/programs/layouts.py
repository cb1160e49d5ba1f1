"""One small model under ways to split it, with the usual slips of each. Usage: layouts.py FOLDER LAYOUT [SWITCH...]"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

folder, layout, on = Path(sys.argv[1]), sys.argv[2], set(sys.argv[3:])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
tp = min(ranks, 2) if "tp" in layout else 1
mesh = init_device_mesh("cpu", (ranks // tp, tp), mesh_dim_names=("dp", "tp"))
torch.manual_seed(rank if (layout == "hand_tp" and "equal_shards" not in on) or "seed_by_rank" in on else 0)
hidden = 16 // ranks if layout == "hand_tp" else 16
model = nn.Sequential(nn.Linear(8, hidden), nn.Tanh(), nn.Linear(hidden, 8, bias=False))
if layout == "fsdp_tp":
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
if layout.startswith("fsdp"):
    fully_shard(model, mesh=mesh["dp"])
if layout == "flat":
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
forward = torch.compile(lambda x: model(x), backend="eager") if "compiled_function" in on else model

for step in range(4):
    whole = torch.randn(8, 8, generator=torch.Generator().manual_seed(step))
    share = whole.chunk(mesh["dp"].size())[0 if "same_data" in on else mesh["dp"].get_local_rank()]
    for inputs in share.chunk(2):
        output = forward(inputs)
        if layout == "hand_tp":
            total = output.detach().clone()
            dist.all_reduce(total)
            output = output + (total - output.detach())
        (nn.functional.mse_loss(output, inputs.flip(1)) / 2).backward()
    if "clips_first" in on:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    for parameter in model.parameters() if layout == "plain" else ():
        dist.all_reduce(parameter.grad.div_(1 if "summed" in on else ranks))
    if "clips" in on:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()

if layout.startswith("fsdp"):
    if "saves_shards" in on:
        torch.save(model.state_dict(), folder / f"shard{rank}.pt")
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict="saves_one_shard" not in on))
    if rank == 0:
        torch.save(weights, folder / "model.pt")
dist.destroy_process_group()
