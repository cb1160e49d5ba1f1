"""`checked_gradients`: `replay` and `matches` together found the gradients of every step right."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchtitan_lite.checks.base import CheckResult, not_checked, passed
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.results.steps import step_list

NAME = "checked_gradients"


def checked_gradients(evidence: Evidence, results: Sequence[CheckResult]) -> Iterator[CheckResult]:
    """It reads the other checks' results, so it runs after them."""
    sources = [result for result in results if result.name in ("replay", "matches") and result.kind == "check"]
    if any(source.passed is False for source in sources):
        return
    # A factor on every gradient may be a fault, such as a sum over the ranks in place of a mean.
    steps, conclusive = evidence.step_numbers, [source for source in sources if source.gradient_factor is None]
    checked = {step for source in conclusive for step in source.steps if step not in source.edits}
    # Replay does not see all that a reference does, so it cannot excuse a difference from one.
    differs = [one.divergence.step for one in sources if one.name == "matches" and one.divergence]
    checked = {step for step in checked if step < min(differs, default=math.inf)}
    missing = set(steps) - checked
    if steps and not missing:
        result = passed(NAME, "; ".join(f"{step_list(one.steps)} by {one.name}" for one in conclusive if one.steps))
    elif steps:
        gaps = [f"{one.name}: {one.detail.removeprefix('not checked: ')}" for one in sources if one.passed is None]
        gaps += [f"replay cannot judge the factor {one.gradient_factor:.4g}" for one in sources if one.gradient_factor]
        lines = sorted({line for one in sources for step, line in one.edits.items() if step in missing})
        gaps += [f"replay cannot judge the edit at {line}" for line in lines]
        why = "; ".join(gaps) or f"set replay = {len(steps)}"
        result = not_checked(NAME, f"neither replay nor a reference checked {step_list(missing)} ({why})")
    else:
        result = not_checked(NAME, evidence.why_unknown or "no optimizer step was seen")
    is_required = {NAME, "all"}.isdisjoint(evidence.manifest.allow_unchecked)
    yield replace(result, is_required=is_required, steps=tuple(sorted(checked)))
