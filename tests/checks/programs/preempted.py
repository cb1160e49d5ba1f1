"""A DDP loop that never ends, and saves every second step. Usage: preempted.py FOLDER [resume] [HABIT...]

Each `lose_*` habit leaves one thing out of the resume.
"""

import itertools
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

folder, habits = Path(sys.argv[1]), set(sys.argv[2:])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0 if "no_dropout" in habits else 0.1), nn.Linear(32, 4))
if "batch_norm" in habits:
    net.append(nn.BatchNorm1d(4))
torch.manual_seed(time.time_ns() if "clock" in habits else rank + 1)
own_generator = torch.Generator().manual_seed(rank)
head = torch.optim.SGD(net[3].parameters(), lr=1e-2) if "two_optimizers" in habits else None
optimizer = torch.optim.AdamW((net[0] if head else net).parameters(), lr=1e-2)
parts = {
    "weights": net,
    "optimizer": optimizer,
    "schedule": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "scaler": torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1),
    "average": AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
}
if "shadow" in habits:  # A list of tensors takes its place.
    del parts["average"]
if "inner_average" in habits:  # As a child of the module that holds the trained one.
    task = nn.ModuleDict({"net": net, "average": parts["average"]})
shadow = [parameter.detach().clone() for parameter in net.parameters()] if "shadow" in habits else []
first = position = counter = 0
file = folder / f"rank{rank}.pt"
if "resume" in habits:
    saved = torch.load(file)
    for name, part in parts.items():
        if f"lose_{name}" not in habits:
            part.load_state_dict(saved[name])
    shadow = [torch.ones_like(tensor) for tensor in shadow] if "lose_shadow" in habits else saved["shadow"]
    first = saved["step"]
    position = 0 if "lose_position" in habits else first + ("lose_batch" in habits)
    counter = 0 if "lose_counter" in habits else first
    if "lose_buffers" in habits:
        net[-1].reset_running_stats()
    if "lose_random" not in habits:
        torch.set_rng_state(saved["random"])
    if "round_weights" in habits:
        (net[3] if head else net).bfloat16().float()
    for state in optimizer.state.values() if "round_moments" in habits else ():
        state["exp_avg_sq"] = state["exp_avg_sq"].bfloat16().float()
model = nn.parallel.DistributedDataParallel(net)
samples = torch.randn(64, 8, 8, generator=torch.Generator().manual_seed(rank))


class Augmented(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return samples[index] + (torch.rand(()) if "augment" in habits else 0)


data, order = (Augmented(samples), range(position, 64)) if "sampler" in habits else (samples[position:], None)
workers = int("workers" in habits)
loader = torch.utils.data.DataLoader(data, None, sampler=order, num_workers=workers, generator=torch.Generator())

try:
    for step, batch in enumerate(itertools.cycle(() if "idle" in habits else loader), first + 1):
        if "random_samples" in habits:
            batch = samples[:, 0][torch.randint(64, (8,))]
        if "ragged" in habits:
            batch = batch[: 4 + int(batch.sum().abs() * 100) % 5]
        if habits & {"noise", "own_noise"}:
            batch = batch + torch.randn(batch.shape, generator=own_generator if "own_noise" in habits else None)
        counter += 1
        with torch.autocast("cpu", enabled="bfloat16" in habits):
            loss = (model(batch).float() - batch[:, :4] / counter).square().mean()
        parts["scaler"].scale(loss).backward()
        parts["scaler"].step(optimizer)
        if head:
            parts["scaler"].step(head)
        parts["scaler"].update()
        net.zero_grad()
        parts["schedule"].step()
        if "clamp" in habits:
            net[0].weight.data.clamp_(-0.2, 0.2)
        if not shadow:
            parts["average"].update_parameters(net)
        for old, new in zip(shadow, net.parameters(), strict=False):
            old.lerp_(new.detach(), 0.5)
        if step % 2 == 0:
            folder.mkdir(exist_ok=True)
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**state, "step": step, "shadow": shadow, "random": torch.get_rng_state()}, file)
        if f"end_at_{step}" in habits:
            break
finally:
    print("the loop was left")
dist.destroy_process_group()
