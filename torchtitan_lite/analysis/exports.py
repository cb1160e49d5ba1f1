"""Opens a distributed checkpoint without torch, and without running any code that it names."""

import io
import math
import pickle
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_lite.core.fingerprints import WIDTH, Floats, projection_vectors

METADATA = ".metadata"
_NUMPY_TYPES = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2", "float64": "<f8"}


class DamagedExport(Exception):
    pass


@dataclass(frozen=True)
class ExportedTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    fingerprint: Floats


class _Inert:
    """Stands in for every class and function in the pickle, and only remembers what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def read_export(folder: Path) -> list[ExportedTensor]:
    try:
        return list(_tensors(folder))
    except (OSError, EOFError, pickle.PickleError, zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
        raise DamagedExport(f"{type(error).__name__}: {error}") from None


def _tensors(folder: Path) -> Iterator[ExportedTensor]:
    with (folder / METADATA).open("rb") as file:
        metadata = _InertUnpickler(file).load().state
    places = {
        (index.state["fqn"], _size(index.state["offset"])): place.state
        for index, place in metadata["storage_data"].items()
        if index.state.get("offset") is not None
    }
    for name, entry in metadata["state_dict_metadata"].items():
        if "chunks" not in (entry.state or {}):
            yield ExportedTensor(name, (), "object", np.zeros(WIDTH))
            continue
        shape, dtype = _size(entry.state["size"]), entry.state["properties"].state[0].__name__
        fingerprint = np.zeros(WIDTH)
        for chunk in entry.state["chunks"] if dtype in _NUMPY_TYPES else []:
            offsets, sizes = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
            if math.prod(sizes):
                values = _values(folder, places[name, offsets], dtype).reshape(math.prod(sizes[:1]), -1)
                indices = [np.arange(start, start + size) for start, size in zip(offsets, sizes, strict=True)]
                rows, columns = projection_vectors(shape, indices)
                fingerprint[0] = math.hypot(fingerprint[0], float(np.linalg.norm(values)))
                fingerprint[1:] += ((values @ columns) * rows).sum(0)
        yield ExportedTensor(name, shape, dtype, fingerprint)


def _size(size: _Inert) -> tuple[int, ...]:
    return tuple(size.arguments[0])


def _values(folder: Path, place: dict[str, Any], dtype: str) -> Floats:
    with (folder / place["relative_path"]).open("rb") as file:
        file.seek(place["offset"])
        archive = zipfile.ZipFile(io.BytesIO(file.read(place["length"])))
    [member] = [name for name in archive.namelist() if name.endswith("/data/0")]
    values = np.frombuffer(archive.read(member), _NUMPY_TYPES[dtype])
    if dtype == "bfloat16":
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float64)
