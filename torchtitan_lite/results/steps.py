"""Sets of step numbers, as results.json stores them and as messages show them."""

from collections.abc import Iterable

from torchtitan_lite.core.text import name_list

_MOST_RANGES_LISTED = 6


def step_ranges(steps: Iterable[int]) -> list[tuple[int, int]]:
    """The first and the last of each run of consecutive steps."""
    numbers = set(steps)
    firsts, lasts = (sorted(step for step in numbers if step + side not in numbers) for side in (-1, 1))
    return list(zip(firsts, lasts, strict=True))


def step_list(steps: Iterable[int]) -> str:
    """Such as "step 2" or "steps 1 to 3 and 7"."""
    numbers = set(steps)
    ranges = step_ranges(numbers)
    names = [f"{first} to {last}" if last > first else str(first) for first, last in ranges[:_MOST_RANGES_LISTED]]
    if rest := sum(last - first + 1 for first, last in ranges[_MOST_RANGES_LISTED:]):
        names.append(f"{rest:,} more")
    return f"step{'s' * (len(numbers) > 1)} {name_list(names, len(names))}"
