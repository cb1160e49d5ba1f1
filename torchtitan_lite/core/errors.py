"""Errors that the user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad usage or input. The command prints the message, with no traceback, and exits 2."""


class DamagedEvidence(Exception):
    """A file that a verdict depends on is missing or cannot be read. The test fails with this message."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suffix for an error message that suggests the closest choices. Empty when none is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold()[:200], by_folded, n=3, cutoff=0.6)
    return f"; did you mean {' or '.join(repr(by_folded[name]) for name in nearest)}?" if nearest else ""
