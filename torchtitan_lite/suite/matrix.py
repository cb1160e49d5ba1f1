"""Expands an entry's matrix into tests: every combination, or enough to cover each pair of choices."""

import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, combinations, product

from torchtitan_lite.core.arguments import group_options, is_option, split_args
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.suite.entries import Entry
from torchtitan_lite.suite.model import MAX_MATRIX_TESTS, MAX_PAIRWISE_PAIRS, TestDefinition
from torchtitan_lite.suite.names import check_name
from torchtitan_lite.suite.validation import ValidateForTrainer, fits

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
                raise UsageError("'matrix_exclude' has too many exclusions for a pairwise cover; split the matrix")
            return
        axis = next((axis for axis in range(len(self._sizes)) if axis not in chosen), None)
        if axis is None:
            yield tuple(choice for _, choice in sorted(chosen.items()))
            return
        for choice in sorted(range(self._sizes[axis]), key=lambda choice: -score(chosen, (axis, choice))):
            yield from self._completions({**chosen, axis: choice}, score)


RANKS_AXIS = "ngpu"


@dataclass(frozen=True)
class Choice:
    label: str
    written: str
    args: tuple[str, ...] = ()
    ngpu: int | None = None


Axes = Mapping[str, list[Choice]]


def expand_matrix(base: TestDefinition, entry: Entry, validate: ValidateForTrainer) -> list[TestDefinition]:
    axes = {name: _choices(name, values) for name, values in (entry.matrix or {}).items()}
    exclusions = [_exclusion(table, axes) for table in entry.matrix_exclude or []]
    sizes = [len(choices) for choices in axes.values()]
    if entry.matrix_cover == "pairwise" and len(sizes) > 2:
        pairs = sum(first * second for first, second in combinations(sizes, 2))
        if pairs > MAX_PAIRWISE_PAIRS:
            raise UsageError(f"the matrix has {pairs:,} pairs of choices, over the limit of {MAX_PAIRWISE_PAIRS:,}")
        rows = pairwise_rows(sizes, exclusions, lambda row: fits(_combination(base, axes, row), validate))
    elif (count := math.prod(sizes)) > MAX_MATRIX_TESTS:
        raise UsageError(
            f"the matrix has {count:,} combinations, over the limit of {MAX_MATRIX_TESTS:,}; "
            'matrix_cover = "pairwise" needs far fewer'
        )
    else:
        rows = [row for row in product(*map(range, sizes)) if not is_excluded(dict(enumerate(row)), exclusions)]
    if not rows:
        raise UsageError("'matrix_exclude' leaves no combination")
    tests = [_combination(base, axes, row) for row in rows]
    for test in tests:
        try:
            check_name(test.name)
        except UsageError as error:
            raise UsageError(f"the matrix gives the name {test.name!r}, but {error}") from None
    return tests


def _combination(base: TestDefinition, axes: Axes, row: Row) -> TestDefinition:
    chosen = {axis: choices[index] for (axis, choices), index in zip(axes.items(), row, strict=True)}
    args = tuple(arg for choice in chosen.values() for arg in choice.args)
    parts = (axis if choice.label == axis else f"{axis}_{choice.label}" for axis, choice in chosen.items())
    return replace(
        base,
        name="-".join([base.name, *parts]),
        runs=tuple(run + args for run in base.runs),
        ngpu=next((choice.ngpu for choice in chosen.values() if choice.ngpu), base.ngpu),
        matrix=base.name,
    )


def _choices(axis: str, values: list[str | int] | dict[str, str | int]) -> list[Choice]:
    written = list(values.values()) if isinstance(values, dict) else values
    if len(written) > MAX_MATRIX_TESTS:
        raise UsageError(f"matrix axis {axis!r} has more than the limit of {MAX_MATRIX_TESTS:,} choices")
    choices = [_choice(axis, value) for value in written]
    if isinstance(values, dict):
        choices = [replace(choice, label=label) for choice, label in zip(choices, values, strict=True)]
    else:
        uses = Counter(choice.label for choice in choices)
        choices = [
            replace(choice, label=_label(choice.args, with_options=True))
            if uses[choice.label] > 1 and choice.args
            else choice
            for choice in choices
        ]
    [(label, count)] = Counter(choice.label for choice in choices).most_common(1)
    if count > 1:
        raise UsageError(
            f"matrix axis {axis!r} has two choices labelled {label!r}; "
            f'drop one, or label them yourself: {axis} = {{ first = "...", second = "..." }}'
        )
    return choices


def _choice(axis: str, value: str | int) -> Choice:
    if isinstance(value, int) != (axis == RANKS_AXIS):
        kind = "numbers of ranks" if axis == RANKS_AXIS else 'override strings, such as "--option 2"'
        raise UsageError(f"matrix axis {axis!r} takes {kind}")
    if isinstance(value, int):
        return Choice(str(value), str(value), ngpu=value)
    args = split_args([value])
    return Choice(_label(args, with_options=False), value.strip(), args)


def _label(args: tuple[str, ...], with_options: bool) -> str:
    """`--checkpoint.mode full` is `full`, or `mode_full` with options; a bare `--training.compile` is `compile`."""
    parts: list[str] = []
    for first, *values in group_options(args):
        option, equals, attached = first.partition("=")
        values = [attached] if equals else values
        if with_options or not values:
            parts.append(option.rpartition(".")[2].lstrip("-") if is_option(option) else option)
        parts += values
    return re.sub(r"[^\w.+-]+", "_", "_".join(parts)).strip("_") or "off"


def _exclusion(table: Mapping[str, str], axes: Axes) -> Exclusion:
    if not table:
        raise UsageError("'matrix_exclude' has an empty table, which would leave out everything")
    exclusion = {}
    for axis, wanted in table.items():
        if axis not in axes:
            raise UsageError(f"'matrix_exclude' names the unknown axis {axis!r}{did_you_mean(axis, axes)}")
        for index, choice in enumerate(axes[axis]):
            if wanted.strip() in (choice.label, choice.written):
                exclusion[list(axes).index(axis)] = index
                break
        else:
            labels = ", ".join(choice.label for choice in axes[axis][:20])
            raise UsageError(f"'matrix_exclude': axis {axis!r} has no choice {wanted!r}; its labels are {labels}")
    return exclusion
