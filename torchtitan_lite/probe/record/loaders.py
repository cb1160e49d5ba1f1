"""Records the order that a shuffling sampler gives each epoch, and the random numbers that a dataset draws."""

import contextlib
import copy
import json
import os
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, get_worker_info

from torchtitan_lite.core.records import EpochRecord, LoaderDrawRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.step import ModelCall, Step

_INDICES_READ = 12
# A shorter order could repeat by chance.
_MIN_INDICES = 8
_FETCHES_WATCHED = 4
_GENERATOR_DEPTH = 3


@dataclass(eq=False)
class _Epoch:
    sampler: type
    step: int
    length: int
    indices: list[Any] = field(default_factory=list)
    is_training: bool | None = None
    """Whether the next model call had gradients on. Validation may rightly repeat its order."""


class EpochRecorder(Instrument):
    subject, writes = "epochs", (EpochRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._epochs: list[_Epoch] = []

    def on_distributed_epoch(self, original: Original, sampler: Any) -> Iterator[int]:
        indices = original(sampler)
        with self.guard():
            if sampler.shuffle and (epoch := self._begin(sampler)):
                epoch.indices = list(islice(copy.copy(indices), epoch.length))
        return indices

    def on_random_epoch(self, original: Original, sampler: Any) -> Iterator[int]:
        indices, epoch = original(sampler), None
        with self.guard():
            epoch = self._begin(sampler)
        # These samplers shuffle when the first index is asked for, so reading ahead would move their draw.
        for index in indices:
            if epoch and len(epoch.indices) < epoch.length:
                epoch.indices.append(index)
            yield index

    def _begin(self, sampler: Any) -> _Epoch | None:
        if self.context.is_muted or len(sampler) < _MIN_INDICES:
            return None
        epoch = _Epoch(type(sampler), self.context.step.number, min(len(sampler), _INDICES_READ))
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
                self.context.write(EpochRecord(epoch.step, epoch.sampler.__name__, order, is_distributed))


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
