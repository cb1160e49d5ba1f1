"""The built-in benchmarks. Tensors are tiny, since only the graph's size matters."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torchtitan_lite.compat.trainer import join_fake_process_group
from torchtitan_lite.compile_cost.definition import CompileBenchmark
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.model.llama import Block, causal_attention, rope_table
from torchtitan_lite.trainer.options import Model

_POSITIONS = 8
_CHAINS_FED = 3

Built = tuple[Callable[..., Any], list[Tensor]]


def build_benchmarks() -> list[CompileBenchmark]:
    return [
        CompileBenchmark("llama_block", llama_blocks, (1, 2, 3)),
        CompileBenchmark("context_parallel", context_parallel, (2, 4, 8)),
        CompileBenchmark("fusible_chains", fusible_chains, (6, 10, 14)),
    ]


def llama_blocks(layers: int) -> Built:
    config = Model()
    shape = model_shape(config)
    blocks = [Block(config, causal_attention) for _ in range(layers)]

    def forward(x: Tensor, rope: Tensor) -> Tensor:
        for block in blocks:
            x = block(x, rope)
        return x

    return forward, [_leaf(1, _POSITIONS, shape.dim), rope_table(torch.arange(_POSITIONS), shape)]


def context_parallel(ranks: int) -> Built:
    """The last rank's attention: to each rank's keys in turn, merged by logsumexp as ring attention does."""
    if dist.is_initialized():
        dist.destroy_process_group()
    join_fake_process_group(ranks - 1, ranks)
    mesh = init_device_mesh("cpu", (ranks,))

    def attend(query: Tensor, keys_and_values: Tensor) -> tuple[Tensor, Tensor]:
        key, value = keys_and_values.unbind()
        scores = query @ key.mT
        return scores.softmax(-1) @ value, scores.logsumexp(-1, keepdim=True)

    def forward(query: Tensor, local: Tensor) -> Tensor:
        gathered = DTensor.from_local(local, mesh, [Shard(0)]).redistribute(mesh, [Replicate()])
        first, *rest = gathered.to_local(grad_placements=[Partial()]).unbind()  # 2.11 cannot trace it as `full_tensor`.
        out, logsumexp = attend(query, first)
        for keys_and_values in rest:
            part, part_logsumexp = attend(query, keys_and_values)
            out = torch.lerp(out, part, torch.sigmoid(part_logsumexp - logsumexp))
            logsumexp = logsumexp + F.softplus(part_logsumexp - logsumexp)
        return out

    return forward, [_leaf(_POSITIONS, 4), _leaf(1, 2, _POSITIONS, 4)]


def fusible_chains(chains: int) -> Built:
    """Each chain feeds the next few, so paths multiply, and a pass that walks paths instead of nodes blows up."""

    def forward(x: Tensor) -> Tensor:
        ends: list[Tensor] = []
        for number in range(chains):
            link = x * (number + 2)
            for earlier in ends[-_CHAINS_FED:]:
                link = link + earlier
            ends.append(link.cos() * link)
        return ends[-1] + x

    return forward, [_leaf(_POSITIONS)]


def _leaf(*shape: int) -> Tensor:
    return torch.ones(shape, requires_grad=True)
