"""Tracks a rank's collectives and messages, for each step's count and for the diagnosis of a hang.

Collectives are read from torch's own counters, which also see those that C++ and compiled code start.
Sends and receives are wrapped, because gloo's flight recorder leaves them out.
"""

import contextlib
import functools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from torchtitan_lite.compat.gloo_threads import let_workers_finish
from torchtitan_lite.core.live import ANY_PEER, CHECKPOINT, TEARDOWN, Collective, Communication, Messages
from torchtitan_lite.core.records import CollectivesRecord
from torchtitan_lite.probe import liveness
from torchtitan_lite.probe.context import ProbeContext

_HISTORY = 256
_MESSAGE_METHODS = ("send", "recv", "recv_anysource")


def install(context: ProbeContext) -> None:
    wrapt.register_post_import_hook(lambda torch: _track(context, torch), "torch")


def _track(context: ProbeContext, torch: Any) -> None:
    if not torch.distributed.is_available():
        return
    tracker = _Tracker(context)
    tracker.wrap_groups(torch.distributed.ProcessGroup)
    _wrap_in_context("__init__", [torch.optim.Optimizer], tracker.setting_up)
    _wrap_in_context("destroy_process_group", [torch.distributed, torch.distributed.distributed_c10d], tracker.teardown)
    for name in ("save", "load"):
        _wrap_in_context(name, [torch, torch.serialization], tracker.checkpoint)

    def track_checkpoints(package: Any) -> None:
        for name in ("save", "async_save"):
            _wrap_in_context(name, [package, package.state_dict_saver], tracker.checkpoint)
        _wrap_in_context("load", [package, package.state_dict_loader], tracker.checkpoint)

    wrapt.register_post_import_hook(track_checkpoints, "torch.distributed.checkpoint")
    context.step_listeners.append(tracker.record_step)
    liveness.count_collectives = tracker.total
    liveness.describe_communication = tracker.describe


def _wrap_in_context(name: str, owners: list[Any], manager: Callable[[], contextlib.AbstractContextManager]) -> None:
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return original(*args, **kwargs)
        with manager():
            return original(*args, **kwargs)

    for owner in owners:
        setattr(owner, name, wrapper)


class _Tracker:
    """A channel is one backend of one group. No reference to a group is kept, so that the program can free it."""

    def __init__(self, context: ProbeContext) -> None:
        from torchtitan_lite.compat import c10d

        self._c10d = c10d
        self._context = context
        self._members: dict[str, list[int]] = {}
        self._counts: dict[str, int] = {}
        self._backends: set[str] = set()
        self._uncounted: set[str] = set()
        """Channels whose backend has no counter that we know."""
        self._gloo_reduce_scatters = 0
        self._not_collectives: Counter[str] = Counter()
        self._destroyed: set[str] = set()
        self._in_destroyed_groups = 0
        self._messages: Counter[tuple[str, str, int]] = Counter()
        self._message_sizes: dict[tuple[str, str, int], deque[int]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self._by_operation: Counter[str] = Counter()
        self._counts_before_step: dict[str, int] = {}
        self._total_before_step = 0

    def wrap_groups(self, group_type: type) -> None:
        from torchtitan_lite.compat.tensors import hidden_from_dynamo

        names = [*_MESSAGE_METHODS, "monitored_barrier"]
        for name in names + [name for name in dir(group_type) if "reduce_scatter" in name]:
            setattr(group_type, name, hidden_from_dynamo(self._wrapped(name, getattr(group_type, name))))

    def _wrapped(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(group: Any, *args: Any, **kwargs: Any) -> Any:
            if "reduce_scatter" in name and self._context.steps_done:
                return original(group, *args, **kwargs)
            if name in _MESSAGE_METHODS:
                # NCCL connects two ranks inside their first message, so the call itself may hang.
                with contextlib.suppress(Exception):  # torch reports bad arguments itself.
                    self._note_message(name, group, args)
            before = self._gloo_counter(group)
            try:
                return original(group, *args, **kwargs)
            finally:
                if (counted := self._gloo_counter(group) - before) and "reduce_scatter" in name:
                    self._gloo_reduce_scatters += counted
                elif counted:
                    self._not_collectives[f"{group.group_name}/gloo"] += counted

        wrapper.__name__, wrapper.__doc__ = name, original.__doc__
        return wrapper

    def _gloo_counter(self, group: Any) -> int:
        try:
            return self._c10d.counters(group).get("gloo") or 0
        except RuntimeError:
            return 0

    def _note_message(self, name: str, group: Any, args: tuple[Any, ...]) -> None:
        if group.group_name in self._destroyed:
            self._refresh()
        key = (group.group_name, name[:4], ANY_PEER if name == "recv_anysource" else args[1])
        self._message_sizes[key].append(args[0][0].nbytes)
        self._messages[key] += 1
        self._by_operation[name[:4]] += 1

    def _refresh(self) -> None:
        for group, members in self._c10d.groups():
            name = group.group_name
            if name in self._destroyed:
                self._forget(name)
            self._members[name] = members
            for backend, count in self._c10d.counters(group).items():
                channel = f"{name}/{backend}"
                self._backends.add(backend)
                if count is None:
                    self._uncounted.add(channel)
                else:
                    self._counts[channel] = count - self._not_collectives[channel]

    def _forget(self, name: str) -> None:
        """A second `init_process_group` uses the names again."""
        self._destroyed.discard(name)
        for channel in [channel for channel in self._counts if channel.startswith(f"{name}/")]:
            self._in_destroyed_groups += self._counts.pop(channel)
            self._not_collectives.pop(channel, None)
        for key in [key for key in self._messages if key[0] == name]:
            self._in_destroyed_groups += self._messages.pop(key)
            del self._message_sizes[key]

    def total(self) -> int:
        with contextlib.suppress(RuntimeError):
            self._refresh()
        return self._in_destroyed_groups + sum(self._counts.values()) + sum(self._messages.values())

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """The first step begins once the last optimizer is made and the last checkpoint is loaded."""
        yield
        if not self._context.steps_done:
            self._total_before_step = self.total()
            self._counts_before_step = dict(self._counts)
            self._by_operation.clear()
            self._gloo_reduce_scatters = 0

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[None]:
        if self._context.phase not in ("start-up", "steps"):
            yield
            return
        before = self.total()
        with self._context.in_phase(CHECKPOINT), self.setting_up():
            yield
            self._total_before_step += self.total() - before

    @contextlib.contextmanager
    def teardown(self) -> Iterator[None]:
        self.total()
        with self._context.in_phase(TEARDOWN):
            yield
            let_workers_finish()
        self._destroyed = set(self._members) - {group.group_name for group, _ in self._c10d.groups()}

    def record_step(self, step: int) -> None:
        total = self.total()
        if self._uncounted:
            backends = ", ".join(sorted({channel.partition("/")[2] for channel in self._uncounted}))
            self._context.not_recorded(
                "collectives", f"the probe cannot count the collectives of the backend {backends}"
            )
            return
        count, self._total_before_step = total - self._total_before_step, total
        by_operation = self._first_step_by_operation(count) if step == 1 else {}
        self._context.write(CollectivesRecord(step, count, dict(self._counts), by_operation))

    def _first_step_by_operation(self, count: int) -> dict[str, int]:
        counts = self._by_operation.copy()
        left = {channel: now - self._counts_before_step.get(channel, 0) for channel, now in self._counts.items()}
        for collective in reversed(self._c10d.recorded_collectives(tuple(self._backends)) if count else []):
            if left.get(collective.channel, 0) > 0:
                left[collective.channel] -= 1
                counts[collective.operation] += 1
        # Older releases record gloo's reduce_scatter as the all_reduce that implements it.
        renamed = min(max(0, self._gloo_reduce_scatters - counts["reduce_scatter"]), counts["all_reduce"])
        counts.update(reduce_scatter=renamed, all_reduce=-renamed)
        counts = +counts
        counts["other"] = count - counts.total()  # The recorder is off, or has lost its oldest entries.
        return dict(+counts)

    def describe(self, with_history: bool) -> Communication:
        self.total()
        messages = [
            Messages(
                group,
                operation,
                ANY_PEER if peer == ANY_PEER else self._members[group][peer],
                count,
                list(self._message_sizes[group, operation, peer]) if with_history else [],
            )
            for (group, operation, peer), count in list(self._messages.items())
            if peer < len(self._members.get(group, ())) and group in self._members
        ]
        history: dict[str, deque[Collective]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        needs_recorder = with_history or self._uncounted
        for collective in self._c10d.recorded_collectives(tuple(self._backends)) if needs_recorder else []:
            history[collective.channel].append(collective)
        counts = dict(self._counts)
        for channel, collectives in history.items():
            # NCCL connects a group inside its first collective, before it counts that collective.
            is_connecting = counts.get(channel) == 0 and not collectives[-1].finished
            if channel in self._uncounted or is_connecting:
                counts[channel] = 1 if is_connecting else collectives[-1].sequence
        by_channel = {channel: list(collectives) for channel, collectives in history.items() if with_history}
        return Communication(self._c10d.groups_made(), dict(self._members), counts, messages, by_channel)
