"""torch's ring attention, which passes keys and values from rank to rank around any attention kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

_POSITION_DIM = 2


def _ring() -> Any:
    from torch.distributed.tensor.experimental._context_parallel import _attention

    _attention.set_rotate_method("alltoall")
    _attention._cp_options.enable_load_balance = False  # Each rank holds one unbroken run of positions.
    return _attention


def forward(group: ProcessGroup, kernel: Callable[..., Any], *query_key_value: Tensor) -> tuple[Tensor, ...]:
    """The causal attention's output and logsumexp."""
    return _ring()._templated_ring_attention(group, _POSITION_DIM, kernel, *query_key_value, is_causal=True)


def backward(group: ProcessGroup, kernel: Callable[..., Any], grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    """The gradients of query, key and value. `saved` is those three, then what `forward` returned."""
    return _ring()._templated_ring_attention_backward(group, _POSITION_DIM, kernel, grad, "grad_out", *saved, True)
