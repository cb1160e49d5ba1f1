"""The probe's two summaries of a tensor.

A fingerprint adds up over shards, and tells how far two tensors are apart. `core/fingerprints.py` has its arithmetic.
A hash is of one rank's values, and tells whether any bit has changed or moved.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from itertools import pairwise, product
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.linalg import vector_norm

from torchtitan_lite.compat.tensors import (
    PLAIN_TYPES,
    holds_no_values,
    is_dtensor,
    is_sharding,
    local_tensor,
    plain_arithmetic,
    shard_indices,
)
from torchtitan_lite.core import fingerprints as vectors
from torchtitan_lite.core.fingerprints import COLUMN_SALT, PROJECTIONS, ROW_SALT, TILE, WIDTH, Floats, Indices
from torchtitan_lite.probe.context import Unreadable

# Up to this size the cost is per call, not per element, so tensors of one layout are stacked.
SMALL_TENSOR = 1 << 15
# Tensors are read in chunks of this size, so that the probe's copies stay out of the job's peak memory.
_CHUNK_ELEMENTS = 1 << 20
# On the CPU, larger float64 copies leave holes in the heap that add up to many times their size.
_CPU_CHUNK_ELEMENTS = 1 << 18
# The error of a float32 product grows with the row, and on some CPUs nears 1e-6 of the norm at twice this length.
_LONGEST_FLOAT32_ROW = 1 << 11
_LARGEST_SPARSE_TENSOR = 1 << 23
MASK_VALUE = 1e8
"""From this size on, a value in a mask stands for infinity."""
_LARGEST_RAW_BYTES = 1 << 16
# A larger tensor is hashed as blocks of 64-bit words. The width is prime, so no matrix's rows line up with a block's.
_BLOCK_ROWS, _BLOCK_WIDTH = 512, 1021

LocalIndices = range | Indices
T = TypeVar("T")


@dataclass(frozen=True)
class _Tile:
    """Consecutive local rows or columns whose global indices lie in one tile."""

    local: range
    in_tile: slice | Indices
    table_size: int
    factors: Floats


@dataclass(frozen=True)
class _Chunk:
    """As much of one tile of a matrix as is read at once."""

    elements: slice | None
    """Where the matrix lies in the shard's flattened values, if the shard is not one matrix."""
    matrix: tuple[int, int]
    rows: _Tile
    part: slice
    """Which of the tile's rows it has."""
    columns: _Tile

    def cut(self, stacks: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.elements:
            stacks = [stack[:, self.elements].reshape(-1, *self.matrix) for stack in stacks]
        down, across = self.rows.local[self.part], self.columns.local
        if (len(down), len(across)) == self.matrix:
            return stacks
        return [stack[:, down.start : down.stop, across.start : across.stop] for stack in stacks]


@dataclass(eq=False)
class Shard:
    """The part of a tensor that this rank holds."""

    shape: tuple[int, ...]
    indices: Sequence[LocalIndices]
    """The global indices along each dimension, or one range of the flattened tensor if `is_flat`."""
    pieces: int
    is_flat: bool = False
    _chunks: dict[int, list[_Chunk]] = field(default_factory=dict, init=False, repr=False)

    @property
    def ranges(self) -> list[list[list[int]]]:
        """`indices` as `[start, stop]` ranges."""
        return [
            [[int(part[0]), int(part[-1]) + 1] for part in _consecutive(held) if len(part)] for held in self.indices
        ]

    @cached_property
    def size(self) -> int:
        return math.prod(map(len, self.indices))

    def chunks(self, device: torch.device) -> list[_Chunk]:
        size = _chunk_elements(device)
        if size not in self._chunks:
            self._chunks[size] = self._cut_into(size)
        return self._chunks[size]

    def _cut_into(self, size: int) -> list[_Chunk]:
        if self.is_flat:
            matrices = _flat_matrices(cast(range, self.indices[0]), math.prod(self.shape[1:]))
        else:
            matrices = [(self.indices[0] if self.indices else range(1), _columns(self.shape, self.indices))]
        chunks, start = [], 0
        for held_rows, held_columns in matrices:
            matrix = (len(held_rows), len(held_columns))
            elements = slice(start, start + math.prod(matrix))
            for rows, columns in product(_tiles(held_rows, ROW_SALT), _tiles(held_columns, COLUMN_SALT)):
                height = size // len(columns.local)
                parts = (slice(top, top + height) for top in range(0, len(rows.local), height))
                chunks += [_Chunk(elements if self.is_flat else None, matrix, rows, part, columns) for part in parts]
            start = elements.stop
        return chunks


_shards: dict[tuple[Any, ...], Shard] = {}
"""Tensors of one layout share a shard, and so its chunks."""


def shard_of(tensor: torch.Tensor) -> Shard:
    """Like every function here that takes a tensor, it raises `Unreadable` if the values cannot be read."""
    if tensor.is_nested:
        raise Unreadable("nested")
    distributed = cast(Any, tensor)
    key = (tensor.shape, *((id(distributed.device_mesh), distributed.placements) if is_dtensor(tensor) else ()))
    if key not in _shards:
        _shards[key] = _find_shard(tensor)
    return _shards[key]


def flat_shard(shape: tuple[int, ...], elements: range, pieces: int) -> Shard:
    is_flat = len(elements) != math.prod(shape)
    shard = Shard(shape, [elements] if is_flat else [range(size) for size in shape], pieces, is_flat)
    return _shards.setdefault((shape, elements, pieces), shard)


@plain_arithmetic()
def fingerprints(tensors: Sequence[torch.Tensor], shards: Sequence[Shard]) -> Floats:
    """One row a tensor: its norm, then its projections."""
    rows = np.zeros((len(tensors), WIDTH))
    for positions, shard, stacks in _batches(tensors, shards):
        rows[positions] = _fingerprint(stacks, shard, _widened)
    return rows


@plain_arithmetic()
def fingerprints_and_hashes(tensors: Sequence[torch.Tensor], shards: Sequence[Shard]) -> tuple[Floats, Indices]:
    rows, hashes = np.zeros((len(tensors), WIDTH)), np.zeros(len(tensors), np.int64)
    for positions, shard, stacks in _batches(tensors, shards):
        rows[positions] = _fingerprint(stacks, shard, _widened)
        hashes[positions] = [value for stack in stacks for value in _hashes(stack)]
    return rows, hashes


@plain_arithmetic()
def norms(tensors: Sequence[torch.Tensor], shards: Sequence[Shard]) -> Floats:
    """The first number of each fingerprint, at half the cost."""
    found = np.zeros(len(tensors))
    for positions, shard, stacks in _batches(tensors, shards):
        chunks = (_widened(chunk.cut(stacks)) for chunk in shard.chunks(stacks[0].device))
        with np.errstate(over="ignore"):
            found[positions] = np.sqrt(sum(_sum_of_squares([vector_norm(s, dim=2) for s in c]) for c in chunks))
    return found


@plain_arithmetic()
def mask_fingerprint(tensor: torch.Tensor, shard: Shard) -> tuple[Floats, int, int]:
    """The fingerprint with NaN read as 0 and huge values as their sign, and the counts of NaNs and infinities."""
    nans = infinities = 0

    def bounded(stacks: list[torch.Tensor]) -> list[torch.Tensor]:
        nonlocal nans, infinities
        chunk = _widened(stacks)[0].double()
        nans, infinities = nans + int(chunk.isnan().sum()), infinities + int(chunk.isinf().sum())
        return [torch.where(chunk.abs() >= MASK_VALUE, chunk.sign(), chunk).nan_to_num_(0.0)]

    rows = [_fingerprint(stacks, shard, bounded)[0] for _, _, stacks in _batches([tensor], [shard])]
    return rows[0] if rows else np.zeros(WIDTH), nans, infinities


@plain_arithmetic()
def hash_of(tensor: torch.Tensor) -> int:
    """0 for a tensor of zeros, and for one that cannot be read."""
    with suppress(Unreadable):
        if (values := dense_values(tensor)).numel():
            return _hashes(values.detach().contiguous().view(1, -1))[0]
    return 0


def _hashes(stack: torch.Tensor) -> list[int]:
    """For each tensor of a contiguous stack, a CRC of its bytes. A large tensor is first reduced on its device."""
    # A contiguous tensor of one element may have any stride, which a view as a narrower dtype refuses.
    flat = stack.resolve_conj().resolve_neg().as_strided([stack.numel()], [1])
    rows = flat.view(torch.uint8).view(len(stack), -1)
    if rows.size(1) <= _LARGEST_RAW_BYTES:
        return [_crc([row]) for row in _as_array(rows.cpu())]
    # On the CPU, numpy takes these sums in half of torch's time.
    return [_crc(_row_and_column_sums(row)) for row in (_as_array(rows) if rows.is_cpu else rows)]


def _as_array(tensor: torch.Tensor) -> Any:
    """A view. After `numpy()`, FSDP could never free the storage."""
    return np.from_dlpack(tensor)


def _crc(parts: list[Any]) -> int:
    if isinstance(parts[0], torch.Tensor):
        parts = [torch.cat([part.view(torch.uint8) for part in parts]).cpu().numpy()]
    return reduce(lambda value, part: zlib.crc32(part, value), parts, 0xFFFFFFFF) ^ 0xFFFFFFFF


def _row_and_column_sums(data: Any) -> list[Any]:
    """Of each block of an array or a tensor of bytes, and then the bytes that are left over.

    Values that change or move alter a sum, unless they cancel in both directions.
    """
    end, size = len(data) - len(data) % (8 * _BLOCK_WIDTH), 8 * _BLOCK_ROWS * _BLOCK_WIDTH
    sums = []
    for block in (data[start : min(start + size, end)] for start in range(0, end, size)):
        if isinstance(block, torch.Tensor):
            words = (block.clone() if block.storage_offset() % 8 else block).view(torch.int64)
        else:
            words = block.view(np.int64)
        words = words.reshape(-1, _BLOCK_WIDTH)
        sums += [words.sum(0), words.sum(1)]
    return [*sums, data[end:]]


def read_each(
    entries: list[T], read: Callable[[list[T]], Iterable[Any]], report: Callable[[T, Unreadable], None]
) -> list[tuple[T, Any]]:
    """Each entry with its result from one batched `read`. An unreadable entry is reported and left out."""
    try:
        return list(zip(entries, read(entries), strict=True)) if entries else []
    except Unreadable as reason:
        if len(entries) == 1:
            report(entries[0], reason)
            return []
    middle = len(entries) // 2
    return read_each(entries[:middle], read, report) + read_each(entries[middle:], read, report)


def dense_values(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values as a plain strided tensor. Raises `Unreadable`."""
    local = local_tensor(tensor)
    if type(local) not in PLAIN_TYPES or local.is_meta:
        if torch.nn.parameter.is_lazy(local) or holds_no_values(local):
            raise Unreadable("no_values")
        if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Unreadable("hidden_values", type(local).__name__)
    if local.is_nested:
        raise Unreadable("nested")
    if local.layout != torch.strided:
        if local.numel() > _LARGEST_SPARSE_TENSOR:
            raise Unreadable("large_sparse")
        return local.detach().to_dense()
    # Reading past the end of a storage kills the process. FSDP frees a storage by resizing it to 0.
    if local.untyped_storage().nbytes() == 0 and local.numel():
        raise Unreadable("freed")
    return local.dequantize() if local.is_quantized else local


def has_gradient(parameter: torch.Tensor) -> bool:
    """Whether this rank's part of the gradient has any value but zero."""
    if parameter.grad is None:
        return False
    values = local_tensor(parameter.grad)
    with suppress(Unreadable), plain_arithmetic():
        return bool(dense_values(values.coalesce().values() if values.is_sparse else values).any())
    return True


def stored_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Megatron and its like add gradients up in `main_grad`, and hand some optimizers a `decoupled_grad`."""
    if parameter.grad is not None:
        return parameter.grad
    others = map(vars(parameter).get, ("decoupled_grad", "main_grad"))
    return next((one for one in others if isinstance(one, torch.Tensor) and one.shape == parameter.shape), None)


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """The gradient, laid out like its parameter."""
    gradient = cast(Any, stored_gradient(parameter))
    if gradient is None:
        return None
    if is_dtensor(gradient) and gradient.placements != cast(Any, parameter).placements:
        # A partial sum has no norm until it is reduced. This is the weight recorder's only collective.
        return gradient.redistribute(placements=cast(Any, parameter).placements, async_op=False)
    # A dense parameter is as large as its dense gradient, so no limit on the size is needed.
    return gradient.to_dense() if gradient.is_sparse and not parameter.is_sparse else gradient


def _find_shard(tensor: torch.Tensor) -> Shard:
    indices: list[LocalIndices] = [range(size) for size in tensor.shape]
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


def _chunk_elements(device: torch.device) -> int:
    return _CPU_CHUNK_ELEMENTS if device.type == "cpu" else _CHUNK_ELEMENTS


def _consecutive(held: LocalIndices) -> Sequence[LocalIndices]:
    return [held] if isinstance(held, range) else np.split(held, np.flatnonzero(np.diff(held) != 1) + 1)


def _columns(shape: tuple[int, ...], indices: Sequence[LocalIndices]) -> LocalIndices:
    if len(shape) < 2:
        return range(1)
    inner = math.prod(shape[2:])
    if isinstance(indices[1], range) and math.prod(map(len, indices[2:])) == inner:
        return range(indices[1].start * inner, indices[1].stop * inner)
    return vectors.column_indices(shape, [np.asarray(held) for held in indices[1:]])


def _flat_matrices(elements: range, width: int) -> list[tuple[LocalIndices, LocalIndices]]:
    """The rows and columns of a flat range: the end of its first row, whole rows, and the start of its last row."""
    first_whole = min(-(-elements.start // width) * width, elements.stop)
    cuts = [elements.start, first_whole, max(elements.stop // width * width, first_whole), elements.stop]
    return [
        (range(start // width, (stop - 1) // width + 1), range(start % width, (stop - 1) % width + 1))
        for start, stop in pairwise(cuts)
        if start < stop
    ]


def _tiles(held: LocalIndices, salt: int) -> list[_Tile]:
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
        tiles.append(_Tile(range(start, stop), in_tile, table_size, vectors.tile_factors(np.array([number]), salt)[0]))
    return tiles


@cache
def _row_table(size: int) -> Floats:
    return vectors.tile_entries(np.arange(size), ROW_SALT)


@cache
def _column_table(size: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    entries = vectors.tile_entries(np.arange(size), COLUMN_SALT) if size else np.ones((1, PROJECTIONS))
    # In Fortran order the narrow product is three times as fast.
    return torch.from_numpy(np.asfortranarray(entries)).to(device, dtype)


def _batches(
    tensors: Sequence[torch.Tensor], shards: Sequence[Shard]
) -> Iterator[tuple[list[int], Shard, list[torch.Tensor]]]:
    """The positions of tensors of one layout, and their local values. Empty shards are left out.

    Small tensors are copied into one stack. A larger one is a stack of its own, read in place if it is contiguous.
    """
    values = [dense_values(tensor) for tensor in tensors]
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for position, (local, shard) in enumerate(zip(values, shards, strict=True)):
        if local.numel() != shard.size:
            raise Unreadable("wrong_size", f"{local.numel()}/{shard.size}")
        if shard.size:
            groups[shard, local.shape, local.dtype, local.device].append(position)
    for (shard, _, _, device), group in groups.items():
        count = max(1, _CHUNK_ELEMENTS // shard.size)
        shape = (shard.size,) if shard.is_flat else shard.chunks(device)[0].matrix
        for start in range(0, len(group), count):
            positions = group[start : start + count]
            stacks = [values[position] for position in positions]
            if shard.size <= SMALL_TENSOR and positions[1:]:
                stacks = [torch.stack(stacks)]
            # torch sums a strided row one element after another, which loses precision.
            yield positions, shard, [stack.detach().contiguous().view(-1, *shape) for stack in stacks]


def _widened(stacks: list[torch.Tensor]) -> list[torch.Tensor]:
    if stacks[0].is_complex():
        stacks = [stack.real + stack.imag for stack in stacks]
    # A large float32 tensor on the CPU is read in place. On a GPU, TF32 could spoil a float32 product.
    first = stacks[0]
    in_place = first.is_cpu and first.dtype == torch.float32 and first.size(1) * first.size(2) > SMALL_TENSOR
    if in_place and first.size(2) <= _LONGEST_FLOAT32_ROW and _float32_products_are_exact():
        return stacks
    try:
        return [stack.double() for stack in stacks]
    except NotImplementedError:
        raise Unreadable("packed", str(first.dtype)) from None


def _float32_products_are_exact() -> bool:
    return cast(Any, torch.backends.mkldnn).matmul.fp32_precision in ("none", "ieee")


def _to_numpy(stacks: Sequence[torch.Tensor]) -> Any:
    return (torch.cat(list(stacks)) if stacks[1:] else stacks[0]).cpu().numpy()


def _sum_of_squares(by_row: Sequence[torch.Tensor]) -> Floats:
    # Norms are taken by row first: one float32 sum over millions of elements is off by more than the tolerances.
    # What is left is small, and numpy's calls cost less than torch's.
    return cast(Floats, np.square(_to_numpy(by_row), dtype=np.float64).sum(1))


def _fingerprint(
    stacks: list[torch.Tensor], shard: Shard, convert: Callable[[list[torch.Tensor]], list[torch.Tensor]]
) -> Floats:
    sums, device = np.zeros((sum(stack.size(0) for stack in stacks), WIDTH)), stacks[0].device
    is_casting = torch.is_autocast_enabled(device.type)
    no_autocast = torch.autocast(device.type, enabled=False) if is_casting else nullcontext()
    with no_autocast, np.errstate(invalid="ignore", over="ignore"):  # The tensor may hold infinities of both signs.
        for chunk in shard.chunks(device):
            values, rows, columns = convert(chunk.cut(stacks)), chunk.rows, chunk.columns
            table = _column_table(columns.table_size if shard.shape[1:] else 0, device, values[0].dtype)
            table = table[columns.in_tile]
            # Both passes over a tensor come together, while it is in the CPU's cache.
            products, norms = zip(*((stack @ table, vector_norm(stack, dim=2)) for stack in values), strict=True)
            row_vectors = _row_table(rows.table_size)[rows.in_tile][chunk.part]
            projections = np.einsum("trp,rp->tp", _to_numpy(products), row_vectors)
            sums[:, 0] += _sum_of_squares(norms)
            sums[:, 1:] += projections * (rows.factors * columns.factors)
    sums[:, 0] **= 0.5
    return sums
