"""torch's private views of its process groups: their counters and the flight recorder."""

import json
import math
import re
from collections.abc import Iterator

import torch.distributed as dist
from torch._C import _distributed_c10d

from torchtitan_lite.core.live import Collective

_COUNTING_BACKENDS = ("gloo", "nccl")
_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
_OPERATIONS = ("reduce_scatter", "all_reduce", "all_gather", "all_to_all")


def groups() -> Iterator[tuple[dist.ProcessGroup, list[int]]]:
    """This rank's groups, each with its members' global ranks."""
    for group, ranks in list(dist.distributed_c10d._world.pg_group_ranks.items()):
        if isinstance(group, dist.ProcessGroup):
            yield group, list(ranks)


def groups_made() -> int:
    """A group counts from the moment that this rank starts to create it."""
    return dist.distributed_c10d._world.group_count


def counters(group: dist.ProcessGroup) -> dict[str, int]:
    """The operations started on each of the group's backends. gloo counts sends and receives too, NCCL does not."""
    backends = {backend.name(): backend for backend in map(group._get_backend, group._device_types)}  # type: ignore[attr-defined]
    return {
        name: backend._get_sequence_number_for_group()  # type: ignore[attr-defined]
        for name, backend in backends.items()
        if name in _COUNTING_BACKENDS
    }


def recorded_collectives() -> list[Collective]:
    """The last collectives of gloo's and NCCL's flight recorders, oldest first."""
    dumps = [getattr(_distributed_c10d, name) for name in _DUMPS if hasattr(_distributed_c10d, name)]
    return [collective for dump in dumps for collective in parse_flight_record(dump())]


def parse_flight_record(dump: bytes) -> Iterator[Collective]:
    for entry in json.loads(dump).get("entries", []):
        backend, _, title = entry["profiling_name"].partition(":")
        if not entry["is_p2p"] and title != "coalesced":
            yield Collective(
                channel=f"{entry['process_group'][0]}/{backend}",
                sequence=entry["collective_seq_id"],
                operation=_operation(title),
                elements=sum(math.prod(shape) for shape in entry["input_sizes"]),
                dtype="".join(entry["input_dtypes"][:1]).lower(),
                # gloo never updates `state`, and NCCL retires an operation some time after it completes.
                finished=entry["retired"] or entry["state"] == "completed",
            )


def _operation(title: str) -> str:
    """NCCL has such titles as `_all_gather_base`, `allreduce_coalesced` and `all_reduce_barrier`."""
    letters = re.sub("[^a-z]", "", title)
    if "barrier" in letters:
        return "barrier"
    return next((name for name in _OPERATIONS if name.replace("_", "") in letters), title.strip("_"))
