"""The search for a smallest failing case. It knows nothing of how a case is run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

Override = tuple[str, ...]


@dataclass(frozen=True)
class Case:
    overrides: tuple[Override, ...]
    ngpu: int


def shrink(case: Case, fails: Callable[[Case], bool]) -> Iterator[Case]:
    """Ever smaller cases that fail. The last one loses its failure with any one override less, or with fewer ranks."""
    fails = cache(fails)
    while smaller := next(filter(fails, _smaller(case)), None):
        yield (case := smaller)


def _smaller(case: Case) -> Iterator[Case]:
    """Fewer ranks come first, since they make every later try cheaper; then long stretches of overrides, then short."""
    for ngpu in _fewer_ranks(case.ngpu):
        yield replace(case, ngpu=ngpu)
    overrides = case.overrides
    size = len(overrides)
    while size:
        for start in range(0, len(overrides), size):
            yield replace(case, overrides=overrides[:start] + overrides[start + size :])
        size //= 2


def _fewer_ranks(ngpu: int) -> list[int]:
    """Every count up to 4, and above that the divisors, which keep a mesh whole."""
    return [count for count in range(1, ngpu) if count <= 4 or ngpu % count == 0]
