"""torch's private views of its process groups: their counters and the flight recorder."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d

from torchtitan_lite.core.live import Collective

# From torch 2.15, the backend "nccl" calls itself "nccl2". Its variant "nccl-lazy" has no counter.
COUNTED_BACKENDS = ("gloo", "nccl", "nccl2")
_OPERATIONS = ("reduce_scatter", "all_reduce", "all_gather", "all_to_all")


def functional_gathers() -> list[Any]:
    """The operators behind `_functional_collectives.all_gather_tensor`, without and with gradients."""
    namespaces = (torch.ops._c10d_functional, torch.ops._c10d_functional_autograd)
    found = (getattr(namespace, "all_gather_into_tensor", None) for namespace in namespaces)
    return [form for operator in found if operator for form in (operator, operator.default)]


def groups() -> Iterator[tuple[dist.ProcessGroup, list[int]]]:
    """This rank's groups, each with its members' global ranks."""
    for group, ranks in list(dist.distributed_c10d._world.pg_group_ranks.items()):
        if isinstance(group, dist.ProcessGroup):
            yield group, list(ranks)


def members(group: dist.ProcessGroup) -> list[int]:
    """Empty once the group is destroyed."""
    return list(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))


def groups_made() -> int:
    """A group counts from the moment that this rank starts to create it."""
    return dist.distributed_c10d._world.group_count


def ddp_reduction(module: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each parameter whose gradient a DistributedDataParallel reduces, with its process groups."""
    for parameter in getattr(module, "_module_parameters", ()):
        yield parameter, [module.process_group]


def fsdp_reduction(parameter_group: Any) -> Iterator[tuple[Any, list[Any]]]:
    """The same for one of FSDP2's groups of parameters."""
    for held in parameter_group.fsdp_params:
        found = (getattr(held.mesh_info, f"{kind}_process_group", None) for kind in ("shard", "replicate"))
        yield held.sharded_param, [group for group in found if group]


def counters(group: dist.ProcessGroup) -> dict[str, int | None]:
    """The operations started on each of the group's backends, or None for a backend whose counter we do not know.

    gloo counts sends and receives too, and NCCL does not.
    """
    backends = {backend.name(): backend for backend in map(group._get_backend, group._device_types)}  # type: ignore[attr-defined]
    return {
        name: backend._get_sequence_number_for_group() if name in COUNTED_BACKENDS else None  # type: ignore[attr-defined]
        for name, backend in backends.items()
    } or {type(group).__name__: None}


def recorded_collectives(backends: Iterable[str] | None = None) -> list[Collective]:
    """The last collectives in the flight recorder of each backend, oldest first. The default is those in use."""
    if backends is None:
        backends = dict.fromkeys(backend for group, _ in groups() for backend in counters(group))
    return [collective for backend in backends for collective in parse_flight_record(_flight_record(backend))]


def _flight_record(backend: str) -> bytes:
    native: Any = _distributed_c10d
    if backend == "nccl":
        return native._dump_nccl_trace_json()
    if backend == "gloo":
        return native._dump_fr_trace_json()
    try:
        return native._dump_fr_trace_json(backend=backend)
    except TypeError:  # Older releases record no other backend.
        return b"{}"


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
