"""`checked_gradients`: `replay` and `matches` together found the gradients of every step right."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchtitan_lite.checks.base import CheckResult, not_checked, passed
from torchtitan_lite.results.steps import step_list

NAME = "checked_gradients"


def checked_gradients(steps: Sequence[int], results: Sequence[CheckResult]) -> Iterator[CheckResult]:
    """It reads the other checks' results, so the judge calls it after them."""
    sources = [result for result in results if result.name in ("replay", "matches")]
    if any(source.passed is False for source in sources):
        return
    checked = {step for source in sources for step in source.steps}
    missing = set(steps) - checked
    if steps and not missing:
        result = passed(NAME, "; ".join(f"{step_list(one.steps)} by {one.name}" for one in sources if one.steps))
    elif steps:
        gaps = (f"{one.name}: {one.detail.removeprefix('not checked: ')}" for one in sources if one.passed is None)
        why = "; ".join(gaps) or f"set replay = {len(steps)}"
        result = not_checked(NAME, f"neither replay nor a reference checked {step_list(missing)} ({why})")
    else:
        result = not_checked(NAME, "no optimizer step was seen")
    yield replace(result, is_required=True, steps=tuple(sorted(checked)))
