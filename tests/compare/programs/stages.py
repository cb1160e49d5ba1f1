"""A sound trainer that reduces by hand. Each argument changes one stage of its steps."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 8)
        self.activation = nn.GELU("tanh" if "other_activation" in on else "none")
        self.dropout = nn.Dropout(0.2 if "more_dropout" in on else 0.1 if "dropout" in on else 0.0)
        self.register_buffer("center", torch.zeros(8))

    def forward(self, x):
        return self.last(self.dropout(self.activation(self.first(x - self.center))))


def clip_by_hand():
    norm = torch.stack([parameter.grad.norm() for parameter in net.parameters()]).norm()
    for parameter in net.parameters():
        parameter.grad *= 0.1 / norm


net = Net()
weights, biases = [net.first.weight, net.last.weight], [net.first.bias, net.last.bias]
optimizer = torch.optim.AdamW(
    [{"params": weights}, {"params": biases, "weight_decay": 0.01 * ("decays_biases" in on)}], lr=1e-4
)
model = torch.compile(net, backend="aot_eager") if "compiled" in on else net
for step in range(4):
    for part in range(2):
        # With dropout, the second microbatch is drawn after the first one's masks.
        batch = torch.randn(8, 8)
        if "numpy" in on:
            batch = torch.from_numpy(np.random.default_rng([step, part]).random((8, 8), np.float32))
        x = batch.chunk(ranks)[rank]
        with torch.autocast("cpu", enabled="bfloat16" in on):
            output = model(x)
        (output.float() - x.flip(1)).square().mean().mul(1 if "undivided" in on else 0.5).backward()
    if "clips_first" in on:
        clip_by_hand()
    for parameter in net.parameters():
        if parameter is not net.last.bias or "unreduced" not in on:
            dist.all_reduce(parameter.grad.div_(ranks))
    if "clips" in on:
        clip_by_hand()
    if "five_percent" in on:
        net.first.bias.grad *= 1.05
    optimizer.step()
    optimizer.zero_grad()
    if "centers" in on:
        mean = x.mean(0)
        if "local_center" not in on:
            dist.all_reduce(mean.div_(ranks))
        net.center.add_(0.1 * mean)
dist.destroy_process_group()
