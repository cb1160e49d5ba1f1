"""`checked_gradients`: `replay` and `matches` together found the gradients of every step right."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchtitan_lite.checks.base import CheckResult, not_checked, passed
from torchtitan_lite.core.text import name_list
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.results.model import Finding
from torchtitan_lite.results.steps import step_list

NAME = "checked_gradients"

_SOURCES = {"replay": "replay", "matches": "the comparison with a reference"}


def checked_gradients(evidence: Evidence, results: Sequence[CheckResult]) -> Iterator[CheckResult]:
    """It reads the other checks' results, so it runs after them."""
    sources = [result for result in results if result.name in _SOURCES and result.kind == "check"]
    if any(source.passed is False for source in sources):
        return
    # A factor on every gradient may be a fault, such as a sum over the ranks in place of a mean.
    steps, conclusive = evidence.step_numbers, [source for source in sources if source.gradient_factor is None]
    conclusive = [] if any(source.disputes_reference for source in sources) else conclusive
    checked = {step for source in conclusive for step in source.steps if step not in source.edits}
    # Replay does not see all that a reference does, so it cannot excuse a difference from one.
    differs = [one.divergence.step for one in sources if one.name == "matches" and one.divergence]
    checked = {step for step in checked if step < min(differs, default=math.inf)}
    missing = set(steps) - checked
    if steps and not missing:
        result = passed(
            NAME, ", and ".join(f"{step_list(one.steps)} by {_SOURCES[one.name]}" for one in conclusive if one.steps)
        )
    elif steps:
        result = not_checked(NAME, _why_missing(sources, missing, len(steps)))
    else:
        result = not_checked(NAME, evidence.why_unknown or "no optimizer step was seen")
    is_required = {NAME, "all"}.isdisjoint(evidence.manifest.allow_unchecked)
    yield replace(result, is_required=is_required, steps=tuple(sorted(checked)))


def _why_missing(sources: Sequence[CheckResult], missing: set[int], steps: int) -> Finding:
    unmade = {_SOURCES[one.name]: one.as_finding for one in sources if one.passed is None}
    seen = [f"{name} was not possible: {why.what}" for name, why in unmade.items()]
    seen += [text for why in unmade.values() for text in why.evidence]
    factors = (one.gradient_factor for one in sources if one.gradient_factor)
    doubts = [f"the factor {factor:.4g} on every gradient" for factor in factors]
    doubts += sorted({line for one in sources for step, line in one.edits.items() if step in missing})
    what = (
        f"{step_list(missing)} {'were' if len(missing) > 1 else 'was'} neither replayed nor compared with a reference"
    )
    if doubts:
        what = f"in {step_list(missing)}, only a comparison with a reference can judge {name_list(doubts)}"
    fixes = [why.fix for why in unmade.values() if why.fix]
    if not any(one.name == "replay" and (one.passed is None or missing <= set(one.steps)) for one in sources):
        fixes.append(f"set replay = {steps}")
    return Finding(what=what, evidence=seen, fix=", or ".join(fixes) or None)
