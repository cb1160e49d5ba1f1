"""Writes the batches of data loaders to the tape, or replaces them with those of the ranks."""

import random
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

import numpy as np
import torch

from torchtitan_lite.compat.training_loop import collates_samples, replace_collate
from torchtitan_lite.probe.context import Original
from torchtitan_lite.probe.control.tape import Entry, Stream, TapeWriter, dumps, loads
from torchtitan_lite.probe.samples import tensors_in

_TRAINED = "trained"
# A pass that only validates need not fill the tape.
_MOST_UNTRAINED_BATCHES = 16


class _Place(threading.local):
    name: Literal["script", "loader", "collate"] = "script"


place = _Place()
"""Which code this thread runs. A worker inherits "loader"."""


@contextmanager
def _in(name: Literal["loader", "collate"]) -> Iterator[None]:
    before, place.name = place.name, name
    try:
        yield
    finally:
        place.name = before


@dataclass
class _Collated:
    batch: Any
    samples: bytes | None
    """None if the dataset makes whole batches, or its samples cannot be pickled."""
    rows: int


@dataclass
class _Collate:
    """Runs in a loader's workers, and sends the samples along with the batch."""

    function: Callable[[Any], Any]
    takes_samples: bool

    def __call__(self, samples: Any) -> _Collated:
        stored = None
        with suppress(Exception):
            stored = dumps(samples) if self.takes_samples else None  # First, since collating may change them.
        batch = self.collate(samples)
        rows = len(samples) if self.takes_samples and isinstance(samples, list) else _rows(batch)
        return _Collated(batch, stored if isinstance(samples, list) else None, rows)

    def collate(self, samples: Any) -> Any:
        """What it draws, such as a mask, must not depend on the rank."""
        states = random.getstate(), np.random.get_state()
        random.seed(0)
        np.random.seed(0)
        try:
            with _in("collate"):
                return self.function(samples)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


@dataclass(eq=False)
class _Pass:
    """One iterator of a loader."""

    number: int
    dataset_id: int
    collate: _Collate
    length: int | None
    is_trained: bool = False
    untrained_batches: int = 0
    stream: Stream | None = None


class Batches:
    """A rank marks the passes that it trains on. The fed rank's passes have the numbers of rank 0's."""

    def __init__(self, writer: TapeWriter, tape: list[dict[Hashable, list[Entry]]] | None, joins: bool) -> None:
        self._writer, self._tape, self._joins = writer, tape, joins
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._unused: dict[int, _Pass] = {}
        """By dataset, the passes that gave a batch since the last backward pass."""
        self._validated: list[_Pass] = []
        self._trained = [[entry.load() for entry in entries[_TRAINED]] for entries in tape or ()]
        self.is_used = False
        self.readers = 0
        """How many ranks had samples of their own."""
        self.epoch_batches: float | None = None

    def new_pass(self, original: Original, iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        length = None
        with suppress(TypeError):
            length = len(loader) if isinstance(loader.dataset, Sized) else None
        collate = replace_collate(iterator, lambda function: _Collate(function, collates_samples(iterator)))
        self._passes[iterator] = found = _Pass(next(self._numbers), id(loader.dataset), collate, length)
        if self._tape and found.number in self._trained[0]:
            index = self._trained[0].index(found.number)
            keys = [("batch", numbers[index]) if index < len(numbers) else None for numbers in self._trained]
            found.stream = Stream([entries[key] for entries, key in zip(self._tape, keys, strict=True)])

    def next_batch(self, original: Original, iterator: Any) -> Any:
        is_nested = place.name != "script"
        with _in("loader"):
            collated = original(iterator)
        if not isinstance(collated, _Collated):
            return collated
        if is_nested or not torch.is_grad_enabled():
            return collated.batch
        found = self._passes[iterator]
        for other in self._validated:
            other.untrained_batches += other is found
            self._unused.pop(other.dataset_id, None)
        self._validated, self._unused[found.dataset_id] = [], found
        if found.stream and found.stream.shares:
            return self._fed(found, found.stream, collated)
        if self._tape is None and (found.is_trained or found.untrained_batches < _MOST_UNTRAINED_BATCHES):
            stored = _Collated(None, collated.samples, collated.rows) if collated.samples else collated
            with suppress(Exception):  # The fed rank then reads its own batch.
                self._writer.add(("batch", found.number), stored)
        return collated.batch

    @property
    def is_reading(self) -> bool:
        """Whether the next backward pass will train on a loader's batch."""
        return self.is_used or bool(self._unused)

    def model_called_without_gradients(self) -> None:
        self._validated = list(self._unused.values())

    def backward_began(self) -> None:
        for found in self._unused.values():
            if not found.is_trained and self._tape is None:
                self._writer.add(_TRAINED, found.number)
            if not self.is_used and found.length:
                self.epoch_batches = found.length * (found.stream.at_once if found.stream else 1)
            found.is_trained = self.is_used = True
        self._unused, self._validated = {}, []

    def _fed(self, found: _Pass, stream: Stream, own: _Collated) -> Any:
        if not stream.at_once:
            stream.start(own.rows, stream.shares[0][0].load().rows, self._joins)
            self.readers = len(stream.shares)
        if not (parts := stream.take()):
            if self._joins:  # Its own epoch is longer than the ranks' was.
                raise StopIteration
            return own.batch
        if all(part.samples for part in parts):
            return found.collate.collate([sample for part in parts for sample in loads(part.samples)])
        try:
            return _joined([part.batch for part in parts])
        except (RuntimeError, ValueError, TypeError):
            return own.batch


def _rows(batch: Any) -> int:
    return next((len(tensor) for _, tensor in tensors_in(batch) if tensor.dim()), 1)


def _joined(parts: list[Any]) -> Any:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return torch.cat(parts)
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, Mapping):
        return type(first)({key: _joined([part[key] for part in parts]) for key in first})  # type: ignore[call-arg]
    if isinstance(first, list | tuple) and any(tensors_in(first)):
        joined = [_joined(list(items)) for items in zip(*parts, strict=True)]
        return type(first)(*joined) if hasattr(first, "_fields") else type(first)(joined)
    return [item for part in parts for item in part] if isinstance(first, list) else first
