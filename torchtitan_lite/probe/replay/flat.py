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
from torchtitan_lite.compat.tensors import is_dtensor
from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.core.records import Reason
from torchtitan_lite.probe.model import ParameterRegistry, TrackedParameter
from torchtitan_lite.probe.replay.findings import GradientSum
from torchtitan_lite.probe.replay.values import NotReplayable, Slots, norm, sketch
from torchtitan_lite.probe.tensors import hash_of, stored_gradient


class FlatParameters:
    def __init__(self, registry: ParameterRegistry) -> None:
        self._registry = registry
        self._hashes: dict[int, int] = {}
        """By the id of each of FSDP1's tensors: of the gradient that the last backward pass left."""
        self.reduce_dtypes: set[torch.dtype] = set()
        self._parameters: dict[Hashable, nn.Parameter] = {}
        self._gathered: set[Hashable] = set()

    def forget_values(self) -> None:
        """An update is about to change the weights."""
        self._gathered.clear()

    def by_parameter(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[tuple[Tensor, list[TrackedParameter]]]]:
        """The tensors that are a model's parameters, and the parameters of which the others hold slices."""
        held = self._registry.held_ids()
        entries = [one for one in self._registry.track([t for t in tensors if id(t) in held]) if one.offset is not None]
        sliced: dict[int, tuple[Tensor, list[TrackedParameter]]] = {}
        for entry in entries + (self._registry.without_master if entries else []):
            parameter = self._parameters.get(entry.slot or id(entry.in_model), entry.in_model)
            sliced.setdefault(id(parameter), (parameter, []))[1].append(entry)
        flat = {id(entry.tensor) for entry in entries}
        return [tensor for tensor in tensors if id(tensor) not in flat], list(sliced.values())

    def note_gradients(self) -> None:
        flat = filter(flat_parameters.is_fsdp1_flattened, self._registry.held())
        self._hashes = {id(tensor): hash_of(tensor.grad) for tensor in flat if tensor.grad is not None}

    def read(self, total: GradientSum, slices: list[TrackedParameter]) -> list[Reason]:
        """Only the first reading counts, before any clipping. Writes are not followed here, so an edit is a doubt."""
        if total.slices or is_dtensor(slices[0].in_model):
            return []
        values, total.norm = read_slices(slices, total.parameter.numel())
        total.slices, total.readings, total.is_wrapped = slices, [(values, None)], slices[0].source != "master"
        if not total.is_wrapped:
            total.doubt = Reason("master_gradient")
        before, gradient = self._hashes.pop(id(slices[0].tensor), None), slices[0].tensor.grad
        return [Reason("edited_shards")] if gradient is not None and before not in (None, hash_of(gradient)) else []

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
