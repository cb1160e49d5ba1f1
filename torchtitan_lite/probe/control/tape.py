"""The tape: files in which each rank lists what it read and drew, and from which one rank is fed the same."""

import hashlib
import io
import os
import pickle
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchtitan_lite.compat.tensors import local_tensor, plain_arithmetic
from torchtitan_lite.probe.context import ProbeContext


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    with plain_arithmetic():
        _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    with plain_arithmetic():
        return pickle.loads(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would store a view's whole storage, which for a sample is often the whole dataset."""
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        flat = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).view(-1)
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape), value.is_cuda)


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], is_on_gpu: bool) -> torch.Tensor:
    tensor = torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)
    return tensor.cuda() if is_on_gpu else tensor


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    with plain_arithmetic():
        return local_tensor(tensor).detach().cpu()


class TapeWriter:
    """One rank's file. Once it is full, nothing more is added."""

    def __init__(self, context: ProbeContext, name: str) -> None:
        self._context, self._name = context, name
        self._room = context.settings.controls.tape_bytes // 2  # The start and the samples each have a file.
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        return self._room < 0

    @cached_property
    def _file(self) -> io.BufferedWriter:
        return Path(str(self._context.settings.controls.tape), f"{self._name}{self._context.rank}").open("wb")

    def add(self, key: Hashable, value: Any) -> None:
        if self.is_full:
            return
        data = dumps(value)
        with self._lock:
            self._room -= len(data)
            if not self.is_full:
                pickle.dump((key, len(data), hashlib.sha1(data, usedforsecurity=False).digest()), self._file)
                self._file.write(data)
                self._file.flush()


class Entry(NamedTuple):
    path: Path
    offset: int
    size: int
    digest: bytes

    def load(self) -> Any:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return loads(file.read(self.size))


def read_tape(context: ProbeContext, name: str) -> list[dict[Hashable, list[Entry]]]:
    """For each rank that wrote a file, in their order: the entries by key."""
    paths = Path(str(context.settings.controls.tape)).glob(f"{name}*")
    return [_index(path) for path in sorted(paths, key=lambda path: int(path.name.removeprefix(name)))]


def _index(path: Path) -> dict[Hashable, list[Entry]]:
    entries = defaultdict(list)
    with path.open("rb") as file:
        while file.peek(1):
            key, size, digest = pickle.load(file)
            entries[key].append(Entry(path, file.tell(), size, digest))
            file.seek(size, os.SEEK_CUR)
    return entries


def most_varied(streams: Iterable[Sequence[Sequence[Entry]]]) -> Sequence[Sequence[Entry]]:
    """The stream that is most like samples: it repeats itself least, and then has the largest entries."""

    def variety(by_rank: Sequence[Sequence[Entry]]) -> tuple[float, int]:
        entries = next(filter(None, by_rank), ())
        return (len({entry.digest for entry in entries}) / len(entries), entries[0].size) if entries else (0, 0)

    return max(streams, key=variety)


class Stream:
    """What the ranks got at one place of the script. One rank takes their entries in turn, or several at once."""

    def __init__(self, by_rank: Sequence[Sequence[Entry]], samples: Sequence[Sequence[Entry]] | None = None) -> None:
        """`samples` is the stream that tells readers apart. Positions or a mask can be equal for other samples."""
        self._all = [entries for entries in by_rank if entries]
        # Ranks that split the model read the same samples.
        pairs = zip(by_rank, samples or by_rank, strict=True)
        self.shares = list({tuple(entry.digest for entry in (*own, *read)): own for own, read in pairs if own}.values())
        self.at_once = 0
        self._entries: Iterator[Entry] = iter(())

    def start(self, rows: int, first_rows: int, joins: bool, readers: int = 0, per_call: int = 1) -> None:
        """`rows` is what the script asks for here. `readers` is how many ranks had samples of their own, if known.

        `per_call` entries belong to one call of the model, as when a loop moves inputs and labels.
        """
        self.at_once = max(round(rows / max(first_rows, 1)), 1)
        if len(self.shares) == 1 and (readers or self.at_once) > 1:  # The ranks drew from one seed.
            self.shares *= readers or min(self.at_once, len(self._all))
        if joins and self.at_once == 1:
            self.at_once = len(self.shares)
        run = per_call if self.at_once == 1 else 1
        starts = range(0, max(map(len, self.shares)), run)
        self._entries = (entry for start in starts for entries in self.shares for entry in entries[start : start + run])

    def take(self) -> list[Any]:
        return [entry.load() for _, entry in zip(range(self.at_once), self._entries, strict=False)]
