"""FSDP2, HSDP and classic DDP."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from torchtitan_lite.compat.trainer import outside_fake_mode
from torchtitan_lite.trainer.options import Training


def shard(module: nn.Module, training: Training, mesh: DeviceMesh, reshard_after_forward: bool) -> None:
    precision = MixedPrecisionPolicy(
        param_dtype=getattr(torch, training.mixed_precision_param),
        reduce_dtype=getattr(torch, training.mixed_precision_reduce),
        cast_forward_inputs=False,  # The rotary table stays float32.
    )
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if training.enable_cpu_offload else None

    def placement(parameter: nn.Parameter) -> Shard:
        # There can be fewer experts than ranks, so their width is split. FSDP can do that only evenly.
        return Shard(1 if parameter.dim() == 3 and parameter.size(1) % mesh.shape[-1] == 0 else 0)

    with outside_fake_mode():  # For memory estimates: FSDP builds a mesh for tensor-parallel weights.
        fully_shard(
            module,
            mesh=mesh,
            shard_placement_fn=placement,
            reshard_after_forward=reshard_after_forward,
            mp_policy=precision,
            offload_policy=offload or OffloadPolicy(),
        )


def reshard(model: nn.Module) -> None:
    """Frees gathered weights that no backward pass will free."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def replicate(model: nn.Module) -> nn.Module:
    # Without find_unused_parameters DDP reorders its buckets after a job's first step, so a resumed job would add
    # its gradients in another order than an uninterrupted one.
    return DistributedDataParallel(model, init_sync=False, find_unused_parameters=True)


@contextmanager
def gradient_sync(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Replicas all-reduce only in a step's last pass. Shards reduce-scatter in every pass, to save memory."""
    if isinstance(model, DistributedDataParallel) and not enabled:
        with model.no_sync():
            yield
        return
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(enabled)
    yield
