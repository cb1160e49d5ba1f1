"""Fingerprints of this rank's shards. `core/fingerprints.py` has the arithmetic."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, cast

import numpy as np
import torch

from torchtitan_lite.compat.tensors import is_dtensor, is_sharding, local_tensor, shard_indices
from torchtitan_lite.core.fingerprints import WIDTH, Floats, Indices, projection_vectors

# Up to this size the cost is per call, not per element, so tensors of one layout are stacked.
SMALL_TENSOR = 1 << 15
# A large tensor is read in chunks of rows, so that the probe's copies stay out of the job's peak memory.
_CHUNK_ELEMENTS = 1 << 20
_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class Shard:
    """The part of a tensor that this rank holds."""

    shape: tuple[int, ...]
    indices: list[Indices]
    pieces: int
    _vectors: dict[tuple[torch.device, torch.dtype], tuple[Floats, torch.Tensor]] = field(default_factory=dict)

    @property
    def ranges(self) -> list[list[list[int]]]:
        """For each dimension, the `[start, stop]` ranges of global indices that are held."""
        chunks = (np.split(held, np.flatnonzero(np.diff(held) != 1) + 1) for held in self.indices)
        return [[[int(chunk[0]), int(chunk[-1]) + 1] for chunk in dimension if len(chunk)] for dimension in chunks]

    def vectors(self, like: torch.Tensor) -> tuple[Floats, torch.Tensor]:
        key = (like.device, like.dtype)
        if key not in self._vectors:
            rows, columns = projection_vectors(self.shape, self.indices)
            columns = np.asfortranarray(columns)  # In this order the narrow product is three times as fast.
            self._vectors[key] = rows, torch.from_numpy(columns).to(like)
        return self._vectors[key]


class Fingerprinter:
    def __init__(self) -> None:
        self._shards: dict[tuple[Any, ...], Shard] = {}

    def shard_of(self, tensor: torch.Tensor) -> Shard:
        distributed = cast(Any, tensor)
        layout = (id(distributed.device_mesh), distributed.placements) if is_dtensor(tensor) else ()
        key = (tensor.shape, *layout)
        if key not in self._shards:
            self._shards[key] = _find_shard(tensor)
        return self._shards[key]

    def fingerprints(self, tensors: Sequence[torch.Tensor], shards: Sequence[Shard]) -> Floats:
        """One row a tensor: its norm, then its projections."""
        rows = np.zeros((len(tensors), WIDTH))
        for positions, shard, stack in _stacks(tensors, shards):
            rows[positions] = _fingerprint(stack, shard)
        return rows

    def fingerprints_and_checksums(
        self, tensors: Sequence[torch.Tensor], shards: Sequence[Shard]
    ) -> tuple[Floats, Indices]:
        """The checksum changes with any single bit, which rounding would hide from the fingerprint."""
        rows, sums = np.zeros((len(tensors), WIDTH)), np.zeros(len(tensors), np.int64)
        for positions, shard, stack in _stacks(tensors, shards):
            rows[positions] = _fingerprint(stack, shard)
            sums[positions] = checksums(stack)
        return rows, sums

    def norms(self, tensors: Sequence[torch.Tensor], shards: Sequence[Shard]) -> Floats:
        norms = np.zeros(len(tensors))
        for positions, _, stack in _stacks(tensors, shards):
            norms[positions] = np.sqrt(sum(_squared_norms(_widened(chunk)) for chunk in _chunks(stack)))
        return norms


def checksums(stack: torch.Tensor) -> Indices:
    """For each tensor of a stack, the sum of its bit patterns, modulo 2**32."""
    bits = stack.flatten(1).contiguous().view(_SAME_WIDTH_INTEGER[min(stack.element_size(), 4)])
    chunks = bits.split(_CHUNK_ELEMENTS, 1) if bits.size(1) > _CHUNK_ELEMENTS else [bits]
    sums = [chunk.sum(1, dtype=torch.int32) for chunk in chunks]
    return reduce(torch.add, sums).cpu().numpy().astype(np.int64)


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """The gradient, dense and laid out like its parameter."""
    gradient = cast(Any, parameter.grad)
    if gradient is None:
        return None
    if is_dtensor(gradient) and gradient.placements != cast(Any, parameter).placements:
        # A partial sum has no norm until it is reduced. This is the probe's only collective.
        return gradient.redistribute(placements=cast(Any, parameter).placements, async_op=False)
    return gradient.to_dense() if gradient.is_sparse else gradient


def _find_shard(tensor: torch.Tensor) -> Shard:
    indices = [np.arange(size, dtype=np.int64) for size in tensor.shape]
    pieces = 1
    if is_dtensor(tensor):
        mesh = cast(Any, tensor).device_mesh
        for mesh_dim, placement in enumerate(cast(Any, tensor).placements):
            if is_sharding(placement):
                size, piece = mesh.size(mesh_dim), mesh.get_coordinate()[mesh_dim]
                indices[placement.dim] = shard_indices(placement, indices[placement.dim], size, piece)
                pieces *= size
    return Shard(tuple(tensor.shape), indices, pieces)


def _stacks(tensors: Sequence[torch.Tensor], shards: Sequence[Shard]) -> list[tuple[list[int], Shard, torch.Tensor]]:
    """The local values as stacks of matrices, each with its tensors' positions. Empty shards are left out."""
    locals_ = [local_tensor(tensor) for tensor in tensors]
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for position, (local, shard) in enumerate(zip(locals_, shards, strict=True)):
        if size := local.numel():
            groups[shard, local.dtype, local.device, position if size > SMALL_TENSOR else None].append(position)
    stacks = []
    for (shard, *_), positions in groups.items():
        stack = torch.stack([locals_[p] for p in positions]) if len(positions) > 1 else locals_[positions[0]].detach()
        rows = math.prod(len(held) for held in shard.indices[:1])
        stacks.append((positions, shard, stack.reshape(len(positions), rows, -1)))
    return stacks


def _widened(stack: torch.Tensor) -> torch.Tensor:
    if stack.is_complex():
        stack = stack.real + stack.imag
    # A large float32 tensor on the CPU is read in place. On a GPU, TF32 could spoil a float32 product.
    in_place = stack.is_cpu and stack.dtype == torch.float32 and stack.size(1) * stack.size(2) > SMALL_TENSOR
    return stack if in_place and _float32_products_are_exact() else stack.double()


def _float32_products_are_exact() -> bool:
    return cast(Any, torch.backends.mkldnn).matmul.fp32_precision in ("none", "ieee")


def _squared_norms(chunk: torch.Tensor) -> Floats:
    # By row first: one float32 sum over millions of elements is off by more than the tolerances.
    # What is left is small, and numpy's calls cost less than torch's.
    by_row = torch.linalg.vector_norm(chunk, dim=2).cpu().numpy()
    return np.einsum("tr,tr->t", by_row, by_row, dtype=np.float64)


def _fingerprint(stack: torch.Tensor, shard: Shard) -> Floats:
    sums, start, device = np.zeros((len(stack), WIDTH)), 0, stack.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        for chunk in map(_widened, _chunks(stack)):
            rows, columns = shard.vectors(chunk)
            sums[:, 0] += _squared_norms(chunk)
            by_row = (chunk @ columns).cpu().numpy()
            with np.errstate(invalid="ignore"):  # The tensor may hold infinities of both signs.
                sums[:, 1:] += np.einsum("trp,rp->tp", by_row, rows[start : start + chunk.size(1)])
            start += chunk.size(1)
    sums[:, 0] **= 0.5
    return sums


def _chunks(stack: torch.Tensor) -> Sequence[torch.Tensor]:
    rows = max(1, _CHUNK_ELEMENTS // stack.size(2))
    return stack.split(rows, 1) if stack.size(1) > rows else [stack]
