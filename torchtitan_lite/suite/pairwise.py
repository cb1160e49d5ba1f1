"""Few rows in which every pair of choices from two axes occurs. Axes and choices are indices."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, combinations, product

from torchtitan_lite.errors import UsageError

Row = tuple[int, ...]
Exclusion = Mapping[int, int]
_Pair = tuple[tuple[int, int], tuple[int, int]]

# Each try validates a job config. A matrix with no more rows than this around a pair is searched in full.
_TRIES_PER_PAIR = 256
_MAX_DEAD_ENDS = 100_000


def is_excluded(chosen: Mapping[int, int], exclusions: Sequence[Exclusion]) -> bool:
    return any(exclusion.items() <= chosen.items() for exclusion in exclusions)


def pairwise_rows(sizes: Sequence[int], exclusions: Sequence[Exclusion], fits: Callable[[Row], bool]) -> list[Row]:
    """A row that does not fit covers nothing. One is kept for a pair that no fitting row was found for, to show why."""
    fits = cache(fits)
    search = _Search(sizes, exclusions)
    rows: set[Row] = set()
    shown: set[_Pair] = set()
    for pair in sorted(search.uncovered):
        if pair not in search.uncovered:
            continue
        candidates = search.candidates(dict(pair))
        if (best := next(candidates, None)) is None:
            continue
        if (row := next(filter(fits, chain([best], candidates)), None)) is not None:
            search.uncovered.difference_update(_pairs(row))
            rows.add(row)
        elif pair not in shown:
            shown.update(_pairs(best))
            rows.add(best)
    return sorted(rows)


def _pairs(row: Row) -> Iterator[_Pair]:
    return combinations(enumerate(row), 2)


class _Search:
    def __init__(self, sizes: Sequence[int], exclusions: Sequence[Exclusion]) -> None:
        self._sizes = sizes
        self._exclusions = exclusions
        self._dead_ends = 0
        self._random = random.Random(0)
        cells = [[(axis, choice) for choice in range(size)] for axis, size in enumerate(sizes)]
        self.uncovered: set[_Pair] = {pair for one, other in combinations(cells, 2) for pair in product(one, other)}

    def candidates(self, chosen: dict[int, int]) -> Iterator[Row]:
        """Rows around the chosen cells, those that cover most first."""
        for tries, row in enumerate(self._completions(chosen, self._gain), 1):
            yield row
            if tries == _TRIES_PER_PAIR:
                # Backtracking has varied only the last axes so far. `random()` is the same in every Python.
                for _ in range(_TRIES_PER_PAIR):
                    yield next(self._completions(chosen, lambda *_: self._random.random()))
                return

    def _gain(self, chosen: dict[int, int], cell: tuple[int, int]) -> float:
        """The new pairs that the cell gives, counting an axis that is still open by its share of them."""
        gain = 0.0
        for axis, size in enumerate(self._sizes):
            if axis != cell[0]:
                others = [(axis, choice) for choice in ([chosen[axis]] if axis in chosen else range(size))]
                gain += sum((min(cell, other), max(cell, other)) in self.uncovered for other in others) / len(others)
        return gain

    def _completions(
        self, chosen: dict[int, int], score: Callable[[dict[int, int], tuple[int, int]], float]
    ) -> Iterator[Row]:
        if is_excluded(chosen, self._exclusions):
            self._dead_ends += 1
            if self._dead_ends > _MAX_DEAD_ENDS:
                raise UsageError("'matrix_exclude' is too tangled for a pairwise cover; split the matrix")
            return
        axis = next((axis for axis in range(len(self._sizes)) if axis not in chosen), None)
        if axis is None:
            yield tuple(choice for _, choice in sorted(chosen.items()))
            return
        for choice in sorted(range(self._sizes[axis]), key=lambda choice: -score(chosen, (axis, choice))):
            yield from self._completions({**chosen, axis: choice}, score)
