"""A small language model that is split by hand. Each argument chooses a layout or a habit, or plants a fault."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
# The ranks form a grid. Tensor parallel is its fastest axis, and what is left over is data parallel.
width = min(ranks, 2) if on & {"tensor", "experts"} else 1
stages = min(ranks, 2) if "pipeline" in on else 1
column, stage, replica, replicas = (
    rank % width,
    rank // width % stages,
    rank // width // stages,
    ranks // width // stages,
)
grid = torch.arange(ranks).view(replicas, stages, width)
groups = [
    dist.new_subgroups_by_enumeration(grid.movedim(axis, -1).flatten(0, 1).tolist())[0] for axis in range(grid.ndim)
]
data_group, stage_group, tensor_group = groups
parts = width if "tensor" in on else 1
VOCABULARY, SIZE, LAYERS, EXPERTS = (21 if "padded" in on else 20), 8, 4, 4


class Sum(torch.autograd.Function):
    """Over the tensor-parallel ranks, in the forward pass or in the backward pass."""

    @staticmethod
    def forward(ctx, x, in_forward):
        ctx.in_forward = in_forward
        x = x.clone()
        if in_forward:
            dist.all_reduce(x, group=tensor_group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if not ctx.in_forward:
            dist.all_reduce(gradient, group=tensor_group)
        return gradient, None


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        pieces = [torch.empty_like(x) for _ in range(parts)]
        dist.all_gather(pieces, x.contiguous(), group=tensor_group)
        return torch.cat(pieces, -1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(parts, -1)[0 if "wrong_shard" in on else column % parts]


def weight(*shape, dim=None, fused=1, zeros=False):
    local = [-(-size // parts) if axis == dim else size for axis, size in enumerate(shape)]
    if dim is None or on & {"own_seed", "same_seed"}:
        seed = int(torch.randint(1 << 30, ())) + column * ("own_seed" in on and dim is not None)
        values = torch.randn(local, generator=torch.Generator().manual_seed(seed))
    else:
        values = torch.cat([one.chunk(parts, dim)[column % parts] for one in torch.randn(shape).chunk(fused, dim)], dim)
    parameter = nn.Parameter(values * (0 if zeros else 0.4))
    if "marked" in on:
        vars(parameter).update(tensor_model_parallel=dim is not None, partition_dim=dim, partition_stride=fused)
    return parameter


class Projection(nn.Module):
    def __init__(self, inputs, outputs, dim=None, fused=1):
        super().__init__()
        self.dim, self.weight = dim, weight(outputs, inputs, dim=dim, fused=fused)
        self.bias = weight(outputs, dim=0 if dim == 0 else None, fused=fused, zeros=True)

    def forward(self, x):
        if parts == 1 or self.dim is None:
            return F.linear(x, self.weight, self.bias)
        if self.dim == 0:
            return F.linear(Sum.apply(x, False), self.weight, self.bias)
        return Sum.apply(F.linear(x, self.weight), True) + self.bias


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(SIZE)
        self.up = Projection(SIZE, 24 if "fused" in on else 12, 0, 2 if "fused" in on else 1)
        self.down = Projection(12, SIZE, 1)
        if "experts" in on:
            experts, count = [Projection(SIZE, SIZE) for _ in range(EXPERTS)], EXPERTS // width
            self.experts = nn.ModuleList(experts[column * count : (column + 1) * count])

    def forward(self, x):
        hidden = self.up(self.norm(x))
        x = x + self.down(F.glu(hidden) if "fused" in on else hidden.tanh())
        if "experts" in on:
            shared, first = Sum.apply(x, False), 0 if "wrong_expert" in on else column * len(self.experts)
            mixed = sum(expert(shared).sin() / (1 + number) for number, expert in enumerate(self.experts, first))
            x = x + Sum.apply(mixed, True)
        return x


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = weight(VOCABULARY, SIZE, dim=0)
        if "marked" in on:
            self.weight.shared_embedding = True

    def forward(self, ids):
        rows = len(self.weight)
        local = ids - column % parts * (rows - ("wrong_offset" in on))
        x = F.embedding(local.clamp(0, rows - 1), self.weight) * ((local >= 0) & (local < rows)).unsqueeze(-1)
        return Sum.apply(x, True) if parts > 1 else x


class Chunk(nn.Module):
    """Each counts its layers from 0. The output uses the embedding's weight, or a copy of it on the last stage."""

    def __init__(self, embedding, layers, is_first, is_last):
        super().__init__()
        self.embedding, self.layers = embedding if is_first else None, nn.ModuleList(layers)
        self.output, self.is_last = embedding if is_last and not is_first else None, is_last

    def forward(self, x):
        x = self.embedding(x) if self.embedding else x
        for layer in self.layers:
            x = layer(x)
        if not self.is_last:
            return x
        tied = (self.output or self.embedding).weight
        logits = Gather.apply(Sum.apply(x, False) @ tied.T) if parts > 1 else x @ tied.T
        return logits if "padding_counts" in on else logits[..., :VOCABULARY]


def train_on(ids):
    passes = []
    for position, chunk in zip(positions, chunks, strict=True):
        x = ids
        if position:
            dist.recv(x := torch.empty(*ids.shape, SIZE), int(grid[replica, (position - 1) % stages, column]))
            x.requires_grad_()
        y = chunk(x)
        if not chunk.is_last:
            dist.send(y.detach(), int(grid[replica, (position + 1) % stages, column]))
        passes.append((position, chunk, x, y))
    for position, chunk, x, y in reversed(passes):
        if chunk.is_last:
            F.cross_entropy(y.flatten(0, 1), ids.roll(1, 1).flatten()).backward()
        else:
            dist.recv(gradient := torch.empty_like(y), int(grid[replica, (position + 1) % stages, column]))
            y.backward(gradient)
        if position:
            dist.send(x.grad, int(grid[replica, (position - 1) % stages, column]))
    if stages > 1 and "tie_not_reduced" not in on:
        dist.all_reduce(embedding.weight.grad, group=stage_group)
    for parameter in parameters:
        dist.all_reduce(parameter.grad.div_(replicas), group=data_group)


def flat(tensors):
    """With padding, so that the replicas can share it out."""
    values = torch.cat([tensor.detach().flatten() for tensor in tensors])
    return F.pad(values, (0, -len(values) % (16 * replicas)))


def masters_of(tensors):
    if "flat_master" in on:
        return [flat(tensors).chunk(replicas)[replica].clone()]
    if "sliced_master" in on:
        return [tensor.detach().flatten().chunk(replicas)[replica].clone() for tensor in tensors]
    return [tensor.detach().clone() for tensor in tensors]


def copy_back():
    if "no_gather" in on:
        for parameter, master in zip(parameters, masters, strict=True):
            parameter.data.view(-1).chunk(replicas)[replica].copy_(master)
        return
    wholes = masters
    if "master" not in on:
        wholes = [master.new_empty(replicas * len(master)) for master in masters]
        for whole, master in zip(wholes, masters, strict=True):
            dist.all_gather_into_tensor(whole, master, group=data_group)
    values = flat(wholes)[: sum(sizes := [parameter.numel() for parameter in parameters])].split(sizes)
    for parameter, new in list(zip(parameters, values, strict=True))["stale_embedding" in on :]:
        parameter.data.copy_(new.view_as(parameter))


torch.manual_seed(rank if "seed_by_rank" in on else 0)
embedding, layers = Embedding(), [Layer() for _ in range(LAYERS)]
count = stages * (2 if "interleaved" in on and stages > 1 else 1)
positions, share = range(stage, count, stages), LAYERS // count
chunks = [Chunk(embedding, layers[i * share : (i + 1) * share], i == 0, i == count - 1) for i in positions]
del layers
parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
masters = masters_of(parameters) if on & {"master", "sliced_master", "flat_master"} else None
optimizer = torch.optim.SGD(masters or parameters, lr=0.05, momentum=0.9, weight_decay=0.01)
container = torch.optim.Optimizer(masters or parameters, {}) if "contained" in on else None  # As torchtitan has.
for step in range(3):
    train_on(torch.randint(VOCABULARY, (4, 6), generator=torch.Generator().manual_seed(step)).chunk(replicas)[replica])
    for master, gradient in zip(masters or (), masters_of([p.grad for p in parameters]), strict=False):
        master.grad = gradient
    optimizer.step()
    if masters:
        copy_back()
    for parameter in parameters:
        parameter.grad = None
dist.destroy_process_group()
