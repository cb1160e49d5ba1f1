"""Records each epoch's order, the samples that a loader's workers read, and the random numbers that a dataset draws."""

import contextlib
import copy
import json
import os
import random
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, get_worker_info

from torchtitan_lite.compat.training_loop import streaming_workers
from torchtitan_lite.core.records import EpochRecord, LoaderDrawRecord, WorkerRowsRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.samples import copy_input, row_hashes, tensors_in
from torchtitan_lite.probe.step import ModelCall, Step

_INDICES_READ = 12
# A shorter order could repeat by chance.
_MIN_INDICES = 8
_FETCHES_WATCHED = 4
_BATCHES_HASHED = 64
_GENERATOR_DEPTH = 3


@dataclass(eq=False)
class _Epoch:
    sampler: type
    dataset: int
    step: int
    length: int
    """How many of its indices are read: none if it does not shuffle."""
    indices: list[Any] = field(default_factory=list)
    is_training: bool | None = None
    """Whether the next model call had gradients on. Validation may rightly repeat its order."""


class EpochRecorder(Instrument):
    subject, writes = "epochs", (EpochRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._epochs: list[_Epoch] = []
        self._datasets: dict[int, int] = {}

    def on_distributed_epoch(self, original: Original, sampler: Any) -> Iterator[int]:
        indices = original(sampler)
        with self.guard():
            if epoch := self._begin(sampler, is_sequential=not sampler.shuffle):
                epoch.indices = list(islice(copy.copy(indices), epoch.length))
        return indices

    def on_sequential_epoch(self, original: Original, sampler: Any) -> Iterator[int]:
        with self.guard():
            self._begin(sampler, is_sequential=True)
        return original(sampler)

    def on_random_epoch(self, original: Original, sampler: Any) -> Iterator[int]:
        indices, epoch = original(sampler), None
        with self.guard():
            epoch = self._begin(sampler)
        # These samplers shuffle when the first index is asked for, so reading ahead would move their draw.
        for index in indices:
            if epoch and len(epoch.indices) < epoch.length:
                epoch.indices.append(index)
            yield index

    def _begin(self, sampler: Any, is_sequential: bool = False) -> _Epoch | None:
        if self.context.is_muted or (not is_sequential and len(sampler) < _MIN_INDICES):
            return None
        dataset = id(getattr(sampler, "dataset", getattr(sampler, "data_source", None)))
        length = 0 if is_sequential else min(len(sampler), _INDICES_READ)
        epoch = _Epoch(
            type(sampler), self._datasets.setdefault(dataset, len(self._datasets)), self.context.step.number, length
        )
        self._epochs.append(epoch)
        return epoch

    def before_call(self, call: ModelCall) -> None:
        for epoch in self._epochs:
            if epoch.is_training is None and call.model.is_trainable:
                epoch.is_training = call.has_gradients

    def step_ended(self, step: Step) -> None:
        training = [epoch for epoch in self._epochs if epoch.is_training]
        # An epoch that is dropped after its first batches never fills its indices.
        self._epochs = [epoch for epoch in training if len(epoch.indices) < epoch.length][-4:]
        for epoch in training:
            if len(epoch.indices) == epoch.length:
                order, is_distributed = _checksum(epoch.indices), issubclass(epoch.sampler, DistributedSampler)
                self.context.write(
                    EpochRecord(
                        epoch.step, epoch.sampler.__name__, order, is_distributed, not epoch.length, epoch.dataset
                    )
                )


class WorkerRecorder(Instrument):
    """Hashes the samples that each worker takes from an iterable dataset. Workers take turns until one runs out."""

    subject, writes = "the workers' samples", (WorkerRowsRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._passes: weakref.WeakKeyDictionary[Any, tuple[int, Iterator[int]]] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._pending: list[WorkerRowsRecord] = []
        self._written = 0

    def on_next_batch(self, original: Original, batches: Any) -> Any:
        batch = original(batches)
        with self.guard():
            if self._written + len(self._pending) < _BATCHES_HASHED and (workers := streaming_workers(batches)) > 1:
                loader, turns = self._passes.setdefault(batches, (next(self._numbers), count()))
                rows = row_hashes([held for _, tensor in tensors_in(batch) if (held := copy_input(tensor))])
                self._pending.append(WorkerRowsRecord(self.context.step.number, loader, next(turns) % workers, rows))
        return batch

    def before_call(self, call: ModelCall) -> None:
        if call.model.is_trainable:
            pending, self._pending = self._pending, []
            for record in pending if call.has_gradients else ():
                self._written += 1
                self.context.write(record)


class LoaderDrawRecorder(Instrument):
    """Watches the first fetches of the rank and of each forked worker, which reports through a pipe.

    Iterable datasets are left out: their workers and ranks often share a seed on purpose, to split one stream.
    """

    subject, writes = "the datasets' draws", (LoaderDrawRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._fetches: dict[tuple[int, type], int] = {}
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)

    def on_fetch(self, original: Original, fetcher: Any, indices: Any) -> Any:
        key = (os.getpid(), type(fetcher.dataset))
        self._fetches[key] = self._fetches.get(key, 0) + 1
        if self._fetches[key] > _FETCHES_WATCHED:
            return original(fetcher, indices)
        before: dict[str, int] = {}
        with self.guard():
            before = _generator_states(fetcher.dataset)
        batch = original(fetcher, indices)
        with self.guard(), contextlib.suppress(BlockingIOError):
            worker = get_worker_info()
            for name, state in _generator_states(fetcher.dataset).items():
                if before.get(name, state) != state:
                    fields = [self.context.step.number, worker.id if worker else None, name, state]
                    os.write(self._writer, json.dumps([*fields, _checksum(indices)]).encode() + b"\n")
        return batch

    def step_ended(self, step: Step) -> None:
        with contextlib.suppress(BlockingIOError):
            for line in os.read(self._reader, 1 << 20).splitlines():
                self.context.write(LoaderDrawRecord(*json.loads(line)))


def _generator_states(dataset: Any) -> dict[str, int]:
    generators = {"torch": torch.default_generator, "numpy.random": np.random, "random": random}
    generators.update(_own_generators(dataset, "dataset", _GENERATOR_DEPTH))
    return {name: _state_of(generator) for name, generator in generators.items()}


def _own_generators(owner: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Those of a dataset, of the datasets inside it and of their transforms. Every worker gets a copy of them."""
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if type(value) in (torch.Generator, np.random.Generator, np.random.RandomState, random.Random):
            yield f"{path}.{name}", value
        elif depth and (callable(value) or hasattr(type(value), "__getitem__")) and not isinstance(value, type):
            yield from _own_generators(value, f"{path}.{name}", depth - 1)


def _state_of(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().data)
    if hasattr(generator, "getstate"):
        return hash(generator.getstate()[1])
    state = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    return zlib.crc32(json.dumps(state, default=np.ndarray.tolist).encode())


def _checksum(indices: Any) -> int:
    return zlib.crc32(repr(indices).encode())
