"""Private torch APIs that the built-in trainer needs for memory figures and for compiled pipelines."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def join_fake_process_group(rank: int, world_size: int) -> None:
    """A world whose collectives return at once and move no data."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


def fsdp_memory_tracker(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    return FSDPMemTracker(model, optimizer)


def record_cuda_allocations(max_entries: int) -> None:
    torch.cuda.memory._record_memory_history(max_entries=max_entries)


def dump_cuda_allocations(path: Path) -> None:
    torch.cuda.memory._dump_snapshot(str(path))


def allow_repeated_compiled_backward() -> None:
    """Keep a compiled backward pass from overwriting its saved activations, so that it can run twice."""
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False
