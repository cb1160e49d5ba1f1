"""Lets the twins communicate without touching the job's process groups, and without ever hanging the job.

Each collective runs on a gloo copy of its group. Before it starts, the members confirm through the store that all of
them are about to run the same one. If a member has stopped replaying, the others stop too.
"""

import threading
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_lite.compat.autograd import in_backward
from torchtitan_lite.compat.group_copies import default_store, gloo_group, redirected_collectives
from torchtitan_lite.compat.tensors import finished_values, has_partial_sums, is_dtensor, is_sharding
from torchtitan_lite.probe.replay.values import NotReplayable, tensors_in
from torchtitan_lite.probe.tensors import shard_of

_PATIENCE = timedelta(seconds=30)
_BUCKET = 1 << 24
_POINT_TO_POINT = ("send", "recv", "recv_anysource")
# The members pass tensors of different sizes to these.
_UNEVEN = ("alltoall", "all_to_all", "gather", "scatter")

Members = tuple[int, ...]


class TwinGroups:
    def __init__(self) -> None:
        self.used: set[Members] = set()
        """The groups of the collectives since this was last cleared."""
        self.collectives = 0
        self.timed_out = False
        self._step = 1
        self._counts: Counter[Members] = Counter()
        self._copies: dict[Members, dist.ProcessGroup] = {}
        self._thread: threading.Thread | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self._thread is not None or not _has_peers():
            yield
            return
        self._thread = threading.current_thread()
        try:
            with redirected_collectives(self._redirect):
                yield
        finally:
            self._thread = None

    def stop(self) -> None:
        """Tells the other ranks not to wait for this one in this step."""
        if _has_peers():
            with suppress(RuntimeError):  # The store's host may have exited.
                _store().set(f"{self._step}/stopped/{dist.get_rank()}", "")

    def next_step(self) -> None:
        self.stop()
        self._step += 1
        self._counts.clear()

    def _redirect(self, group: dist.ProcessGroup, operation: str, args: tuple[Any, ...]) -> dist.ProcessGroup:
        if threading.current_thread() is not self._thread and not in_backward():
            return group  # Such as a checkpoint that is saved in the background.
        if operation in _POINT_TO_POINT:
            raise NotReplayable("point_to_point")
        copied = (members for members, copy in self._copies.items() if copy.group_name == group.group_name)
        members = next(copied, None) or tuple(dist.get_process_group_ranks(group))
        sizes = [] if operation.startswith(_UNEVEN) else [(t.numel(), t.dtype) for t in tensors_in(args, 0)]
        self.used.add(members)
        self.collectives += len(members) > 1
        self._agree(members, f"{operation} {sizes}")
        if members not in self._copies:
            name = f"replay-{_label(members)}"
            store = dist.PrefixStore(f"{self._step}/{name}", _store())
            self._copies[members] = gloo_group(store, name, members.index(dist.get_rank()), len(members), _PATIENCE)
        return self._copies[members]

    def _agree(self, members: Members, collective: str) -> None:
        """gloo aborts the process if the members' sizes differ."""
        self._counts[members] += 1
        store, prefix = _store(), f"{self._step}/{_label(members)}/{self._counts[members]}"
        keys = [f"{prefix}/{member}" for member in members]
        store.set(f"{prefix}/{dist.get_rank()}", collective)
        deadline, pause = time.monotonic() + _PATIENCE.total_seconds(), 1e-4
        while not store.check(keys):
            for member, key in zip(members, keys, strict=True):
                if pause > 2e-3 and store.check([f"{self._step}/stopped/{member}"]) and not store.check([key]):
                    raise NotReplayable("peer_stopped", member)
            if time.monotonic() > deadline:
                self.timed_out = True
                raise NotReplayable("peers_late", _PATIENCE.seconds)
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)
        if len({store.get(key) for key in keys}) > 1:
            raise NotReplayable("other_collectives")


def full_tensor(tensor: Tensor) -> Tensor:
    """All of a tensor's values, as a plain tensor. Call it while the twins' groups are in use."""
    distributed: Any = tensor.detach()
    return finished_values(distributed.full_tensor() if is_dtensor(tensor) else distributed)


def full_tensors(tensors: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """`full_tensor` of many tensors, each with its position. Shards share collectives, since each is slow to start."""
    buckets: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    offset = 0
    for position, tensor in enumerate(tensors):
        distributed: Any = tensor
        if not is_dtensor(tensor) or has_partial_sums(tensor):
            yield position, full_tensor(tensor)
        else:
            dims = tuple(dim for dim, placement in enumerate(distributed.placements) if is_sharding(placement))
            offset += tensor.numel()
            buckets[distributed.device_mesh, dims, tensor.dtype, tensor.device, offset // _BUCKET].append(position)
    for (mesh, dims, dtype, device, _), positions in buckets.items():
        sizes = [tensors[position].numel() for position in positions]
        flat = torch.zeros(sum(sizes), dtype=dtype, device=device)
        values = [part.view(tensors[p].shape) for p, part in zip(positions, flat.split(sizes), strict=True)]
        for position, value in zip(positions, values, strict=True):
            if (local := finished_values(tensors[position])).numel():
                held = np.ix_(*(np.asarray(indices, np.int64) for indices in shard_of(tensors[position]).indices))
                value[tuple(torch.from_numpy(index).to(device) for index in held)] = local
        for dim in dims:
            if mesh.size(dim) > 1:
                dist.all_reduce(flat, group=mesh.get_group(dim))
        yield from zip(positions, values, strict=True)


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _store() -> dist.Store:
    return dist.PrefixStore("titan-test/replay", default_store())


def _label(members: Members) -> str:
    return f"{zlib.crc32(repr(members).encode()):08x}"
