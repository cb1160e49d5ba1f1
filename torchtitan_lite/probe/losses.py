"""Reads a loss from autograd's graph: which tokens it predicts, and what it is given."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtitan_lite.compat.autograd import node_number, node_outputs, saved_value

Edge = tuple[Any, int]
"""A tensor in the graph: the node that made it, and its position among that node's outputs."""

_KEEPS_VALUES = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Clone", "ToCopy", "Transpose", "T", "Permute", "Unsqueeze", "Squeeze"}
    | {"Slice", "Select", "Alias", "Index"}
)
# Fewer could agree with the input by chance.
_FEWEST_TARGETS, _FEWEST_DISTINCT = 6, 3
# A packed document's last target need not be the token that follows it in the row.
_MOST_TARGETS = 0.75
_LARGEST_SHIFT = 3


def operator_of(node: Any) -> str:
    """Such as "Softmax" for `SoftmaxBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def producers(node: Any, through: Iterable[str] = ()) -> Iterator[Any]:
    """The nodes behind the first input, up to and with the first that changes values and is not in `through`."""
    passes = _KEEPS_VALUES.union(through)
    while node.next_functions and (node := node.next_functions[0][0]) is not None:
        yield node
        if operator_of(node) not in passes:
            return


@dataclass(eq=False)
class Tokens:
    """The ids of one embedding lookup."""

    node: Any
    ids: Tensor


@dataclass(eq=False)
class Prediction:
    """A loss whose targets are the model's own input tokens, shifted along the sequence."""

    scores: Edge
    tokens: Tokens
    is_time_first: bool
    offset: int
    """The target in column `j` is the token in column `j + offset`."""
    shift: int
    """From the position of an output to that of its target. It is 1 for the next token."""
    agrees: Tensor
    """[rows, columns]: the targets that count, and are that token."""
    is_assumed: bool = False
    """The batch's labels equal its tokens, and the model is taken to shift them."""


def embedded_tokens(nodes: Iterable[Any]) -> list[Tokens]:
    found = ((node, saved_value(node, "indices")) for node in nodes if operator_of(node) == "Embedding")
    return [Tokens(node, ids.cpu()) for node, ids in found if ids is not None and ids.ndim in (1, 2)]


def predictions(nodes: Iterable[Any], embedded: list[Tokens]) -> Iterator[Prediction]:
    """At most one for each loss. An encoder may be given the targets too, so the next token and the last lookup win."""
    for node in nodes if embedded else ():
        if (targets := _targets(node)) is not None and (start := _first_position(node)) is not None:
            found = [one for tokens in embedded for one in alignments(node.next_functions[0], targets, tokens, start)]
            yield from sorted(found, key=lambda one: (one.shift != 1, -node_number(one.tokens.node)))[:1]


def _targets(node: Any) -> Tensor | None:
    """Flat, with -1 for those that are ignored."""
    if operator_of(node) in ("NllLoss", "NllLoss2D") and (targets := saved_value(node, "target")) is not None:
        return targets.where(targets != saved_value(node, "ignore_index"), -1).flatten().cpu()
    if operator_of(node) == "Gather" and (targets := saved_value(node, "index")) is not None:
        picks_one_class = (
            targets.ndim > 1 and targets.size(-1) == 1 and saved_value(node, "dim") in (-1, targets.ndim - 1)
        )
        return targets.flatten().cpu() if picks_one_class else None
    return None


def _first_position(loss: Any) -> int | None:
    """Where a slice of the model's outputs starts, as in `logits[:, 1:]`."""
    slices = [node for node in producers(loss, ("LogSoftmax", "Div")) if operator_of(node) == "Slice"]
    starts = [saved_value(node, "start") or 0 for node in slices]
    return sum(starts) if all(start in (0, 1) for start in starts) else None


def alignments(scores: Edge, targets: Tensor, tokens: Tokens, start: int = 0) -> Iterator[Prediction]:
    """`targets` is flat, and negative where it is ignored. The scores begin at the position `start`."""
    for is_time_first in (False, True)[: tokens.ids.ndim]:
        ids = torch.atleast_2d(tokens.ids.T if is_time_first else tokens.ids)
        columns, rest = divmod(len(targets), max(len(ids), 1))
        if rest or not 0 <= ids.size(1) - columns <= _LARGEST_SHIFT:
            continue
        grid = targets.view(columns, len(ids)).T if is_time_first else targets.view(len(ids), columns)
        for offset in range(_LARGEST_SHIFT + 1):
            shifted = torch.nn.functional.pad(ids[:, offset:], (0, offset), value=-1)[:, :columns]
            # Runs of padding agree under any shift.
            repeats = torch.nn.functional.pad(grid[:, 1:] == grid[:, :-1], (1, 0))
            repeats |= (grid == ids[:, :columns]) & (offset > 0)
            counts, agrees = (grid >= 0) & (shifted >= 0) & ~repeats, (grid == shifted) & (grid >= 0)
            telling = grid[agrees & counts]
            is_enough = len(telling) >= _FEWEST_TARGETS and len(telling.unique()) >= _FEWEST_DISTINCT
            if is_enough and len(telling) >= (_MOST_TARGETS if offset else 1) * int(counts.sum()):
                yield Prediction(scores, tokens, is_time_first, offset, offset - start, agrees)


def given_probabilities(nodes: Iterable[Any]) -> Iterator[tuple[str, str]]:
    """Each operator that expects logits or their logarithms, with the one that made probabilities for it."""
    expected = {"LogSoftmax": "Softmax", "Softmax": "Softmax", "NllLoss": "Softmax", "NllLoss2D": "Softmax"}
    expected["BinaryCrossEntropyWithLogits"] = "Sigmoid"
    for node in nodes:
        if (name := operator_of(node)) in expected and (behind := list(producers(node))):
            # A router may normalize a selection of its probabilities again.
            is_selection = name == "Softmax" and any(operator_of(one) in ("Index", "Slice") for one in behind)
            if operator_of(behind[-1]) == expected[name] and not is_selection:
                yield expected[name], name


def broadcasts(nodes: Iterable[Any]) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """Each loss that pairs every output with every target: its operator, the outputs' shape, and the pairs' shape."""
    for node in nodes:
        name = operator_of(node)
        if name in ("MseLoss", "SmoothL1Loss", "HuberLoss"):
            pair = node.next_functions[0][0]
            targets = saved_value(node, "target")
            if operator_of(pair) != "Expand" or targets is None or 0 not in targets.stride():
                continue
        elif name in ("Mean", "Sum") and _shape((node, 0)) == ():
            pair = [node, *producers(node, ("Pow", "Abs", "Neg"))][-1]
            factors = [saved_value(pair, side) for side in ("self", "other")] if operator_of(pair) == "Mul" else []
            is_outer_product = any(f is not None and (f.numel(),) * 2 == _shape((pair, 0)) for f in factors)
            if not is_outer_product and operator_of(pair) != "Sub":
                continue
        else:
            continue
        # A ranking loss pairs outputs with outputs on purpose, and then both sides have a gradient.
        sides = [_shape(edge) for edge in pair.next_functions if edge[0] is not None]
        paired = _shape((pair, 0))
        if not paired or len(paired) < 2 or not paired[-1] == paired[-2] > 1 or len(sides) != 1:
            continue
        if sides[0] in (paired[:-1], (*paired[:-1], 1)) and (len(paired) == 2 or operator_of(pair) == "Expand"):
            yield name if operator_of(pair) == "Expand" else operator_of(pair), sides[0], paired


def _shape(edge: Edge) -> tuple[int, ...] | None:
    outputs = node_outputs(edge[0])
    return outputs[edge[1]][0] if edge[1] < len(outputs) else None
