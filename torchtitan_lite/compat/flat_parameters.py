"""Where FSDP1 and DeepSpeed ZeRO keep each of a model's parameters within their flat buffers."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class FlatSlice:
    """This rank's part of one parameter. It may be empty."""

    buffer: torch.Tensor
    """The tensor that an optimizer updates."""
    offset: int
    """Where the part starts in the flattened buffer."""
    shape: tuple[int, ...]
    elements: range
    """Which elements of the flattened parameter the part has."""
    pieces: int
    groups: Sequence[Any]
    """The process groups that reduce its gradient."""


@dataclass(frozen=True)
class ShardedWeight:
    """A parameter that is whole only while its module runs."""

    key: Hashable
    places: Sequence[tuple[torch.nn.Module, str]]
    part: FlatSlice
    """Of the model's own values, and not of master weights."""
    device: torch.device
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    is_trained: bool


def sharded_weights(module: Any) -> list[ShardedWeight] | None:
    """Those that an FSDP1 wrapper holds, or a module's own under ZeRO 3. None for FSDP1 over tensor parallel."""
    weights = []
    for name, own in dict.items(module._parameters):  # ZeRO's dictionary gathers what is looked up.
        if own is not None and (part := zero3_frozen_slice(own)):
            dtype = part.buffer.dtype
            weights.append(ShardedWeight(id(own), [(module, name)], part, own.device, dtype, dtype, own.requires_grad))
    handle = vars(module).get("_handle")
    if (flat := getattr(handle, "flat_param", None)) is None:
        return weights
    buffer = getattr(flat, "_local_shard", flat)  # FSDP1 sets it at the first call.
    dtypes = module._handle._fwd_bwd_param_dtype, module._handle._reduce_dtype
    for index, (place, held) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        if flat._param_extensions[index] is not None:
            return None
        own = place.module, place.param_name
        tied = [(s.module, s.param_name) for s in flat._shared_param_infos if (s.prim_module, s.prim_param_name) == own]
        part = _fsdp1_slice(module, index, buffer, held.offset_in_shard or 0)
        is_trained = (flat._params[index] if flat._params else flat).requires_grad
        key = id(place.module), place.param_name
        weights.append(ShardedWeight(key, [own, *tied], part, module.compute_device, *dtypes, is_trained))
    return weights


def fsdp1_buffer_places(module: Any) -> list[tuple[torch.nn.Module, str]]:
    return [(module.module, "_flat_param")] if vars(module).get("_handle") is not None else []


def is_sharded_leaf(tensor: torch.Tensor) -> bool:
    """Whether the tensor gets the gradient of a `ShardedWeight`."""
    return is_fsdp1_flattened(tensor) or hasattr(tensor, "ds_tensor")


def is_fsdp1_flattened(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "_fsdp_flattened", False)


def fsdp1_slices(module: Any, tensor: torch.Tensor) -> Iterator[tuple[torch.nn.Module, str, FlatSlice | None]]:
    """For each parameter that this module keeps in the tensor: the parameter's own module, its name, and its slice.

    The slice is None under tensor parallelism, where FSDP1 knows only a local shape.
    """
    handle = vars(module).get("_handle")
    if (flat := getattr(handle, "flat_param", None)) is None:
        return
    for index, (place, held) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        buffer, offset = (flat._params[index], 0) if flat._params else (flat, held.offset_in_shard or 0)
        if buffer is tensor:
            found = _fsdp1_slice(module, index, buffer, offset)
            yield place.module, place.param_name, None if flat._param_extensions[index] is not None else found


def _fsdp1_slice(module: Any, index: int, buffer: torch.Tensor, offset: int) -> FlatSlice:
    flat = module._handle.flat_param
    held = flat._shard_param_infos[index]
    elements = range(held.intra_param_start_idx, held.intra_param_end_idx + 1) if held.in_shard else range(0)
    pieces = module.world_size if module._handle.uses_sharded_strategy else 1
    groups = [group for group in (module.process_group, getattr(module, "_inter_node_pg", None)) if group]
    return FlatSlice(buffer, offset, tuple(flat._shapes[index]), elements, pieces, groups)


def zero_stage(optimizer: Any) -> int:
    return 3 if hasattr(optimizer, "fp32_partitioned_groups_flat") else 2 if optimizer.partition_gradients else 1


def zero_slices(optimizer: Any) -> Iterator[tuple[torch.Tensor, FlatSlice]]:
    """Each trained parameter of the model, with its slice of this rank's master weights."""
    if zero_stage(optimizer) == 3:
        for buffer, parameters in zip(optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups, strict=True):
            offset = 0
            for parameter in parameters:
                yield parameter, _zero3_slice(parameter, buffer, offset)
                offset += parameter.partition_numel()
        return
    for index, buffer in enumerate(optimizer.single_partition_of_fp32_groups):
        group = optimizer.real_dp_process_group[index]
        # The parameters and the ranks' partitions are all views of one storage.
        start = optimizer.parallel_partitioned_bit16_groups[index][dist.get_rank(group)].storage_offset()
        for parameter in optimizer.bit16_groups[index]:
            first = start - parameter.storage_offset()
            elements = range(max(first, 0), min(first + buffer.numel(), parameter.numel())) or range(0)
            offset = max(-first, 0) if elements else 0
            yield parameter, FlatSlice(buffer, offset, tuple(parameter.shape), elements, group.size(), [group])


def zero3_frozen_slice(parameter: Any) -> FlatSlice | None:
    """ZeRO 3 also partitions parameters that it does not train."""
    return _zero3_slice(parameter, parameter.ds_tensor, 0) if hasattr(parameter, "ds_tensor") else None


def _zero3_slice(parameter: Any, buffer: torch.Tensor, offset: int) -> FlatSlice:
    group, size = parameter.ds_process_group, parameter.partition_numel()
    start = dist.get_rank(group) * size
    elements = range(start, min(start + size, parameter.ds_numel)) or range(0)
    return FlatSlice(buffer, offset, tuple(parameter.ds_shape), elements, group.size(), [group])


def zero_clipped_buffers(optimizer: Any, *args: Any) -> list[torch.Tensor]:
    """The buffers whose gradients `unscale_and_clip_grads(*args)` changes."""
    if zero_stage(optimizer) == 3:
        return [optimizer.fp32_partitioned_groups_flat[args[0]]]
    return [buffer for buffer in optimizer.single_partition_of_fp32_groups if buffer.grad is args[0][0]]
