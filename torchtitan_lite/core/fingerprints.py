"""The arithmetic that makes a fingerprint the same under every sharding.

A tensor is read as a matrix `M`: its first dimension by all the others. Its fingerprint is its norm and
`PROJECTIONS` numbers `u @ M @ v`, where each entry of `u` and `v` is a hash of a *global* row or column index.
The projections of shards add up to those of the whole, so no rank has to talk to another. The entries have mean 0
and variance 1, so the root mean square of the difference of two fingerprints estimates the norm of the difference
of the two tensors.

An axis is cut into tiles. An entry is a hash of its place in the tile times a hash of the tile's number, so the
probe needs only one tile's entries in memory, however long the axis is.
"""

import base64
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PROJECTIONS = 4
WIDTH = 1 + PROJECTIONS
TILE = 1 << 16
ROW_SALT, COLUMN_SALT = 1, 2

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]


def projection_vectors(shape: Sequence[int], indices: Sequence[Indices]) -> tuple[Floats, Floats]:
    """`u` and `v`, each `PROJECTIONS` wide, for the shard that holds `indices` along each dimension."""
    rows = indices[0] if indices else np.zeros(1, np.int64)
    if len(shape) < 2:
        return _vector(rows, ROW_SALT), np.ones((1, PROJECTIONS))
    return _vector(rows, ROW_SALT), _vector(column_indices(shape, indices[1:]), COLUMN_SALT)


def column_indices(shape: Sequence[int], indices_after_first: Sequence[Indices]) -> Indices:
    columns = np.zeros(1, np.int64)
    for size, held in zip(shape[1:], indices_after_first, strict=True):
        columns = (columns[:, None] * size + held[None, :]).reshape(-1)
    return columns


def _vector(indices: Indices, salt: int) -> Floats:
    return tile_entries(indices % TILE, salt) * tile_factors(indices // TILE, salt)


def tile_factors(tiles: Indices, salt: int) -> Floats:
    return np.where(tiles[:, None] == 0, 1.0, tile_entries(tiles, salt + 2))


def tile_entries(indices: Indices, salt: int) -> Floats:
    # SplitMix64, and not a library's generator, because stored fingerprints must outlive library versions.
    counters = indices.astype(np.uint64)[:, None] * np.uint64(PROJECTIONS) + np.arange(PROJECTIONS, dtype=np.uint64)
    bits = (counters + np.uint64(salt << 48)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform = ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
    return np.asarray((2 * uniform - 1) * np.sqrt(3), dtype=np.float64)


def mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The hash of each value of a model's input."""
    bits = (bits + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    return bits ^ (bits >> np.uint64(29))


def pack(values: NDArray[np.generic], dtype: str = "<f4") -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode(values.astype(dtype).tobytes()).decode("ascii")


def unpack(text: str, dtype: str = "<f4") -> Floats:
    return np.frombuffer(base64.b64decode(text), dtype).astype(np.float64)
