"""The arithmetic that makes a fingerprint the same under every sharding.

A tensor is read as a matrix `M`: its first dimension by all the others. Its fingerprint is its norm and
`PROJECTIONS` numbers `u @ M @ v`, where each entry of `u` and `v` is a hash of a *global* row or column index.
The projections of shards add up to those of the whole, so no rank has to talk to another. The entries have mean 0
and variance 1, so the root mean square of the difference of two fingerprints estimates the norm of the difference
of the two tensors.
"""

import base64
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PROJECTIONS = 4
WIDTH = 1 + PROJECTIONS

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]


def projection_vectors(shape: Sequence[int], indices: Sequence[Indices]) -> tuple[Floats, Floats]:
    """`u` and `v`, each `PROJECTIONS` wide, for the shard that holds `indices` along each dimension."""
    rows = indices[0] if indices else np.zeros(1, np.int64)
    if len(shape) < 2:
        return _hashed(rows, salt=1), np.ones((1, PROJECTIONS))
    columns = np.zeros(1, np.int64)
    for size, held in zip(shape[1:], indices[1:], strict=True):
        columns = (columns[:, None] * size + held[None, :]).reshape(-1)
    return _hashed(rows, salt=1), _hashed(columns, salt=2)


def _hashed(indices: Indices, salt: int) -> Floats:
    # SplitMix64, and not a library's generator, because stored fingerprints must outlive library versions.
    counters = indices.astype(np.uint64)[:, None] * np.uint64(PROJECTIONS) + np.arange(PROJECTIONS, dtype=np.uint64)
    bits = (counters + np.uint64(salt << 48)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform = ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
    return np.asarray((2 * uniform - 1) * np.sqrt(3), dtype=np.float64)


def pack(values: NDArray[np.generic], dtype: str = "<f4") -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode(values.astype(dtype).tobytes()).decode("ascii")


def unpack(text: str, dtype: str = "<f4") -> Floats:
    return np.frombuffer(base64.b64decode(text), dtype).astype(np.float64)
