"""Gives one rank the samples, the draws and the learning rates that several ranks had.

Samples come from a data loader, or else from the tensors that the script moves to a device or hands to its model.
Nothing here has to be right: a comparison counts only after the recorded inputs have been found equal.
"""

import math
import random
import threading
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from torchtitan_lite.compat import function_modes
from torchtitan_lite.compat.autograd import in_backward
from torchtitan_lite.compat.function_modes import Handler, Handlers
from torchtitan_lite.compat.tensors import hidden_from_dynamo, is_being_traced, plain_arithmetic
from torchtitan_lite.core.records import TapeRecord
from torchtitan_lite.probe.calls import calling_place
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.control.batches import Batches, place
from torchtitan_lite.probe.control.layers import SAME_FOR_EACH_ROW
from torchtitan_lite.probe.control.tape import Entry, Stream, TapeWriter, most_varied, on_cpu, read_tape
from torchtitan_lite.probe.hardware import generators, random_states
from torchtitan_lite.probe.record.loss_terms import LOSS_FUNCTIONS
from torchtitan_lite.probe.step import BackwardPass, ModelCall, Step, Update

_FILE = "samples"
_IN_PLACE = (Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_)
_LIKE = (torch.rand_like, torch.randn_like, torch.randint_like)


class SampleTape(Instrument):
    subject, writes, setting = "the tape", (TapeRecord,), "controls.tape"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        controls = context.settings.controls
        self._writer, self._joins = TapeWriter(context, _FILE), controls.joins_batches
        self._tape = read_tape(context, _FILE) if controls.is_fed else None
        self._batches = Batches(self._writer, self._tape, self._joins)
        self._streams: dict[Hashable, Stream] = {}
        self._sources: set[str] = set()
        self._has_optimizer = self._in_update = self._has_other_draws = False
        self._calls, self._depth, self._thread = 0, 0, threading.main_thread().ident
        self._states_before: Any = None
        self._torch_states: list[Tensor] = []
        self._own_rates: list[Any] = []
        self._cut_arguments = hidden_from_dynamo(self._fed_arguments)
        handlers: dict[Any, Handler] = dict.fromkeys(SAME_FOR_EACH_ROW, self._draw)
        handlers |= dict.fromkeys((torch.multinomial, Tensor.multinomial), self._choice)
        handlers |= dict.fromkeys((Tensor.to, Tensor.cuda), self._move)
        handlers |= dict.fromkeys(LOSS_FUNCTIONS, self._loss)
        function_modes.keep_on(Handlers(handlers, SAME_FOR_EACH_ROW))
        if controls.is_fed:  # One rank's own compiler proves nothing about the test, and would hide the loss's terms.
            torch.compiler.set_stance("force_eager")

    def optimizer_created(self, optimizer: object) -> None:
        self._has_optimizer = True

    @property
    def _is_training(self) -> bool:
        """Until there is an optimizer, draws make weights and datasets."""
        return self._has_optimizer and self.context.is_recording and not self._in_update and not is_being_traced()

    @property
    def _in_model(self) -> bool:
        return (self._depth > 0 and threading.get_ident() == self._thread) or in_backward()

    # Data loaders

    def on_new_batch_iterator(self, original: Original, iterator: Any, loader: Any) -> None:
        if self.context.is_recording:
            self._batches.new_pass(original, iterator, loader)
        else:
            original(iterator, loader)

    def on_next_batch(self, original: Original, iterator: Any) -> Any:
        return self._batches.next_batch(original, iterator)

    def before_call(self, call: ModelCall) -> None:
        self._calls += 1
        if not call.has_gradients:
            self._batches.model_called_without_gradients()
        elif self._states_before is None:
            self._states_before = _python_states()

    def before_backward(self, backward: BackwardPass) -> None:
        self._calls += 1  # A call inside compiled code is not seen.
        self._batches.backward_began()
        self._has_other_draws |= self._states_before not in (None, _python_states())
        self._states_before = None

    # Draws

    def _draw(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if place.name == "collate":
            return _same_for_each_row(original, *args, **kwargs)
        if place.name == "loader" or not self._is_training:
            return original(*args, **kwargs)
        # Without a loader, the fed rank may hold the same samples in another order.
        if self._in_model or (original in _LIKE and not self._batches.is_reading):
            return _same_for_each_row(original, *args, **kwargs)
        drawn = original(*args, **kwargs)
        return drawn if original in _IN_PLACE else self._taped_draw(drawn, None)

    def _choice(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Rollouts end after any number of tokens, so each step has a stream of its own."""
        drawn = original(*args, **kwargs)
        is_taped = place.name == "script" and self._is_training
        return self._taped_draw(drawn, self.context.step.number) if is_taped else drawn

    def _taped_draw(self, drawn: Tensor, step: int | None) -> Tensor:
        if type(drawn) is not Tensor or not drawn.dim() or drawn.is_meta:
            return drawn
        key = ("draws", calling_place(), torch.is_grad_enabled(), drawn.dim(), step)
        if not (parts := self._exchange(key, drawn)):
            return drawn
        self._sources.add("draws")
        with plain_arithmetic():
            rows = sum(map(len, parts))
            fed = drawn.detach() if rows <= len(drawn) or not self._joins else drawn.new_zeros(rows, *drawn.shape[1:])
            start = 0
            for part in parts:  # A part of a batch with less padding goes into the leading corner.
                corner = tuple(slice(min(sizes)) for sizes in zip(fed[start:].shape, part.shape, strict=True))
                fed[start:][corner] = part[corner]
                start += len(part)
        return fed.requires_grad_(drawn.requires_grad) if len(fed) > len(drawn) else drawn

    def _exchange(self, key: tuple[Any, ...], own: Tensor) -> list[Tensor]:
        """Writes a rank's tensor. For the fed rank, returns the ranks' tensors that stand for its own."""
        if self._tape is None:
            self._writer.add(key, on_cpu(own))
            self._writer.add(("call of", key), self._calls)
            return []
        if key not in self._streams:
            self._streams[key] = stream = _stream_at(self._tape, key)
            if stream.shares:
                calls = Counter(entry.digest for entry in self._tape[0]["call of", key])
                first_rows, per_call = len(stream.shares[0][0].load()), math.gcd(*calls.values()) or 1
                stream.start(len(own), first_rows, self._joins, self._batches.readers, per_call)
        return self._streams[key].take()

    # Tensors that the script cuts by hand

    @property
    def _may_be_cut(self) -> bool:
        return self._is_training and place.name == "script" and not self._batches.is_reading and not self._in_model

    def _move(self, original: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        names_device = original is Tensor.cuda or "device" in kwargs or (args and type(args[0]) in _DEVICE_TYPES)
        if names_device and self._may_be_cut and torch.is_grad_enabled() and tensor.is_cpu:
            tensor = self._cut(("move", calling_place()), tensor)
        return original(tensor, *args, **kwargs)

    def on_module_call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth or threading.get_ident() != self._thread:
            return original(module, *args, **kwargs)
        args, kwargs = self._cut_arguments(module, args, kwargs)
        self._depth = 1
        try:
            return original(module, *args, **kwargs)
        finally:
            self._depth = 0

    def _fed_arguments(self, module: nn.Module, *arguments: Any) -> Any:
        if not self._may_be_cut or next(nn.Module.parameters(module), None) is None:
            return arguments
        leaves, structure = tree_flatten(arguments)
        key = calling_place(), torch.is_grad_enabled()
        is_open = any(not call.is_reached for call in self.context.step.calls)
        if is_open and any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
            return arguments  # Detached activations of an earlier call, as in a loss that is computed in chunks.
        fed = [self._cut(("call", *key, index), leaf) for index, leaf in enumerate(leaves)]
        if all(new is old for new, old in zip(fed, leaves, strict=True)):
            return arguments
        self._sources.add("call")
        return tree_unflatten(fed, structure)

    def _loss(self, original: Original, input: Tensor, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Targets follow the model's arguments. Otherwise the tape could hide a teacher that differs between ranks."""
        if self._is_training and not self._batches.is_reading and input.requires_grad:
            fed = self._cut(("target", calling_place()), target, replaces="call" in self._sources)
            target = fed if isinstance(fed, Tensor) and fed.shape[:1] == input.shape[:1] else target
        return original(input, target, *args, **kwargs)

    def _cut(self, key: tuple[Any, ...], own: Any, replaces: bool = True) -> Any:
        """The fed rank keeps a tensor that has the ranks' rows already, since its order may mean something."""
        if type(own) is not Tensor or own.grad_fn or not own.dim() or own.layout != torch.strided or own.is_meta:
            return own
        parts = self._exchange((*key, own.dim()), own)
        if not parts or not replaces or any(part.shape[1:] != own.shape[1:] for part in parts):
            return own
        with plain_arithmetic():
            fed = torch.cat(parts).to(own.device, own.dtype)
            fits = len(fed) == len(own) or (self._joins and len(fed) > len(own))
            # Once the samples come from the tape, what goes with them must be in the tape's order too.
            keeps_order = "cut" not in self._sources and _has_same_rows(fed, own)
            are_positions = len(fed) == len(own) and _are_same_positions(parts)
            if not fits or keeps_order or are_positions or torch.equal(fed, own):
                return own
        self._sources.add("cut")
        return fed.requires_grad_(own.requires_grad)

    # Learning rates. The fed rank records its own and follows the ranks', so that a schedule hides no other difference.

    def before_update(self, update: Update) -> None:
        groups, step = update.optimizer.param_groups, self.context.step
        key = ("rates", step.number, len(step.updates))
        self._in_update, self._torch_states = True, random_states()
        if len(update.rates) != len(groups):
            return
        if self._tape is None:
            self._writer.add(key, update.rates)
        elif self._tape and self._tape[0][key] and len(rates := self._tape[0][key][0].load()) == len(groups):
            self._own_rates = [group["lr"] for group in groups]
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = torch.full_like(group["lr"], rate) if isinstance(group["lr"], Tensor) else rate

    def after_update(self, update: Update) -> None:
        for group, rate in zip(update.optimizer.param_groups, self._own_rates, strict=False):
            group["lr"] = rate
        self._own_rates, self._in_update = [], False
        self._has_other_draws |= not all(map(torch.equal, self._torch_states, random_states()))

    def step_ended(self, step: Step) -> None:
        groups = [group for update in step.updates for group in update.optimizer.param_groups]
        base_rates = [float(group["initial_lr"]) for group in groups if "initial_lr" in group]
        sources = sorted(self._sources - {"call"} | ({"loader"} if self._batches.is_used else set()))
        has_other_draws, self._has_other_draws = self._has_other_draws, False
        is_full, length = self._writer.is_full, self._batches.epoch_batches
        self.context.write(TapeRecord(step.number, sources, has_other_draws, is_full, length, base_rates))


_DEVICE_TYPES = (str, int, torch.device)


def _stream_at(tape: list[dict[Any, list[Entry]]], key: tuple[Any, ...]) -> Stream:
    """The same ranks' other tensors of the key's kind show which of those ranks read the same samples."""
    own = [entries[key] for entries in tape]
    if key[0] == "draws":
        return Stream(own)
    keys = dict.fromkeys(other for entries in tape for other in entries if other[0] == key[0])
    others = ([entries[other] for entries in tape] for other in keys)
    return Stream(own, most_varied(one for one in others if list(map(bool, one)) == list(map(bool, own))))


def _same_for_each_row(original: Original, *args: Any, **kwargs: Any) -> Any:
    """It leaves the generators as they were, so that the records show only the draws that are not controlled."""
    states = random_states()
    drawn = SAME_FOR_EACH_ROW[original](original, *args, **kwargs)
    for generator, state in zip(generators(), states, strict=False):
        generator.set_state(state)
    return drawn


def _python_states() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


def _are_same_positions(parts: list[Tensor]) -> bool:
    """Positions are no samples. One rank counts its own, so that a lost offset on the ranks is not copied."""
    first = parts[0]
    is_range = first.dim() == 1 and len(first) > 2 and not first.is_floating_point() and bool((first.diff() == 1).all())
    return is_range and len(parts) > 1 and all(torch.equal(first, part) for part in parts)


def _has_same_rows(ours: Tensor, theirs: Tensor) -> bool:
    """Up to their order, and to rounding."""
    if ours.shape != theirs.shape or not ours.numel():
        return ours.shape == theirs.shape
    rows = [tensor.detach().reshape(len(tensor), -1).double().nan_to_num(0, 0, 0) for tensor in (ours, theirs)]
    weights = torch.arange(1, rows[0].size(1) + 1, dtype=torch.float64, device=ours.device).sin()
    first, second = ((matrix @ weights).sort().values for matrix in rows)
    rounding = 8 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 1e-12
    return bool((first - second).abs().max() <= rounding * rows[0].norm(dim=1).max())
