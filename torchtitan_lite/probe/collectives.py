"""Tracks a rank's collectives and messages, for each step's count and for the diagnosis of a hang.

Collectives are read from torch's own counters, which also see those that C++ and compiled code start.
Sends and receives are wrapped, because gloo's flight recorder leaves them out.
"""

import contextlib
import threading
from collections import Counter, defaultdict, deque
from functools import partialmethod
from typing import Any

from torch.distributed import get_backend
from torch.optim import Optimizer

from torchtitan_lite.compat import c10d
from torchtitan_lite.compat.gloo_threads import let_workers_finish
from torchtitan_lite.compat.tensors import hidden_from_dynamo
from torchtitan_lite.core.live import ANY_PEER, CHECKPOINT, TEARDOWN, Collective, Communication, Messages
from torchtitan_lite.core.records import CollectivesRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.step import Step

_HISTORY = 256


class CollectiveCounter(Instrument):
    """A channel is one backend of one group. No reference to a group is kept, so that the program can free it."""

    subject, writes = "collectives", (CollectivesRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        context.collectives = self
        self._call_gloo = hidden_from_dynamo(self._counted_call)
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

    def _on_group_method(self, name: str, original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        if name == "reduce_scatter" and self.context.steps_done:
            return original(group, *args, **kwargs)
        return self._call_gloo(name, original, group, args, kwargs)

    on_send = partialmethod(_on_group_method, "send")
    on_receive = partialmethod(_on_group_method, "recv")
    on_receive_from_any = partialmethod(_on_group_method, "recv_anysource")
    on_monitored_barrier = partialmethod(_on_group_method, "barrier")
    on_reduce_scatter = partialmethod(_on_group_method, "reduce_scatter")

    def _counted_call(self, name: str, original: Original, group: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """gloo counts messages as collectives, and a reduce-scatter as the all-reduces that implement it."""
        if name.startswith(("send", "recv")):
            # NCCL connects two ranks inside their first message, so the call itself may hang.
            with contextlib.suppress(Exception):  # torch reports bad arguments itself.
                self._note_message(name, group, args)
        before = self._gloo_counter(group)
        try:
            return original(group, *args, **kwargs)
        finally:
            if (counted := self._gloo_counter(group) - before) and name == "reduce_scatter":
                self._gloo_reduce_scatters += counted
            elif counted:
                self._not_collectives[f"{group.group_name}/gloo"] += counted

    def _gloo_counter(self, group: Any) -> int:
        try:
            return c10d.counters(group).get("gloo") or 0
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
        for group, members in c10d.groups():
            name = group.group_name
            if name in self._destroyed:
                self._forget(name)
            self._members[name] = members
            for backend, count in c10d.counters(group).items():
                if backend == "fake" and get_backend() != "fake":
                    continue  # It exchanges nothing. torchtitan gives it to each mesh axis that is not in use.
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

    def by_members(self) -> Counter[tuple[int, ...]]:
        """The collectives so far, by the ranks that took part."""
        self.total()
        counts: Counter[tuple[int, ...]] = Counter()
        for channel, count in self._counts.items():
            counts[tuple(self._members[channel.rpartition("/")[0]])] += count
        return counts

    def first_sender(self) -> int | None:
        """The rank of the first message that this rank has asked for."""
        self.total()
        received = (key for key in self._messages if key[1] == "recv" and key[2] != ANY_PEER)
        return next((self._members[group][peer] for group, _, peer in received if group in self._members), None)

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self._restart_first_step()

    def warm_up_discarded(self) -> None:
        self._restart_first_step()

    def _restart_first_step(self) -> None:
        """The first step begins once the last optimizer is made and the last checkpoint is loaded."""
        if not self.context.steps_done:
            self._total_before_step = self.total()
            self._counts_before_step = dict(self._counts)
            self._by_operation.clear()
            self._gloo_reduce_scatters = 0

    def on_load(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint's collectives are no step's."""
        if threading.current_thread() is not threading.main_thread() or self.context.phase not in ("start-up", "steps"):
            return original(*args, **kwargs)
        before = self.total()
        with self.context.in_phase(CHECKPOINT):
            result = original(*args, **kwargs)
        self._total_before_step += self.total() - before
        self._restart_first_step()
        return result

    on_save = on_distributed_save = on_async_save = on_load

    def on_destroy_group(self, original: Original, *args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is not threading.main_thread():
            return original(*args, **kwargs)
        self.total()
        with self.context.in_phase(TEARDOWN):
            original(*args, **kwargs)
            let_workers_finish()
        self._destroyed = set(self._members) - {group.group_name for group, _ in c10d.groups()}

    def step_ended(self, step: Step) -> None:
        total = self.total()
        if self._uncounted:
            backends = ", ".join(sorted({channel.partition("/")[2] for channel in self._uncounted}))
            self.context.not_recorded(self.subject, self.writes, "unknown_backend", backends)
            return
        step.collectives, self._total_before_step = total - self._total_before_step, total
        by_operation = self._first_step_by_operation(step.collectives) if step.number == 1 else {}
        self.context.write(CollectivesRecord(step.number, step.collectives, dict(self._counts), by_operation))

    def _first_step_by_operation(self, count: int) -> dict[str, int]:
        counts = self._by_operation.copy()
        left = {channel: now - self._counts_before_step.get(channel, 0) for channel, now in self._counts.items()}
        for collective in reversed(c10d.recorded_collectives(tuple(self._backends)) if count else []):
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
        for collective in c10d.recorded_collectives(tuple(self._backends)) if needs_recorder else []:
            history[collective.channel].append(collective)
        counts = dict(self._counts)
        for channel, collectives in history.items():
            # NCCL connects a group inside its first collective, before it counts that collective.
            is_connecting = counts.get(channel) == 0 and not collectives[-1].finished
            if channel in self._uncounted or is_connecting:
                counts[channel] = 1 if is_connecting else collectives[-1].sequence
        by_channel = {channel: list(collectives) for channel, collectives in history.items() if with_history}
        return Communication(c10d.groups_made(), dict(self._members), counts, messages, by_channel)
