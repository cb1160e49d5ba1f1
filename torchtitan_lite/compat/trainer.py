"""Private torch APIs that the built-in trainer needs: fake ranks, memory tracking, Adam, ring attention, pipelines."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import PipelineStage, schedules
from torch.distributed.tensor import DTensor


def join_fake_process_group(rank: int, world_size: int) -> None:
    """A world whose collectives return at once and move no data."""
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=fake_store())


def fake_store() -> dist.Store:
    from torch.testing._internal.distributed.fake_pg import FakeStore  # The import also registers the backend.

    return FakeStore()


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


def outside_fake_mode() -> Any:
    """New tensors are real in here, as a device mesh needs. Operators on fake tensors still give fake ones."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def fsdp_memory_tracker(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    class WholeModelTracker(FSDPMemTracker):
        def _update_peak_stats(self, peak_state: Any) -> None:
            """Leaves out each module's own peak, for which torch walks all modules after every operator."""
            modules, self.memory_tracking = self.memory_tracking, type(self.memory_tracking)()
            super()._update_peak_stats(peak_state)
            self.memory_tracking = modules

    return WholeModelTracker(model, optimizer)


def update_local_shards(optimizer: torch.optim.Adam) -> None:
    """Gives Adam's elementwise arithmetic plain tensors. Its parameters and its state stay DTensors."""
    gather = optimizer._init_group

    def gather_shards(group: dict[str, Any], parameters: list[Any], gradients: list[Any], *state: list[Any]) -> Any:
        has_complex = gather(group, parameters, gradients, *state)
        pairs = zip(parameters, gradients, strict=True)
        if all(isinstance(gradient, DTensor) and gradient.placements == p.placements for p, gradient in pairs):
            for tensors in (parameters, gradients, *state):
                tensors[:] = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
        return has_complex

    vars(optimizer)["_init_group"] = gather_shards


def record_cuda_allocations(max_entries: int) -> None:
    torch.cuda.memory._record_memory_history(max_entries=max_entries)


def dump_cuda_allocations(path: Path) -> None:
    torch.cuda.memory._dump_snapshot(str(path))


def allow_repeated_compiled_backward() -> None:
    """Keep a compiled backward pass from overwriting its saved activations, so that it can run twice."""
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False


_POSITION_DIM = 2


def _ring() -> Any:
    from torch.distributed.tensor.experimental._context_parallel import _attention

    _attention.set_rotate_method("alltoall")
    _attention._cp_options.enable_load_balance = False  # Each rank holds one contiguous range of positions.
    return _attention


def ring_attention_forward(
    group: ProcessGroup, kernel: Callable[..., Any], *query_key_value: Tensor
) -> tuple[Tensor, ...]:
    """The causal attention's output and logsumexp."""
    return _ring()._templated_ring_attention(group, _POSITION_DIM, kernel, *query_key_value, is_causal=True)


def ring_attention_backward(
    group: ProcessGroup, kernel: Callable[..., Any], grad: Tensor, *saved: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of query, key and value. `saved` is those three, then what the forward pass returned."""
    return _ring()._templated_ring_attention_backward(group, _POSITION_DIM, kernel, grad, "grad_out", *saved, True)


class Stage(PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """In a V schedule torch 2.11 also sends to a stage on the same rank, which gloo cannot do."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]


def schedule_from_rows(rows: Iterable[Iterable[object]], *args: Any, **kwargs: Any) -> Any:
    """A row is a rank's compute actions, such as `2F0`. torch adds the sends, receives and FSDP actions."""
    schedule = schedules._PipelineScheduleRuntime(*args, **kwargs)
    order = {rank: [schedules._Action.from_str(str(action)) for action in row] for rank, row in enumerate(rows)}
    schedule.pipeline_order = order
    schedule._prepare_schedule_with_comms(order)
    return schedule
