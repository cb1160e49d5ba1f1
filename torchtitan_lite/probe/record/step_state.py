"""For tests of a resume: records the state with which each step begins, other than the weights and the optimizer's."""

import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset, RandomSampler, SubsetRandomSampler

from torchtitan_lite.core.records import LoaderPosition, StepStateRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.generators import global_generators, own_generators, state_hashes
from torchtitan_lite.probe.names import named_parameters
from torchtitan_lite.probe.record.averages import module_lookups
from torchtitan_lite.probe.step import BackwardPass, ModelCall, Step, Update
from torchtitan_lite.probe.tensors import hash_of

_MOST_NESTED_SAMPLERS = 4


class StepStateRecorder(Instrument):
    subject, writes = "the state between steps", (StepStateRecord,)
    setting = "record_state"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._record = StepStateRecord(0)
        self._own_generators: dict[str, Any] | None = None
        self._requested: weakref.WeakKeyDictionary[Any, deque[LoaderPosition]] = weakref.WeakKeyDictionary()
        """By a loader's iterator: the batches that it has asked its workers for, and not yet handed out."""

    def before_call(self, call: ModelCall) -> None:
        if call.has_gradients and not self._record.generators_at_call:
            if self._own_generators is None:
                self._own_generators = own_generators()
            self._record.generators_at_call = self._generator_hashes()
            if (model := call.model.module()) is not None:
                self._record.buffers = _hash_of_buffers(model)

    def before_backward(self, backward: BackwardPass) -> None:
        scalers = self.context.tracker.scalers if self.context.tracker else ()
        if self._record.loss_scale is None and (states := list(filter(None, (one.state_dict() for one in scalers)))):
            self._record.loss_scale = zlib.crc32(repr(states).encode())

    def before_update(self, update: Update) -> None:
        if not self._record.untrained:
            registry = self.context.parameters
            registry.track(update.parameters)
            optimized = registry.optimized_ids()
            every = (parameter for model in registry.models() for _, parameter in named_parameters(model))
            # ZeRO-3 gathers and frees a parameter as it sees fit.
            self._record.untrained = _hash(p for p in every if id(p) not in optimized and not hasattr(p, "ds_id"))

    def warm_up_discarded(self) -> None:
        self._record = StepStateRecord(0)

    def step_ended(self, step: Step) -> None:
        record, self._record = self._record, StepStateRecord(0)
        record.step, record.generators_at_end = step.number, self._generator_hashes()
        self.context.write(record)

    def _generator_hashes(self) -> dict[str, int]:
        return state_hashes(global_generators() | (self._own_generators or {}))

    def on_next_indices(self, original: Original, batches: Any) -> Any:
        before = None
        with self.guard():
            before = state_hashes(global_generators())
        indices = original(batches)
        with self.guard():
            if not isinstance(dataset := batches._dataset, IterableDataset) and hasattr(dataset, "__len__"):
                samplers = list(_samplers(batches._index_sampler))
                is_drawn = (
                    state_hashes(global_generators()) != before
                    or any(getattr(sampler, "replacement", False) is True for sampler in samplers)
                    or (
                        batches not in self._requested
                        and any(isinstance(one, RandomSampler | SubsetRandomSampler) for one in samplers)
                    )
                )
                position = LoaderPosition(zlib.crc32(repr(indices).encode()), len(dataset), is_drawn)
                self._requested.setdefault(batches, deque()).append(position)
        return indices

    def on_next_batch(self, original: Original, batches: Any) -> Any:
        batch = original(batches)
        with self.guard():
            position = queue.popleft() if (queue := self._requested.get(batches)) else None
            # Another thread reads ahead by as many batches as timing allows.
            if position and threading.current_thread() is threading.main_thread():
                last = self._record.position
                position.is_drawn |= last is not None and last.is_drawn and last.samples == position.samples
                self._record.position = position
        return batch


def _samplers(sampler: Any) -> Iterator[Any]:
    """A batch sampler, and the samplers that it wraps."""
    for _ in range(_MOST_NESTED_SAMPLERS):
        yield sampler
        attributes = getattr(sampler, "__dict__", {})
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))


def _hash_of_buffers(model: nn.Module) -> int:
    buffers = (look_up() for look_up in module_lookups(model, with_parameters=False).values())
    return _hash(one for one in buffers if type(one) is torch.Tensor and one.is_floating_point())


def _hash(tensors: Iterable[torch.Tensor]) -> int:
    hashes = sorted(hash_of(tensor) for tensor in tensors if not nn.parameter.is_lazy(tensor))
    return zlib.crc32(repr(hashes).encode()) if hashes else 0
