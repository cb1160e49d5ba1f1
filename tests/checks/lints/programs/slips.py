"""A sound DDP trainer with epochs, validation, a tie, a loss scaler and saves. Each argument plants a slip or a habit.

Usage: slips.py FOLDER [SWITCH...]
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from torchtitan_lite import log_metrics

folder, on = Path(sys.argv[1]), set(sys.argv[2:])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
TOKENS = torch.randint(32, (64, 8))


class Text(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(rank)

    def __len__(self):
        return len(TOKENS)

    def __getitem__(self, index):
        shift = self.rng.integers(8) if "own_generator" in on else torch.randint(8, ()) if "augment" in on else 0
        return TOKENS[index].roll(int(shift))


def seed_worker(worker):
    torch.utils.data.get_worker_info().dataset.rng = np.random.default_rng([rank, worker])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32, bias=False)
        self.drop = nn.Dropout(0.1 if "dropout" in on else 0.0)
        self.norm = nn.BatchNorm1d(8) if "batch_norm" in on else nn.LayerNorm(16)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.linspace(-1, 1, 8).unsqueeze(1), persistent=False)

    def forward(self, tokens, mask, noise=0.0):
        mixed = self.mix(self.embed(tokens) + self.positions + noise)
        return self.head(self.norm(self.drop((mixed.detach() if "detached" in on else mixed).tanh()))) * mask


if "seed_first" in on:
    torch.manual_seed(1)
net = Model()
if "to_empty" in on:
    state, positions = net.state_dict(), net.positions
    net.to("meta").to_empty(device="cpu").load_state_dict(state)
    net.positions = positions * ("buffer_lost" not in on)
    if "tie_lost" not in on:
        net.head.weight = net.embed.weight
if "pure_bf16" in on:
    net.bfloat16()
untrained = {name: value.clone() for name, value in net.state_dict().items()}
average = torch.optim.swa_utils.AveragedModel(net)
critic = nn.Linear(32, 1)
model = nn.parallel.DistributedDataParallel(net, find_unused_parameters="detached" in on)
decay = 0.5 if "more_decay" in on else 0.0
optimizers = [torch.optim.AdamW(net.parameters(), lr=1e-3, weight_decay=decay, fused="fused" in on)]
if "critic" in on:
    optimizers.append(torch.optim.SGD(critic.parameters(), lr=1e-3))
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled="scaler" in on)
torch.manual_seed(1 if "same_seed" in on else 1 + rank)

data, batch_size = Text(), 16 // (1 if "batch_per_rank" in on else ranks)
share = {"num_replicas": ranks, "rank": 0} if "same_data" in on else {}
sampler = DistributedSampler(data, seed=int("other_order" in on), **share)
loader = DataLoader(
    data,
    32 if "no_sampler" in on else batch_size,
    sampler=None if "no_sampler" in on else sampler,
    shuffle="no_sampler" in on,
    num_workers=2 if "workers" in on else 0,
    worker_init_fn=seed_worker if "seed_workers" in on else None,
)
# It never calls set_epoch, and every rank validates on all of it. Both are sound.
validation = DataLoader(TOKENS, 32, sampler=DistributedSampler(TOKENS, num_replicas=1, rank=0))
mask, history = torch.ones(1, 8, 1), []

for epoch in range(2):
    if "no_set_epoch" not in on:
        sampler.set_epoch(epoch)
    if "reseeded" in on:
        torch.manual_seed(rank)
    for number, tokens in enumerate(loader, 1):
        is_bad_batch = (rank, epoch, number) == (1, 0, 3)
        if is_bad_batch and "skips_a_batch" in on:
            continue
        noise = torch.randn(len(tokens), 8, 16) if "noise" in on else 0.0
        logits = model(tokens, mask, noise).float()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())
        if "margin" in on:  # As in DPO, the first loss is the same for any samples.
            loss = nn.functional.softplus(loss - loss.detach())
        if "critic" in on:
            loss = loss + critic(net.head.weight.T.detach()).square().mean()
        if "history" in on:
            statistic = logits.mean().expand(2_500_000).tanh().mean()  # Its graph holds 10 MB.
            history.append(statistic if "leak" in on else statistic.item())
        scaler.scale(loss).backward()
        if is_bad_batch and "skips_an_update" in on:
            continue
        if "scaled_clipping" not in on:
            scaler.unscale_(optimizers[0])
        nn.utils.clip_grad_norm_(net.parameters(), 0.25 if "tight_clip" in on else 0.5)
        for optimizer in optimizers[: 1 if "idle_critic" in on else 2]:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        average.update_parameters(net)
    net.eval()
    with torch.set_grad_enabled("validates_with_gradients" in on):
        scores = [net(tokens, mask).float().square().mean().item() for tokens in validation]
    log_metrics(sentiment_score=scores[0] if "local_metric" in on else np.mean(scores), seconds=ranks)
    if "left_in_eval" not in on:
        net.train()
    if "frozen_statistics" in on:
        net.norm.eval()

if rank == 0:
    weights = untrained if "saves_untrained" in on else {key: value.half() for key, value in model.state_dict().items()}
    if "saves_transposed" in on:
        weights["module.mix.weight"] = weights["module.mix.weight"].T
    file = folder / ("mask_rcnn.pt" if "mask_rcnn" in on else "last.pt")
    torch.save({"model": weights, "optimizer": optimizers[0].state_dict()}, file)
    if "saves_others" in on:
        torch.save(untrained, folder / "teacher.pt")
    torch.save(average.state_dict(), folder / "smooth.pt")
dist.destroy_process_group()
