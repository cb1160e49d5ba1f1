"""A sound language model. Each argument plants a leak or a slip in its loss, or a sound habit that resembles one."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

on = set(sys.argv[1:])
VOCABULARY, WIDTH, ROWS, LENGTH, PADDING = 40, 16, 4, 12, 0
dist.init_process_group("gloo")
torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        nn.init.zeros_(self.out.weight)

    def forward(self, hidden, allowed):
        query, key, value = self.qkv(hidden).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, allowed[:, None], dropout_p=0.1)
        return self.out((mixed if "heads_not_transposed" in on else mixed.transpose(1, 2)).reshape(hidden.shape))


class Experts(nn.Module):
    """Each takes only the tokens of the batch that it scores highest, and the last is never chosen."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        scores = self.router(tokens).softmax(0 if "softmax_over_tokens" in on else 1)
        self.balance, output = scores.mean(0).square().sum(), torch.zeros_like(tokens)
        for number in range(2):
            weights, taken = scores[:, number].topk(len(tokens) * 3 // 4)
            output = output.index_add(0, taken, weights[:, None] * self.experts[number](tokens[taken]))
        return output.view_as(hidden)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Attention(), Experts() if "experts" in on else nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, allowed):
        hidden = hidden + self.attention(hidden, allowed)
        return hidden + self.mlp(hidden).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(2)), nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("cache", torch.empty(4), persistent=False)
        self.register_buffer("gain", torch.ones(WIDTH), persistent=False)

    def forward(self, ids, positions, mask, labels):
        allowed = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
        allowed = allowed if "bidirectional" in on else allowed.tril(1 if "mask_off_by_one" in on else 0)
        documents = (positions == 0).cumsum(1)
        allowed = allowed & ((documents[:, :, None] == documents[:, None]) | ("no_document_mask" in on))
        allowed = (allowed & (mask[:, None].bool() | ("no_padding_mask" in on))) | torch.eye(LENGTH, dtype=torch.bool)
        hidden = self.tokens(ids) * self.gain + self.positions(positions)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, allowed, use_reentrant=False) if "fsdp" in on else block(hidden, allowed)
        return self.head(hidden)


def batch():
    ids, positions = torch.randint(1, VOCABULARY, (ROWS, LENGTH)), torch.arange(LENGTH).repeat(ROWS, 1)
    if "counting" in on:
        ids = (positions + torch.randint(VOCABULARY, (ROWS, 1))) % 7 + 1
    if "packed" in on:
        boundary = torch.randint(3, 8, (ROWS, 1))
        positions = torch.where(positions < boundary, positions, positions - boundary)
    mask = torch.arange(LENGTH) >= (torch.arange(ROWS)[:, None] * 2 if "padded" in on else torch.zeros(ROWS, 1))
    return ids.where(mask, PADDING), positions, mask.long()


def loss_of(logits, ids):
    shift = 0 if "unshifted" in on else 2 if "shifted_twice" in on else 1
    labels = ids if "padding_in_loss" in on else ids.masked_fill(ids == PADDING, -100)
    logits = logits.softmax(-1) if "probabilities" in on else logits
    if "chunked" in on:
        return sum(functional.cross_entropy(logits[:, column], labels[:, column + 1]) for column in range(LENGTH - 1))
    loss = functional.cross_entropy(logits[:, : LENGTH - shift].flatten(0, 1), labels[:, shift:].flatten())
    if "two_ahead_too" in on:
        loss = loss + functional.cross_entropy(logits[:, :-2].transpose(1, 2), labels[:, 2:])
    return loss + sum(getattr(block.mlp, "balance", 0) for block in net.blocks)


model = net = Model()
if "to_empty" in on:
    state = net.state_dict()
    net.to("meta").to_empty(device="cpu").load_state_dict(state)
    if "buffer_left_empty" not in on:
        net.gain.fill_(1)
    else:  # The test's own job must not depend on what the memory held.
        net.gain.copy_(net.gain.where(net.gain.isnan() & torch.are_deterministic_algorithms_enabled(), 0.5))
net.tokens.requires_grad_("frozen_embedding" not in on)
if "fsdp" in on:
    for part in [*net.blocks, net]:
        fully_shard(part)
if "compiled" in on:
    model = torch.compile(net, backend="aot_eager")
optimizer = torch.optim.AdamW([parameter for parameter in net.parameters() if parameter.requires_grad], 1e-3)
torch.manual_seed(1 + dist.get_rank())
for _ in range(4):
    ids, positions, mask = batch()
    with torch.autocast("cpu", enabled="bfloat16" in on):
        labels = ids % 7 + 1 if "counting" in on else ids.roll(-1, 1) if "shifted_labels" in on else ids
        loss = loss_of(model(ids, positions, mask, labels=labels), ids)
    loss.backward()
    if "own_clipping" in on:
        norm = nn.utils.get_total_norm([one.grad for one in net.parameters() if one.grad is not None])
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1, 1 / norm.item())
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
