"""Fingerprints of this rank's shards. `core/fingerprints.py` has the arithmetic."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
import torch

from torchtitan_lite.compat.tensors import holds_no_values, is_dtensor, is_sharding, local_tensor, shard_indices
from torchtitan_lite.core.fingerprints import (
    COLUMN_SALT,
    PROJECTIONS,
    ROW_SALT,
    TILE,
    WIDTH,
    Floats,
    Indices,
    column_indices,
    tile_entries,
    tile_factors,
)
from torchtitan_lite.probe.context import Unreadable

# Up to this size the cost is per call, not per element, so tensors of one layout are stacked.
SMALL_TENSOR = 1 << 15
# Tensors are read in chunks of this size, so that the probe's copies stay out of the job's peak memory.
_CHUNK_ELEMENTS = 1 << 20
_LARGEST_SPARSE_TENSOR = 1 << 23
MASK_VALUE = 1e8
"""From this size on, a value in a mask stands for infinity."""
_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32}

Held = range | Indices
T = TypeVar("T")


@dataclass(frozen=True)
class _Tile:
    """Consecutive local rows or columns whose global indices lie in one tile."""

    local: range
    in_tile: slice | Indices
    table_size: int
    factors: Floats


@dataclass(frozen=True)
class _Block:
    """A matrix within the shard's flattened values."""

    start: int
    shape: tuple[int, int]
    rows: list[_Tile]
    columns: list[_Tile]


@dataclass(eq=False)
class Shard:
    """The part of a tensor that this rank holds."""

    shape: tuple[int, ...]
    indices: Sequence[Held]
    """The global indices along each dimension, or one range of the flattened tensor if `is_flat`."""
    pieces: int
    is_flat: bool = False

    @property
    def ranges(self) -> list[list[list[int]]]:
        """`indices` as `[start, stop]` ranges."""
        return [
            [[int(part[0]), int(part[-1]) + 1] for part in _consecutive(held) if len(part)] for held in self.indices
        ]

    @cached_property
    def size(self) -> int:
        return math.prod(map(len, self.indices))

    @cached_property
    def blocks(self) -> list[_Block]:
        if self.is_flat:
            matrices = _flat_matrices(cast(range, self.indices[0]), math.prod(self.shape[1:]))
        else:
            matrices = [(self.indices[0] if self.indices else range(1), _columns(self.shape, self.indices))]
        blocks, start = [], 0
        for rows, columns in matrices:
            blocks.append(
                _Block(start, (len(rows), len(columns)), _tiles(rows, ROW_SALT), _tiles(columns, COLUMN_SALT))
            )
            start += len(rows) * len(columns)
        return blocks


class Fingerprinter:
    """Its methods raise `Unreadable` for a tensor whose values cannot be read."""

    def __init__(self) -> None:
        self._shards: dict[tuple[Any, ...], Shard] = {}

    def shard_of(self, tensor: torch.Tensor) -> Shard:
        if tensor.is_nested:
            raise Unreadable("it is a nested tensor")
        distributed = cast(Any, tensor)
        layout = (id(distributed.device_mesh), distributed.placements) if is_dtensor(tensor) else ()
        key = (tensor.shape, *layout)
        if key not in self._shards:
            self._shards[key] = _find_shard(tensor)
        return self._shards[key]

    def flat_shard(self, shape: tuple[int, ...], elements: range, pieces: int) -> Shard:
        if len(elements) == math.prod(shape):
            shard = Shard(shape, [range(size) for size in shape], pieces)
        else:
            shard = Shard(shape, [elements], pieces, is_flat=True)
        return self._shards.setdefault((shape, elements, pieces), shard)

    def fingerprints(self, tensors: Sequence[torch.Tensor], shards: Sequence[Shard]) -> Floats:
        """One row a tensor: its norm, then its projections."""
        rows = np.zeros((len(tensors), WIDTH))
        for positions, shard, stack in _stacks(tensors, shards):
            rows[positions] = _fingerprint(stack, shard, _widened)
        return rows

    def fingerprints_and_checksums(
        self, tensors: Sequence[torch.Tensor], shards: Sequence[Shard]
    ) -> tuple[Floats, Indices]:
        """The checksum changes with any single bit, which rounding would hide from the fingerprint."""
        rows, sums = np.zeros((len(tensors), WIDTH)), np.zeros(len(tensors), np.int64)
        for positions, shard, stack in _stacks(tensors, shards):
            rows[positions] = _fingerprint(stack, shard, _widened)
            sums[positions] = checksums(stack)
        return rows, sums

    def norms(self, tensors: Sequence[torch.Tensor], shards: Sequence[Shard]) -> Floats:
        norms = np.zeros(len(tensors))
        for positions, shard, stack in _stacks(tensors, shards):
            norms[positions] = np.sqrt(sum(_squared_norms(_widened(chunk)) for chunk, *_ in _chunks(stack, shard)))
        return norms

    def mask_fingerprint(self, tensor: torch.Tensor, shard: Shard) -> tuple[Floats, int, int]:
        """The fingerprint with NaN read as 0 and huge values as their sign, and the counts of NaNs and infinities."""
        nans = infinities = 0

        def bounded(chunk: torch.Tensor) -> torch.Tensor:
            nonlocal nans, infinities
            chunk = _widened(chunk).double()
            nans, infinities = nans + int(chunk.isnan().sum()), infinities + int(chunk.isinf().sum())
            return torch.where(chunk.abs() >= MASK_VALUE, chunk.sign(), chunk).nan_to_num_(0.0)

        rows = [_fingerprint(stack, shard, bounded)[0] for _, _, stack in _stacks([tensor], [shard])]
        return rows[0] if rows else np.zeros(WIDTH), nans, infinities


def read_each(
    entries: list[T], read: Callable[[list[T]], Iterable[Any]], report: Callable[[T, str], None]
) -> list[tuple[T, Any]]:
    """Each entry with its result from one batched `read`. An unreadable entry is reported and left out."""
    try:
        return list(zip(entries, read(entries), strict=True))
    except Unreadable as reason:
        if len(entries) == 1:
            report(entries[0], str(reason))
            return []
    middle = len(entries) // 2
    return read_each(entries[:middle], read, report) + read_each(entries[middle:], read, report)


def dense_values(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values as a plain strided tensor. Raises `Unreadable`."""
    local = local_tensor(tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.is_meta:
        if torch.nn.parameter.is_lazy(local) or holds_no_values(local):
            raise Unreadable("it has no values")
        if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Unreadable(f"it is a {type(local).__name__}, which hides its values")
    if local.is_nested:
        raise Unreadable("it is a nested tensor")
    if local.layout != torch.strided:
        if local.numel() > _LARGEST_SPARSE_TENSOR:
            raise Unreadable("it is sparse, and too large to make dense")
        return local.detach().to_dense()
    # Reading past the end of a storage kills the process. FSDP frees a storage by resizing it to 0.
    if local.untyped_storage().nbytes() == 0 and local.numel():
        raise Unreadable("its storage was freed")
    return local.dequantize() if local.is_quantized else local


def checksums(stack: torch.Tensor) -> Indices:
    """For each tensor of a stack, the sum of its bit patterns, modulo 2**32."""
    plain = stack.flatten(1).resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor of one element may have any stride, which a view as another dtype refuses.
    bits = (
        plain.as_strided([plain.numel()], [1])
        .view(_SAME_WIDTH_INTEGER[min(stack.element_size(), 4)])
        .view(len(stack), -1)
    )
    chunks = bits.split(_CHUNK_ELEMENTS, 1) if bits.size(1) > _CHUNK_ELEMENTS else [bits]
    sums = [chunk.sum(1, dtype=torch.int32) for chunk in chunks]
    return reduce(torch.add, sums).cpu().numpy().astype(np.int64)


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """The gradient, laid out like its parameter."""
    gradient = cast(Any, parameter.grad)
    if gradient is None:
        return None
    if is_dtensor(gradient) and gradient.placements != cast(Any, parameter).placements:
        # A partial sum has no norm until it is reduced. This is the step recorder's only collective.
        return gradient.redistribute(placements=cast(Any, parameter).placements, async_op=False)
    # A dense parameter is as large as its dense gradient, so no limit on the size is needed.
    return gradient.to_dense() if gradient.is_sparse and not parameter.is_sparse else gradient


def _find_shard(tensor: torch.Tensor) -> Shard:
    indices: list[Held] = [range(size) for size in tensor.shape]
    pieces = 1
    if is_dtensor(tensor):
        mesh = cast(Any, tensor).device_mesh
        if (coordinate := mesh.get_coordinate()) is None:
            return Shard(tuple(tensor.shape), [range(0)], 1, is_flat=True)
        for mesh_dim, placement in enumerate(cast(Any, tensor).placements):
            if is_sharding(placement):
                size, piece = mesh.size(mesh_dim), coordinate[mesh_dim]
                indices[placement.dim] = shard_indices(placement, indices[placement.dim], size, piece)
                pieces *= size
    return Shard(tuple(tensor.shape), indices, pieces)


def _consecutive(held: Held) -> Sequence[Held]:
    return [held] if isinstance(held, range) else np.split(held, np.flatnonzero(np.diff(held) != 1) + 1)


def _columns(shape: tuple[int, ...], indices: Sequence[Held]) -> Held:
    if len(shape) < 2:
        return range(1)
    inner = math.prod(shape[2:])
    if isinstance(indices[1], range) and math.prod(map(len, indices[2:])) == inner:
        return range(indices[1].start * inner, indices[1].stop * inner)
    return column_indices(shape, [np.asarray(held) for held in indices[1:]])


def _flat_matrices(elements: range, width: int) -> list[tuple[Held, Held]]:
    """The rows and columns of a flat range: the end of its first row, whole rows, and the start of its last row."""
    first_whole = min(-(-elements.start // width) * width, elements.stop)
    cuts = [elements.start, first_whole, max(elements.stop // width * width, first_whole), elements.stop]
    return [
        (range(start // width, (stop - 1) // width + 1), range(start % width, (stop - 1) % width + 1))
        for start, stop in pairwise(cuts)
        if start < stop
    ]


def _tiles(held: Held, salt: int) -> list[_Tile]:
    if isinstance(held, range):
        cuts = list(range(TILE - held.start % TILE, len(held), TILE))
    else:
        cuts = (np.flatnonzero(np.diff(held // TILE)) + 1).tolist()
    tiles = []
    for start, stop in pairwise([0, *cuts, len(held)]):
        part = held[start:stop]
        number, first = divmod(int(part[0]), TILE)
        in_tile = slice(first, first + len(part)) if isinstance(part, range) else part % TILE
        needed = in_tile.stop if isinstance(in_tile, slice) else int(in_tile.max()) + 1
        table_size = max(256, 1 << (needed - 1).bit_length())
        tiles.append(_Tile(range(start, stop), in_tile, table_size, tile_factors(np.array([number]), salt)[0]))
    return tiles


@cache
def _row_table(size: int) -> Floats:
    return tile_entries(np.arange(size), ROW_SALT)


@cache
def _column_table(size: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    entries = tile_entries(np.arange(size), COLUMN_SALT) if size else np.ones((1, PROJECTIONS))
    # In Fortran order the narrow product is three times as fast.
    return torch.from_numpy(np.asfortranarray(entries)).to(device, dtype)


def _stacks(
    tensors: Sequence[torch.Tensor], shards: Sequence[Shard]
) -> Iterator[tuple[list[int], Shard, torch.Tensor]]:
    """The local values as stacks of flattened tensors, each with its tensors' positions. Empty shards are left out."""
    values = [dense_values(tensor) for tensor in tensors]
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for position, (local, shard) in enumerate(zip(values, shards, strict=True)):
        if local.numel() != shard.size:
            raise Unreadable(f"it stores {local.numel()} values where its shape has {shard.size}")
        if shard.size:
            groups[shard, local.shape, local.dtype, local.device].append(position)
    for (shard, *_), group in groups.items():
        count = _CHUNK_ELEMENTS // shard.size if shard.size <= SMALL_TENSOR else 1
        for start in range(0, len(group), count):
            positions = group[start : start + count]
            stack = torch.stack([values[p] for p in positions]) if positions[1:] else values[positions[0]]
            yield positions, shard, stack.detach().reshape(len(positions), -1)


def _chunks(stack: torch.Tensor, shard: Shard) -> Iterator[tuple[torch.Tensor, _Tile, slice, _Tile]]:
    """Stacks of matrices, each with its tile of rows, which of that tile's rows it has, and its tile of columns."""
    for block in shard.blocks:
        size = math.prod(block.shape)
        values = stack if size == shard.size else stack[:, block.start : block.start + size]
        matrices = values.reshape(len(stack), *block.shape)
        for rows in block.rows:
            for columns in block.columns:
                height = _CHUNK_ELEMENTS // len(columns.local)
                for start in range(0, len(rows.local), height):
                    part, across = rows.local[start : start + height], columns.local
                    is_whole = (len(part), len(across)) == block.shape
                    chunk = matrices if is_whole else matrices[:, part.start : part.stop, across.start : across.stop]
                    yield chunk, rows, slice(start, start + height), columns


def _widened(stack: torch.Tensor) -> torch.Tensor:
    if stack.is_complex():
        stack = stack.real + stack.imag
    # A large float32 tensor on the CPU is read in place. On a GPU, TF32 could spoil a float32 product.
    in_place = stack.is_cpu and stack.dtype == torch.float32 and stack.size(1) * stack.size(2) > SMALL_TENSOR
    if in_place and _float32_products_are_exact():
        return stack
    try:
        return stack.double()
    except NotImplementedError:
        raise Unreadable(f"torch cannot convert its dtype, {stack.dtype}") from None


def _float32_products_are_exact() -> bool:
    return cast(Any, torch.backends.mkldnn).matmul.fp32_precision in ("none", "ieee")


def _squared_norms(chunk: torch.Tensor) -> Floats:
    # By row first: one float32 sum over millions of elements is off by more than the tolerances.
    # What is left is small, and numpy's calls cost less than torch's.
    by_row = torch.linalg.vector_norm(chunk, dim=2).cpu().numpy()
    return np.einsum("tr,tr->t", by_row, by_row, dtype=np.float64)


def _fingerprint(stack: torch.Tensor, shard: Shard, convert: Callable[[torch.Tensor], torch.Tensor]) -> Floats:
    sums, device = np.zeros((len(stack), WIDTH)), stack.device.type
    no_autocast = torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
    with no_autocast, np.errstate(invalid="ignore", over="ignore"):  # The tensor may hold infinities of both signs.
        for stored, rows, part, columns in _chunks(stack, shard):
            chunk = convert(stored)
            table = _column_table(columns.table_size if len(shard.shape) > 1 else 0, chunk.device, chunk.dtype)
            by_row = (chunk @ table[columns.in_tile]).cpu().numpy()
            projections = np.einsum("trp,rp->tp", by_row, _row_table(rows.table_size)[rows.in_tile][part])
            sums[:, 0] += _squared_norms(chunk)
            sums[:, 1:] += projections * (rows.factors * columns.factors)
    sums[:, 0] **= 0.5
    return sums
