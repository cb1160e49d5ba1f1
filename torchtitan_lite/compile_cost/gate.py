"""Holds a benchmark's counts against the expected ones, and against each other."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from torchtitan_lite.compile_cost.measuring import Point

MOST_GROWTH = 1.5
"""How many times as much a node may cost in a larger graph."""


def over_expected(points: Sequence[Point], expected: Mapping[int, int], margin: float) -> list[str]:
    return [
        f"size {point.size} counts {point.cost / expected[point.size] - 1:.1%} more than expected, "
        f"beyond the margin of {margin:.1%}"
        for point in points
        if point.size in expected and point.cost > expected[point.size] * (1 + margin)
    ]


def too_steep(points: Sequence[Point]) -> list[str]:
    """Compares what the added nodes cost from one size to the next, so that fixed costs hide nothing."""
    cheapest = points[0].cost / points[0].nodes
    for smaller, larger in pairwise(points):
        if larger.nodes <= smaller.nodes:
            return [f"the graph of size {larger.size} is no larger than that of size {smaller.size}"]
        each = (larger.cost - smaller.cost) / (larger.nodes - smaller.nodes)
        if each > MOST_GROWTH * cheapest:
            return [
                f"the count grows faster than the graph: a node added between sizes {smaller.size} and {larger.size} "
                f"costs {each / cheapest:.1f} times as much as an earlier one, and the limit is {MOST_GROWTH}"
            ]
        cheapest = min(cheapest, each) if each > 0 else cheapest
    return []
