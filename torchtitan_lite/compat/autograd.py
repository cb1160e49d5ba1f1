"""Private torch APIs for reading autograd's graph, and the runs of its engine."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from torchtitan_lite.compat.tensors import holds_no_values, local_tensor


class EngineRun(NamedTuple):
    roots: list[tuple[Any, torch.Tensor | None]]
    keeps_graph: bool
    inputs: list[Any]
    accumulates: bool
    """False for `torch.autograd.grad`, which returns the gradients."""

    @staticmethod
    def of(
        tensors: Any,
        grad_tensors: Any = None,
        keep_graph: bool = False,
        create_graph: bool = False,
        inputs: Any = None,
        allow_unreachable: bool = True,
        accumulate_grad: bool | None = None,
        **_options_of_later_torch: Any,
    ) -> "EngineRun":
        """From the arguments of the engine's `run_backward`. A pipeline stage gives None for an output it released."""
        roots = _as_list(tensors)
        pairs = zip(roots, _as_list(grad_tensors) or [None] * len(roots), strict=False)
        starts = [(root, gradient) for root, gradient in pairs if node_of(root) or getattr(root, "requires_grad", None)]
        accumulates = not inputs if accumulate_grad is None else accumulate_grad
        return EngineRun(starts, bool(keep_graph or create_graph), _as_list(inputs), accumulates)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor | GradientEdge):  # An edge is a named tuple.
        return [value]
    return [] if value is None else list(value)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node() -> Any:
    return torch._C._current_autograd_node()


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread creates, in order."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return node._sequence_nr()


def node_of(root: Any) -> Any:
    """None for a leaf, and for anything but a tensor or a gradient edge."""
    return root.node if isinstance(root, GradientEdge) else getattr(root, "grad_fn", None)


def device_of(root: torch.Tensor | GradientEdge) -> torch.device:
    return (root.node._input_metadata[root.output_nr] if isinstance(root, GradientEdge) else root).device


def leaf_of(node: Any) -> torch.Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def node_outputs(node: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each tensor that an autograd node's forward returned."""
    try:
        return [(tuple(meta.shape), meta.dtype) for meta in node._input_metadata]
    except RuntimeError:
        return []  # A nested tensor has no single shape, and an output that needs no gradient has no dtype.


def saved_value(node: Any, name: str) -> Any:
    """What the node saved for its backward pass. None if reading it would run a hook, as recomputation is."""
    if (raw := getattr(node, f"_raw_saved_{name}", None)) is not None and raw.unpack_hook is not None:
        return None
    try:
        value = getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # It was freed or overwritten, which the script's own backward pass reports.
        return None
    if isinstance(value, torch.Tensor):
        return None if holds_no_values(value) or value.is_nested else local_tensor(value).detach()
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def autograd_nodes(roots: Iterable[Any]) -> Iterator[Any]:
    """Each node of the graph that leads to the roots, once, in an order that depends only on the graph."""
    pending, seen = list(map(node_of, roots)), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending.extend(following for following, _ in node.next_functions)


def implied_gradient(edge: GradientEdge) -> torch.Tensor:
    """What autograd starts from when a scalar's edge is given no gradient."""
    scalar = edge.node._input_metadata[edge.output_nr]
    return torch.ones(scalar.shape, dtype=scalar.dtype, device=scalar.device)
