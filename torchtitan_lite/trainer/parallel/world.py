"""The process groups and device meshes of a job."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.validate import AXES, Degrees


@dataclass(frozen=True)
class World:
    """This rank's place in the grid of ranks. A mesh is None when its kind of parallelism is off."""

    degrees: Degrees
    rank: int
    device: torch.device
    pp_mesh: DeviceMesh | None
    fsdp_mesh: DeviceMesh | None
    cp_mesh: DeviceMesh | None
    tp_mesh: DeviceMesh | None
    expert_mesh: DeviceMesh | None
    """The `ep` and `tp` axes, over which the experts' weights stay split."""
    expert_fsdp_mesh: DeviceMesh | None
    """Under expert parallel, the data-parallel ranks that hold the same experts."""

    @property
    def stage_size(self) -> int:
        """The number of ranks that work on one pipeline stage."""
        return self.degrees.world_size // self.degrees.pp

    @property
    def pp_rank(self) -> int:
        return self.degrees.coordinates(self.rank)["pp"]

    @property
    def dp_rank(self) -> int:
        index = self.degrees.coordinates(self.rank)
        return index["dp_replicate"] * self.degrees.dp_shard + index["dp_shard"]

    @property
    def cp_rank(self) -> int:
        return self.degrees.coordinates(self.rank)["cp"]

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        total = value.to(self.device, torch.float64, copy=True)
        if self.degrees.world_size > 1:
            dist.all_reduce(total)
        return total

    def set_timeout(self, seconds: int) -> None:
        meshes = [mesh for mesh in vars(self).values() if isinstance(mesh, DeviceMesh)]
        for group in [dist.group.WORLD, *(group for mesh in meshes for group in mesh.get_all_groups())]:
            assert group is not None
            group.set_timeout(timedelta(seconds=seconds))


def choose_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    local_ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if local_ranks > gpus:
        raise UsageError(f'{local_ranks} ranks need as many GPUs, not {gpus}; CUDA_VISIBLE_DEVICES="" selects the CPU')
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def join_process_group(config: JobConfig, device: torch.device) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=config.comm.init_timeout_seconds)
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)


def needs_fsdp(config: JobConfig, degrees: Degrees) -> bool:
    """FSDP also casts, offloads and replicates where classic DDP cannot, so it may run on a single shard."""
    training = config.training
    early_step = config.optimizer.early_step_in_backward
    return (
        degrees.dp_shard * degrees.cp > 1
        or (degrees.dp_replicate > 1 and degrees.tp * degrees.pp > 1)
        or (early_step and degrees.world_size > 1)
        or "bfloat16" in (training.mixed_precision_param, training.mixed_precision_reduce)
        or training.enable_cpu_offload
        or config.memory_estimation.enabled
    )


def build_world(config: JobConfig, degrees: Degrees, device: torch.device) -> World:
    # Context-parallel ranks see other tokens, as data-parallel ranks do, so FSDP spans both.
    shard = "dp_shard_cp" if degrees.cp > 1 else "dp_shard"
    shards, fsdp = degrees.dp_shard * degrees.cp, needs_fsdp(config, degrees)
    outer = {"pp": degrees.pp, "dp_replicate": degrees.dp_replicate}
    dense = experts = _Grid(device, {**outer, shard: shards, "tp": degrees.tp}, keep=shard if fsdp else None)
    if degrees.ep > 1:
        # The same ranks, with the expert-parallel axis taken out of the shards.
        sizes = {**outer, "expert_shard": shards // degrees.ep, "ep": degrees.ep, "tp": degrees.tp}
        experts = _Grid(device, sizes, keep="expert_shard")
    return World(
        degrees,
        dist.get_rank(),
        device,
        pp_mesh=dense.mesh("pp"),
        fsdp_mesh=dense.mesh("dp_replicate", shard) if fsdp else None,
        cp_mesh=_context_mesh(degrees, device) if degrees.cp > 1 else None,
        tp_mesh=dense.mesh("tp"),
        expert_mesh=experts.mesh("ep", "tp"),
        expert_fsdp_mesh=experts.mesh("dp_replicate", "expert_shard") if degrees.ep > 1 else None,
    )


class _Grid:
    """A device mesh without its axes of size 1, apart from `keep`."""

    def __init__(self, device: torch.device, sizes: dict[str, int], keep: str | None) -> None:
        self._axes = tuple(axis for axis, size in sizes.items() if size > 1 or axis == keep)
        shape = tuple(sizes[axis] for axis in self._axes)
        self._mesh = init_device_mesh(device.type, shape, mesh_dim_names=self._axes) if shape else None

    def mesh(self, *axes: str) -> DeviceMesh | None:
        present = tuple(axis for axis in axes if axis in self._axes)
        return self._mesh[present] if self._mesh is not None and present else None


def _context_mesh(degrees: Degrees, device: torch.device) -> DeviceMesh:
    grid = torch.arange(degrees.world_size).view(*degrees.by_name().values())
    ranks = grid.movedim(AXES.index("cp"), -1).reshape(-1, degrees.cp)
    group, _ = dist.new_subgroups_by_enumeration(ranks.tolist())
    return DeviceMesh.from_group(group, device.type, mesh_dim_names=("cp",))
