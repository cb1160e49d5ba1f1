"""Describes the tensors of a checkpoint. The runner runs this module in another process, since it imports no torch."""

import json
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open

from torchtitan_lite.core.fingerprints import pack, projection_vectors
from torchtitan_lite.core.text import one_line


def main(folder: str, kind: str, answer: str) -> str | None:
    """Writes the tensors as JSON, by name. Returns an error as one line, which Python prints as it exits."""
    read = _read_safetensors if kind == "hf" else _read_dcp
    try:
        Path(answer).write_text(json.dumps({name: _describe(tensor) for name, tensor in read(Path(folder))}))
    except (Exception, dcp.CheckpointException) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        return one_line(f"{type(cause).__name__}: {cause}").removesuffix(":")
    return None


def _read_safetensors(folder: Path) -> Iterator[tuple[str, torch.Tensor | None]]:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, framework="pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def _read_dcp(folder: Path) -> Iterator[tuple[str, torch.Tensor | None]]:
    """One tensor at a time, so that a large model fits. None stands for any other object."""
    reader = dcp.FileSystemReader(folder)
    vars(reader)["read_metadata"] = cache(reader.read_metadata)  # Each load asks for it.
    for name, entry in reader.read_metadata().state_dict_metadata.items():
        tensor = None
        if isinstance(entry, dcp.TensorStorageMetadata):
            tensor = torch.zeros(entry.size, dtype=entry.properties.dtype)
            dcp.load({name: tensor}, storage_reader=reader, no_dist=True)
        yield name, tensor


def _describe(tensor: torch.Tensor | None) -> dict[str, Any]:
    if tensor is None:
        return {"shape": (), "dtype": "object", "fingerprint": ""}
    values = tensor.double().numpy()
    rows, columns = projection_vectors(values.shape, [np.arange(size) for size in values.shape])
    projections = ((values.reshape(len(rows), -1) @ columns) * rows).sum(0)
    fingerprint = pack(np.array([np.linalg.norm(values), *projections]), "<f8")
    return {"shape": values.shape, "dtype": str(tensor.dtype).removeprefix("torch."), "fingerprint": fingerprint}


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
