"""Reads what the checks need from a job's output files. A checkpoint is opened without torch, and runs no code."""

import io
import json
import math
import pickle
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from torchtitan_lite.adapters.llama.jobs import LlamaJob
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.fingerprints import WIDTH, Floats, pack, projection_vectors
from torchtitan_lite.trainer.checkpoint_folder import CheckpointFolder
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.huggingface import check_config, hf_name, is_hf_folder

METADATA = ".metadata"
_NUMPY_TYPES = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2", "float64": "<f8"}
_SAFETENSORS_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_UNREADABLE = (
    OSError,
    EOFError,
    pickle.PickleError,
    zipfile.BadZipFile,
    LookupError,
    TypeError,
    ValueError,
    UsageError,
)


class ExportedTensor(BaseModel):
    shape: tuple[int, ...]
    dtype: str
    fingerprint: str
    """Packed as float64."""


class OutputFiles(BaseModel):
    """Stored in `files.json`, so a new field needs a default."""

    checkpoint_steps: list[int]
    """The complete checkpoints in the job's checkpoint folder, after the test's last job."""
    export: dict[str, ExportedTensor] = {}
    export_error: str | None = None
    initial_weights: dict[str, ExportedTensor] = {}
    """Those in `checkpoint.initial_load_path`. Empty when they cannot be read."""
    tensorboard_files: int
    """The event files that hold metrics."""
    traces: list[str]
    """File names without their suffixes, as `memory_snapshots` are."""
    memory_snapshots: list[str]


def read_output_files(job: LlamaJob) -> OutputFiles:
    def stems(folder: str) -> list[str]:
        return sorted(path.name.partition(".")[0] for path in (out / folder).glob("rank*_step*.*"))

    out, checkpoints = job.config.job.dump_folder, CheckpointFolder(job.checkpoint_folder)
    events = (out / job.config.metrics.save_tb_folder).rglob("events.out.tfevents.*")
    files = OutputFiles(
        checkpoint_steps=[step for step in checkpoints.steps() if _is_complete(checkpoints.of_step(step))],
        # A tag is stored as plain text in each of its events.
        tensorboard_files=sum(b"grad_norm" in file.read_bytes() for file in events),
        traces=stems(job.config.profiling.save_traces_folder),
        memory_snapshots=stems(job.config.profiling.save_memory_snapshot_folder),
    )
    try:
        if job.exports:
            in_hf = job.config.checkpoint.last_save_in_hf
            files.export = _read_weights(checkpoints.of_step(job.last_step), in_hf, job)
    except _UNREADABLE as error:
        files.export_error = f"{type(error).__name__}: {error}"
    if folder := job.initial_weights:
        with suppress(*_UNREADABLE):
            weights = _read_weights(folder, is_hf_folder(folder), job)
            names = model_shape(job.config.model).parameter_shapes()
            files.initial_weights = {name: weights[name] for name in names}
    return files


def _is_complete(checkpoint: Path) -> bool:
    return (checkpoint / METADATA).is_file() or is_hf_folder(checkpoint)


def _read_weights(folder: Path, in_hf: bool, job: LlamaJob) -> dict[str, ExportedTensor]:
    """By the trainer's own names."""
    if not in_hf:
        return dict(_tensors(folder))
    shape = model_shape(job.config.model)
    check_config(folder, shape)
    ours = {hf_name(name): name for name in shape.parameter_shapes()}
    return {
        ours.get(name, name): tensor for file in folder.glob("*.safetensors") for name, tensor in _safetensors(file)
    }


def _safetensors(path: Path) -> Iterator[tuple[str, ExportedTensor]]:
    """Read by hand, because the library's numpy reader lacks bfloat16."""
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size)))
        data_start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            shape, dtype, (start, stop) = (
                tuple(entry["shape"]),
                _SAFETENSORS_TYPES[entry["dtype"]],
                entry["data_offsets"],
            )
            file.seek(data_start + start)
            fingerprint = np.zeros(WIDTH)
            _add_shard(fingerprint, _decode(file.read(stop - start), dtype), shape, (0,) * len(shape), shape)
            yield name, ExportedTensor(shape=shape, dtype=dtype, fingerprint=pack(fingerprint, "<f8"))


def _add_shard(
    fingerprint: Floats, values: Floats, shape: tuple[int, ...], offsets: Sequence[int], sizes: Sequence[int]
) -> None:
    indices = [np.arange(start, start + size) for start, size in zip(offsets, sizes, strict=True)]
    rows, columns = projection_vectors(shape, indices)
    fingerprint[0] = math.hypot(fingerprint[0], float(np.linalg.norm(values)))
    fingerprint[1:] += ((values.reshape(len(rows), -1) @ columns) * rows).sum(0)


class _Placeholder:
    """Stands in for every class and function in the pickle, and only remembers what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PlaceholderUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Placeholder,), {})


def _tensors(folder: Path) -> Iterator[tuple[str, ExportedTensor]]:
    with (folder / METADATA).open("rb") as file:
        metadata = _PlaceholderUnpickler(file).load().state
    locations = {
        (index.state["fqn"], _size(index.state["offset"])): location.state
        for index, location in metadata["storage_data"].items()
        if index.state.get("offset") is not None
    }
    for name, entry in metadata["state_dict_metadata"].items():
        if "chunks" not in (entry.state or {}):
            yield name, ExportedTensor(shape=(), dtype="object", fingerprint="")
            continue
        shape, dtype = _size(entry.state["size"]), entry.state["properties"].state[0].__name__
        fingerprint = np.zeros(WIDTH)
        for chunk in entry.state["chunks"] if dtype in _NUMPY_TYPES else []:
            offsets, sizes = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
            if math.prod(sizes):
                _add_shard(fingerprint, _values(folder, locations[name, offsets], dtype), shape, offsets, sizes)
        yield name, ExportedTensor(shape=shape, dtype=dtype, fingerprint=pack(fingerprint, "<f8"))


def _size(size: _Placeholder) -> tuple[int, ...]:
    return tuple(size.arguments[0])


def _values(folder: Path, location: dict[str, Any], dtype: str) -> Floats:
    with (folder / location["relative_path"]).open("rb") as file:
        file.seek(location["offset"])
        archive = zipfile.ZipFile(io.BytesIO(file.read(location["length"])))
    [member] = [name for name in archive.namelist() if name.endswith("/data/0")]
    return _decode(archive.read(member), dtype)


def _decode(data: bytes, dtype: str) -> Floats:
    values = np.frombuffer(data, _NUMPY_TYPES[dtype])
    if dtype == "bfloat16":
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float64)
