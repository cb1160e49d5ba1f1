"""Small summaries of tensors, and the tensors inside other values."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan_lite.compat.tensors import finished_values
from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.core.records import Reason

# A prime, so that a matrix's column is spread over all buckets.
SKETCH_WIDTH = 61
_ROWS = 4096
LIBRARIES = ("torch.", "torchao.", "deepspeed.", "torchtitan_lite.")
"""Their hooks and backward passes are not the script's."""

Slots = dict[int, dict[str, Tensor | None]]
"""By a module's id and an attribute's name: the parameter that the twin has there, or None for none."""


class NotReplayable(Exception):
    def __init__(self, code: str, *arguments: str | float) -> None:
        self.reason = Reason(code, arguments)


def sketch(tensor: Tensor) -> Floats:
    """Adds the elements into buckets with random signs (a count sketch).

    It is linear, and its norm is the tensor's to within about 10%. The step records' fingerprints are too narrow for
    that: the ratio of an error to the noise, both from four numbers, would now and then be off by ten times.
    """
    blocks = _blocks(tensor)
    signs = _signs(blocks[0].device)
    total = signs.new_zeros(SKETCH_WIDTH)
    for number, block in enumerate(blocks):
        rows = nn.functional.pad(block.double(), (0, -len(block) % SKETCH_WIDTH)).view(-1, SKETCH_WIDTH)
        total += (rows * signs[: len(rows)]).sum(0) * signs[number % _ROWS]
    return total.cpu().numpy()


@functools.cache
def _signs(device: torch.device) -> Tensor:
    signs = np.random.default_rng(0).integers(0, 2, (_ROWS, SKETCH_WIDTH)) * 2.0 - 1
    return torch.from_numpy(signs).to(device)


def norm(tensor: Tensor) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(block, dtype=torch.float64)) for block in _blocks(tensor)))


def _blocks(tensor: Tensor) -> Sequence[Tensor]:
    """Small enough that their float64 copies stay out of the peak memory."""
    values = finished_values(tensor)
    values = values.to_dense() if values.is_sparse else values
    flat = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)
    return flat.split(_ROWS * SKETCH_WIDTH)


def norm_error(tensor: Tensor) -> float:
    """Of torch's own norm of this rank's values. In float32 it grows with the number of elements."""
    values = finished_values(tensor)
    return 0.0 if values.is_sparse else abs(float(torch.linalg.vector_norm(values)) - norm(values))


def tensors_in(value: Any, object_depth: int = 2, depth: int = 6) -> Iterator[Tensor]:
    """In a fixed order, so that a position means the same tensor in the real call and in the twin's."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, object_depth, depth - 1)
    elif object_depth and not callable(value) and isinstance(attributes := getattr(value, "__dict__", None), dict):
        yield from tensors_in(attributes, object_depth - 1, depth)


def coarsest(dtypes: set[torch.dtype]) -> torch.dtype:
    floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
    return max([torch.float32, *floats], key=lambda dtype: torch.finfo(dtype).eps)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
