"""FSDP2, HSDP and classic DDP."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from torchtitan_lite.trainer.options import Training
from torchtitan_lite.trainer.parallel.world import World


def shard(module: nn.Module, training: Training, world: World, reshard_after_forward: bool) -> None:
    precision = MixedPrecisionPolicy(
        param_dtype=getattr(torch, training.mixed_precision_param),
        reduce_dtype=getattr(torch, training.mixed_precision_reduce),
        cast_forward_inputs=False,  # The rotary table stays float32.
    )
    offload = CPUOffloadPolicy(pin_memory=world.device.type == "cuda") if training.enable_cpu_offload else None
    fully_shard(
        module,
        mesh=world.fsdp_mesh,
        reshard_after_forward=reshard_after_forward,
        mp_policy=precision,
        offload_policy=offload or OffloadPolicy(),
    )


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
