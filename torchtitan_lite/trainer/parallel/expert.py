"""Expert parallel: a rank holds some of the experts, and tokens travel to their experts and back by all-to-all."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

# A custom operator cannot take a process group, only a name. All ranks use one name, so that they share one graph.
_GROUPS: dict[str, ProcessGroup] = {}
_PLACEMENTS = {"ep": Shard(0), "tp": Shard(2)}


def split_experts(experts: nn.Module, mesh: DeviceMesh) -> str:
    """Splits the experts over the mesh's `ep` axis and their hidden width over `tp`. Returns the `ep` group's name."""
    axes = mesh.mesh_dim_names or ()
    for name, weight in list(experts.named_parameters()):
        shard = distribute_tensor(weight, mesh, [_PLACEMENTS[axis] for axis in axes], src_data_rank=None)
        experts.register_parameter(name, nn.Parameter(shard))
    if "ep" not in axes:
        return ""
    _GROUPS["ep"] = mesh.get_group("ep")
    return "ep"


def gradient_scale(group: str) -> float:
    """Gradients are means over the data-parallel ranks. An expert sums over its group; FSDP averages over the rest."""
    return 1 / _GROUPS[group].size() if group else 1.0


class Dispatch:
    """Moves one row for each (token, chosen expert) pair to the rank of that expert, and the results back."""

    def __init__(self, chosen: Tensor, local_experts: int, group: str) -> None:
        self._group = _GROUPS[group] if group else None
        ranks = self._group.size() if self._group else 1
        self._send_order = chosen.flatten().argsort(stable=True)
        sent = chosen.flatten().bincount(minlength=ranks * local_experts).view(ranks, local_experts)
        received = self._all_to_all(sent, [1] * ranks, [1] * ranks)
        self._sent, self._received = sent.sum(1).tolist(), received.sum(1).tolist()
        self._rows_per_expert = received.sum(0).tolist()
        # Rows arrive ordered by source rank first, and are needed by expert first.
        experts = torch.arange(local_experts, device=chosen.device).repeat(ranks)
        self._expert_order = experts.repeat_interleave(received.flatten()).argsort(stable=True)

    def to_experts(self, rows: Tensor) -> Sequence[Tensor]:
        """The rows of each local expert. An expert that no token chose gets an empty tensor."""
        arrived = self._all_to_all(rows[self._send_order], self._sent, self._received)
        return arrived[self._expert_order].split(self._rows_per_expert)

    def from_experts(self, results: Sequence[Tensor]) -> Tensor:
        """The results, in the order of the rows that this rank sent."""
        rows = unsort(torch.cat(list(results)), self._expert_order)
        return unsort(self._all_to_all(rows, self._received, self._sent), self._send_order)

    def _all_to_all(self, rows: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
        if self._group is None:
            return rows
        arrived = rows.new_empty(sum(receive_counts), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows, receive_counts, send_counts, group=self._group)
        return arrived


def unsort(rows: Tensor, order: Tensor) -> Tensor:
    """Undoes `rows[order]`."""
    return rows[order.argsort()]
