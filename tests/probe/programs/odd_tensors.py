"""Trains seeded random mixes of shapes, dtypes, layouts and optimizers. Usage: odd_tensors.py FILE CASES"""

import contextlib
import hashlib
import json
import pickle
import random
import sys
import warnings

import torch
from torch import nn

warnings.simplefilter("ignore")
SHAPES = [(), (1,), (0,), (3, 0), (5,), (4, 3), (1, 7, 1), (2, 3, 2, 2), (70_001,), (1, 66_000)]
TRAINED_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.complex64]
FROZEN_DTYPES = [*TRAINED_DTYPES, torch.float16, torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn]
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    lambda parameters: torch.optim.AdamW(parameters, lr=torch.tensor(0.1), foreach=False),
    lambda parameters: torch.optim.Adagrad(parameters, lr=0.1),
    lambda parameters: torch.optim.RMSprop(parameters, lr=0.1),
    lambda parameters: torch.optim.Rprop(parameters, lr=0.1),
]


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


DENSE_LAYOUTS = [
    lambda tensor: tensor,
    lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
]
ODD_TENSORS = [
    lambda: torch.eye(3).to_sparse(),
    lambda: torch.eye(3).to_sparse_csr(),
    lambda: torch.sparse_coo_tensor([[1], [2]], [1.0], (10**6, 10**6)),
    lambda: torch.full((4, 4), -torch.inf).triu(1),
    lambda: torch.full((200, 200), torch.finfo(torch.float32).min).triu(1),
    lambda: torch.full((2,), torch.nan),
    lambda: torch.ones(1).expand(3, 3),
    lambda: torch.ones(2, dtype=torch.complex64).conj(),
    lambda: torch.ones(3, device="meta"),
    lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    lambda: torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    lambda: freed(torch.ones(300)),
]


def train(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)

    def dense(dtypes):
        return choose(DENSE_LAYOUTS)(torch.randn(choose(SHAPES)).to(choose(dtypes)))

    model = nn.Module()
    model.sure = nn.Parameter(torch.randn(3))
    model.trained = nn.ParameterList(dense(TRAINED_DTYPES) for _ in range(3))
    model.frozen = nn.Parameter(dense(FROZEN_DTYPES), requires_grad=False)
    model.odd = nn.Parameter(ODD_TENSORS[seed % len(ODD_TENSORS)](), requires_grad=False)
    model.lazy = nn.parameter.UninitializedParameter(requires_grad=False)
    model.register_buffer("plain_buffer", dense(FROZEN_DTYPES))
    model.register_buffer(f"odd_buffer{seed}", ODD_TENSORS[-seed % len(ODD_TENSORS)]())
    model.add_module(f"rows{seed}", rows := nn.Embedding(5, 2, sparse=True))
    trained = [model.sure, *model.trained]
    optimizers = [choose(OPTIMIZERS)(trained), torch.optim.SparseAdam(rows.parameters())]
    clips, grows = choose([True, False]), choose([True, False])
    for step in range(3):
        if grows and step == 1:
            model.sure.data = torch.randn(4)
            optimizers[0].state.pop(model.sure)
            optimizers[0] = choose(OPTIMIZERS)(trained)
        loss = sum((p * torch.rand_like(p)).abs().float().square().mean().nan_to_num() for p in trained)
        (loss + rows(torch.tensor([1, 1, 3])).sum()).backward()
        del loss
        if clips:
            pickle.loads(pickle.dumps(nn.utils.clip_grad_norm_))(trained, 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    values = [p.detach().to(torch.complex128).numpy().tobytes() for p in (*trained, rows.weight)]
    return hashlib.sha256(b"".join(values) + torch.get_rng_state().numpy().tobytes()).hexdigest()


def pickles_every_function():
    """The probe wraps some of these."""
    import torch.distributed.checkpoint
    import torch.distributed.fsdp

    found = []
    for owner in (torch.autograd, nn.utils, nn.utils.clip_grad, torch.amp.GradScaler, torch.distributed.checkpoint):
        for name in ("backward", "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "scale", "save"):
            with contextlib.suppress(AttributeError):
                found.append(pickle.loads(pickle.dumps(getattr(owner, name))) is getattr(owner, name))
    return found


with open(sys.argv[1], "w") as file:
    json.dump({"digests": [train(seed) for seed in range(int(sys.argv[2]))], "pickles": pickles_every_function()}, file)
