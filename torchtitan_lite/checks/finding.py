"""What a check gives back."""

from dataclasses import dataclass

from torchtitan_lite.results.model import Check, Comparison, Divergence


@dataclass(frozen=True)
class Finding:
    check: Check
    divergence: Divergence | None = None
    comparison: Comparison | None = None


def passed(name: str, detail: str) -> Finding:
    return Finding(Check(name=name, passed=True, detail=detail))


def failed(name: str, detail: str, divergence: Divergence | None = None) -> Finding:
    return Finding(Check(name=name, passed=False, detail=detail), divergence)


def not_checked(name: str, why: str) -> Finding:
    return Finding(Check(name=name, passed=None, detail=f"not checked: {why}"))
