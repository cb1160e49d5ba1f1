"""Replay where the optimizer holds flat buffers or master weights, and not the model's own parameters.

FSDP1 and ZeRO 3 leave a model no whole parameters, so the twin is built from gathered stand-ins. Each rank reads the
real gradient of its own slices, and the runner adds those up.
"""

from collections.abc import Hashable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_lite.compat import flat_parameters
from torchtitan_lite.compat.flat_parameters import ShardedWeight
from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.probe.model import TrackedParameter
from torchtitan_lite.probe.replay.values import NotReplayable, norm, sketch
from torchtitan_lite.probe.tensors import stored_gradient

Slots = dict[int, dict[str, Tensor | None]]
"""By a module's id and an attribute's name: the parameter that the twin has there, or None for none."""


class StandIns:
    def __init__(self) -> None:
        self.reduce_dtypes: set[torch.dtype] = set()
        self._parameters: dict[Hashable, nn.Parameter] = {}
        self._gathered: set[Hashable] = set()

    def forget_values(self) -> None:
        """An update is about to change the weights."""
        self._gathered.clear()

    def of(self, entry: TrackedParameter) -> Tensor:
        """The parameter under which replay knows a slice."""
        return self._parameters.get(entry.slot or id(entry.in_model), entry.in_model)

    def slots(self, root: nn.Module) -> Slots:
        """Call it while the twins' groups are in use."""
        slots: Slots = {}
        for module in nn.Module.modules(root):
            if (weights := flat_parameters.sharded_weights(module)) is None:
                raise NotReplayable("fsdp1_with_tensor_parallel")
            self._gather([weight for weight in weights if weight.key not in self._gathered])
            for weight in weights:
                self.reduce_dtypes.add(weight.reduce_dtype)
                for holder, name in weight.places:
                    slots.setdefault(id(holder), {})[name] = self._parameters[weight.key]
            for holder, name in flat_parameters.fsdp1_buffer_places(module):
                slots.setdefault(id(holder), {})[name] = None
        return slots

    def _gather(self, weights: Sequence[ShardedWeight]) -> None:
        for weight in weights:
            part = weight.part
            values = torch.zeros(torch.Size(part.shape).numel(), dtype=part.buffer.dtype, device=weight.device)
            own = part.buffer.detach().reshape(-1)[part.offset : part.offset + len(part.elements)]
            values[part.elements.start : part.elements.stop] = own
            if part.pieces > 1:
                dist.all_reduce(values, group=part.groups[0])
            values = values.view(part.shape).to(weight.compute_dtype)
            self._parameters.setdefault(weight.key, nn.Parameter(values, weight.is_trained)).data = values
            self._gathered.add(weight.key)


def read_slices(entries: Iterable[TrackedParameter], size: int) -> tuple[Floats, float]:
    """The sketch and the norm of this rank's slices of one gradient, with zeros for the rest of its `size` values."""
    values = torch.zeros(size, device="cpu")
    for entry in entries:
        if entry.shard.size and stored_gradient(entry.tensor) is not None:
            start = entry.shard.indices[0][0] if entry.shard.is_flat else 0
            values[start : start + entry.shard.size] = entry.gradient().reshape(-1)
    return sketch(values), norm(values)
