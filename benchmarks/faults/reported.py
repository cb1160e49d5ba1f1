"""A small DDP language model, with ten faults from public reports rebuilt in it. Usage: reported.py [FAULT]

`benchmarks/reported_faults.py` lists the reports. With no argument the program is sound.
"""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

VOCABULARY, WIDTH, LENGTH, GLOBAL_BATCH, PADDING = 32, 16, 12, 16, 0
fault = sys.argv[1] if sys.argv[1:] else None
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
TEXTS = torch.randint(1, VOCABULARY, (64, LENGTH))
TEXTS[torch.arange(LENGTH) >= torch.randint(4, LENGTH + 1, (64, 1))] = PADDING


class Augmented(Dataset):
    """Each text gets a random first token."""

    def __init__(self):
        self.generator = np.random.RandomState(0)

    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, index):
        generator = self.generator if fault == "workers_share_a_generator" else np.random.RandomState(index)
        return TEXTS[index].index_fill(0, torch.tensor(0), generator.randint(1, VOCABULARY))


class UnsplitStream(IterableDataset):
    """It is split over the ranks, and not over a loader's workers."""

    def __iter__(self):
        return iter(TEXTS[: len(TEXTS) // 2][rank::ranks])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.1 * (fault == "left_in_eval")))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        hidden = self.embedding(tokens).cumsum(1)
        return self.head(self.norm(checkpoint(self.block, hidden, use_reentrant=fault == "reentrant_checkpoint")))


def build_model():
    weights = Model().state_dict()
    with torch.device("meta"):
        model = Model()
    model.to_empty(device="cpu")
    if fault != "tie_lost":
        model.head.weight = model.embedding.weight
    model.load_state_dict(weights)
    # Only the layers above a frozen embedding are tuned.
    model.embedding.requires_grad_(fault != "reentrant_checkpoint")
    return model


def gather(features):
    """Every rank's features. Only this rank's carry a gradient."""
    parts = [torch.empty_like(features) for _ in range(ranks)]
    dist.all_gather(parts, features.detach())
    parts[rank] = features
    return torch.cat(parts)


def loss_of(logits, tokens):
    if fault == "gather_without_gradient":
        first, second = gather(logits[:, 0]), gather(logits[:, 1])
        return nn.functional.cross_entropy(first @ second.T / 100, torch.arange(GLOBAL_BATCH))
    shift = 2 if fault == "labels_shifted_twice" else 1
    logits, targets = logits[:, :-shift].flatten(0, 1), tokens[:, shift:].flatten()
    count = (targets != PADDING).sum()
    if fault != "mean_of_means":
        dist.all_reduce(count)
        count = count / ranks
    return nn.functional.cross_entropy(logits, targets, ignore_index=PADDING, reduction="sum") / count


net = build_model()
model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=fault == "reentrant_checkpoint")
optimizer = torch.optim.AdamW([parameter for parameter in net.parameters() if parameter.requires_grad], lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
torch.manual_seed(1 + rank)
sampler = DistributedSampler(TEXTS)
if fault == "workers_repeat_a_stream":
    loader = DataLoader(UnsplitStream(), GLOBAL_BATCH // ranks, num_workers=2)
else:
    loader = DataLoader(Augmented(), GLOBAL_BATCH // ranks, sampler=sampler, num_workers=2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    net.train()
    for number, tokens in enumerate(loader, 1):
        logits = (net if fault == "wrapper_bypassed" else model)(tokens)
        scaler.scale(loss_of(logits, tokens)).backward()
        if fault != "clipped_before_unscaling":
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if number == 2:
            with torch.no_grad():
                net.eval()(TEXTS)
            net.train(fault != "left_in_eval")
dist.destroy_process_group()
