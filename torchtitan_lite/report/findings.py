"""Lays out a test's findings as labelled fields. Every report prints these, each in its own markup."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchtitan_lite.core.text import rank_list, with_paths
from torchtitan_lite.report import wording
from torchtitan_lite.report.explanations import explanation
from torchtitan_lite.results.model import Finding, Place, Stage, TestResult

Field = tuple[str, str]
"""A label and its text. A list, such as the evidence, is one field for each item."""

_STAGES: dict[Stage | None, str] = {
    "samples": "the samples",
    "draws": "the random draws",
    "forward": "the forward pass",
    "loss": "the loss",
    "reduction": "the reduction",
    "clipping": "clipping",
    "update": "the update",
}


def problems_of(test: TestResult) -> list[Finding]:
    """The cause of the test's status, and its other failures or, if it is inconclusive, its other gaps."""
    stored = [one for one in test.findings if one.level != "warning"]
    found = [one for one in stored if one.level == stored[0].level] or _from_checks(test)
    cause = wording.cause(test)
    if found and cause != found[0].reason:  # As under `xfail`, the status has more to say than its finding.
        found[0] = found[0].model_copy(update={"what": cause})
    return found


def _from_checks(test: TestResult) -> list[Finding]:
    """For a result of an earlier release, or one that the runner gave without judging the test."""
    if not (cause := wording.cause(test)):
        return []
    failed = [check for check in test.checks if check.passed is False]
    own = next((check.name for check in failed if check.detail and check.detail in cause), "")
    where = test.divergence.model_dump(include={"step", "stage", "module"}) if test.divergence else {}
    others = (check for check in failed if not check.detail or check.detail not in cause)
    return [
        Finding(what=cause, check=own, ranks=test.culprit_ranks, **where),
        *(Finding(what=check.detail or f"the check {check.name} failed", check=check.name) for check in others),
    ]


def lints_of(test: TestResult) -> list[Finding]:
    """One for each of `test.lints`, whether it fails the test or only warns."""
    stored = {(one.lint, one.text): one for one in test.findings}
    return [
        stored.get((lint.id, lint.detail))
        or Finding(what=lint.detail, level="warning", check=f"lint:{lint.id}", step=lint.step)
        for lint in test.lints
    ]


def fields(finding: Finding, out: Path | None = None) -> Iterator[Field]:
    """All but `what`. With the output folder `out`, paths can be opened from the current directory."""
    if place := where(finding, out):
        yield "where", place
    yield from (("evidence", openable(text, out)) for text in finding.evidence)
    if finding.fix:
        yield "fix", finding.fix
    if explanation(finding.check):
        yield "more", wording.explain_command(finding.lint or finding.check)


def failure_fields(test: TestResult, out: Path | None = None) -> Iterator[Field]:
    """Other checks mostly repeat the cause, and get one line. A lint finds a fault of its own."""
    problems = problems_of(test)
    for index, finding in enumerate(problems):
        if any(finding.what == earlier.what for earlier in problems[:index]):
            continue
        is_whole = not index or finding.lint or finding.level == "unchecked"
        yield "also" if index else "cause", openable(finding.what if is_whole else finding.reason, out)
        if is_whole:
            yield from fields(finding, out)
    if advice := wording.how_to_accept(test):
        yield "accept", advice


def as_lines(labelled: Iterator[Field]) -> list[str]:
    return [f"{label}: {text}" for label, text in labelled]


def where(finding: Finding, out: Path | None = None) -> str:
    """Such as "step 2 in the forward pass, rank 1, module `0` (Linear), train.py:12 (Net.forward)"."""
    stage = f" in {_STAGES[finding.stage]}" if finding.stage in _STAGES and not finding.lint else ""
    kind = f" ({finding.module_class})" if finding.module_class else ""
    parts = [
        finding.step is not None and f"step {finding.step}{stage}",
        finding.ranks and rank_list(finding.ranks),
        finding.module and f"module `{finding.module}`{kind}",
        finding.place and _line(finding.place, out),
    ]
    return ", ".join(str(part) for part in parts if part)


def _line(place: Place, out: Path | None) -> str:
    file = place.file if out is None else from_here(place.path)
    return f"{file}:{place.line}" + (f" ({place.role})" if place.role else "")


def from_here(path: str | Path) -> str:
    """The short form of a path below the current directory."""
    try:
        relative = os.path.relpath(path)
    except (OSError, ValueError):
        return str(path)
    return str(path) if re.match(r"\.\.(/|$)", relative) else relative


def openable(text: str, out: Path | None) -> str:
    return text if out is None else with_paths(text, from_here(out))
