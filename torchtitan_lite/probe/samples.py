"""Fingerprints of a model's inputs. They add up over ranks and microbatches, and the samples are never written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchtitan_lite.compat.tensors import holds_no_values, local_tensor, plain_arithmetic
from torchtitan_lite.core.fingerprints import mix
from torchtitan_lite.core.records import InputFingerprint

# Longer rows are thinned, so that an image costs no more than a line of text.
_FLOATS_PER_ROW = 256
_INTEGERS_PER_ROW = 8192
_MAX_DEPTH = 4
_MAX_ITEMS = 64
# The sum of fewer values would come close to showing them.
_MIN_VALUES_FOR_MOMENTS = 8
# A shorter row could be found from its hash.
_MIN_ROW_LENGTH = 4

Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class InputCopy:
    """A thinned copy of one argument. It stays on its device until the step ends, so that a call never waits."""

    matrix: torch.Tensor
    values: int


def tensors_in(value: Any, path: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with its path, such as ".0.input_ids"."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth:
        for key, item in items_of(value):
            yield from tensors_in(item, f"{path}.{key}", depth - 1)


def items_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """The first items of a mapping, a sequence or a dataclass."""
    if isinstance(value, list | tuple):
        return islice(enumerate(value), _MAX_ITEMS)
    if not isinstance(value, Mapping):
        value = getattr(value, "__dict__", {}) if is_dataclass(value) else {}
    return islice(value.items(), _MAX_ITEMS)


@plain_arithmetic()
def copy_input(tensor: torch.Tensor) -> InputCopy | None:
    """None for a tensor that has no plain rows."""
    local = local_tensor(tensor)
    if local.layout != torch.strided or local.is_nested or local.is_quantized or local.is_complex():
        return None
    if holds_no_values(local) or not local.dim() or not local.numel():
        return None
    matrix = local.detach().reshape(len(local), -1)
    most = _FLOATS_PER_ROW if matrix.is_floating_point() else _INTEGERS_PER_ROW
    if matrix.size(1) > most:
        matrix = matrix[:, :: (matrix.size(1) // most + 1) | 1]  # An even stride could stay in an image's border.
    return InputCopy(matrix.to(torch.float32 if matrix.is_floating_point() else torch.int64, copy=True), local.numel())


@plain_arithmetic()
def fingerprint_input(name: str, copies: Sequence[InputCopy]) -> InputFingerprint:
    rows = row_hash = value_hash = kept = 0
    total = squares = 0.0
    for copy in copies:
        matrix = copy.matrix.cpu().numpy()
        if matrix.dtype.kind == "f":
            wide = np.nan_to_num(matrix, posinf=0, neginf=0).astype(np.float64).ravel()
            total, squares = total + float(wide.sum()), squares + float(np.square(wide).sum())
            matrix = matrix.view(np.uint32)
        hashes = mix(matrix.astype(np.uint64))
        rows, kept = rows + len(matrix), kept + matrix.size
        row_hash += int(mix(hashes @ _column_weights(matrix.shape[1])).sum())
        value_hash += int(hashes.sum())
    values = sum(copy.values for copy in copies)
    return InputFingerprint(
        name=name,
        calls=len(copies),
        rows=rows,
        values=values,
        row_hash=row_hash % 2**64,
        value_hash=value_hash % 2**64 if kept == values else None,
        moments=(total, squares) if squares and kept >= _MIN_VALUES_FOR_MOMENTS else None,
    )


@plain_arithmetic()
def row_hashes(copies: Sequence[InputCopy]) -> list[int]:
    """One for each sample, over the inputs that have as many rows as the largest. Empty if its rows are short."""
    largest = max(copies, key=lambda copy: copy.values, default=None)
    if largest is None or largest.matrix.size(1) < _MIN_ROW_LENGTH:
        return []
    total = np.zeros(len(largest.matrix), np.uint64)
    for matrix in (copy.matrix.cpu().numpy() for copy in copies if len(copy.matrix) == len(total)):
        bits = matrix.view(np.uint32) if matrix.dtype.kind == "f" else matrix
        total = mix(total + mix(bits.astype(np.uint64)) @ _column_weights(matrix.shape[1]))
    return (total >> np.uint64(32)).tolist()


@lru_cache(maxsize=64)
def _column_weights(columns: int) -> Hashes:
    return mix(np.arange(columns, dtype=np.uint64)) | np.uint64(1)
