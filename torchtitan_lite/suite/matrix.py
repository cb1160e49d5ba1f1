"""Expanding an entry's axes into tests."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations, product

from torchtitan_lite.errors import UsageError, did_you_mean
from torchtitan_lite.suite.entries import Entry
from torchtitan_lite.suite.limits import MAX_MATRIX_TESTS, MAX_PAIRWISE_PAIRS
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.suite.names import check_name
from torchtitan_lite.suite.pairwise import Exclusion, Row, is_excluded, pairwise_rows
from torchtitan_lite.suite.validation import fits
from torchtitan_lite.suite.words import group_options, is_option, split_words

RANKS_AXIS = "ngpu"


@dataclass(frozen=True)
class Choice:
    label: str
    written: str
    words: tuple[str, ...] = ()
    ngpu: int | None = None


Axes = Mapping[str, list[Choice]]


def expand_matrix(base: TestDefinition, entry: Entry) -> list[TestDefinition]:
    axes = {name: _choices(name, values) for name, values in (entry.matrix or {}).items()}
    exclusions = [_exclusion(table, axes) for table in entry.matrix_exclude or []]
    sizes = [len(choices) for choices in axes.values()]
    if entry.matrix_cover == "pairwise" and len(sizes) > 2:
        pairs = sum(first * second for first, second in combinations(sizes, 2))
        if pairs > MAX_PAIRWISE_PAIRS:
            raise UsageError(f"the matrix has {pairs:,} pairs of choices, over the limit of {MAX_PAIRWISE_PAIRS:,}")
        rows = pairwise_rows(sizes, exclusions, lambda row: fits(_combination(base, axes, row)))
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
    words = tuple(word for choice in chosen.values() for word in choice.words)
    parts = (axis if choice.label == axis else f"{axis}_{choice.label}" for axis, choice in chosen.items())
    return replace(
        base,
        name="-".join([base.name, *parts]),
        runs=tuple(run + words for run in base.runs),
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
            replace(choice, label=_label(choice.words, with_options=True))
            if uses[choice.label] > 1 and choice.words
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
    words = split_words([value])
    return Choice(_label(words, with_options=False), value.strip(), words)


def _label(words: tuple[str, ...], with_options: bool) -> str:
    """`--checkpoint.mode full` is `full`, or `mode_full` with options; a bare `--training.compile` is `compile`."""
    parts: list[str] = []
    for first, *values in group_options(words):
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
