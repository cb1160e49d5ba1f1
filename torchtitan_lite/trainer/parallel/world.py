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
        meshes = [mesh for mesh in (self.pp_mesh, self.fsdp_mesh, self.cp_mesh, self.tp_mesh) if mesh is not None]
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
    fsdp = needs_fsdp(config, degrees)
    sizes = {"pp": degrees.pp, "dp_replicate": degrees.dp_replicate, shard: degrees.dp_shard * degrees.cp}
    sizes = {name: size for name, size in {**sizes, "tp": degrees.tp}.items() if size > 1 or (fsdp and name == shard)}
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)) if sizes else None

    def submesh(*names: str) -> DeviceMesh | None:
        present = tuple(name for name in names if name in sizes)
        return mesh[present] if mesh is not None and present else None

    return World(
        degrees,
        dist.get_rank(),
        device,
        pp_mesh=submesh("pp"),
        fsdp_mesh=submesh("dp_replicate", shard) if fsdp else None,
        cp_mesh=_context_mesh(degrees, device) if degrees.cp > 1 else None,
        tp_mesh=submesh("tp"),
    )


def _context_mesh(degrees: Degrees, device: torch.device) -> DeviceMesh:
    grid = torch.arange(degrees.world_size).view(*degrees.by_name().values())
    ranks = grid.movedim(AXES.index("cp"), -1).reshape(-1, degrees.cp)
    group, _ = dist.new_subgroups_by_enumeration(ranks.tolist())
    return DeviceMesh.from_group(group, device.type, mesh_dim_names=("cp",))
