"""Errors that the user can fix."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad usage or input. The command prints the message, with no traceback, and exits 2."""


class DoesNotFit(UsageError):
    """Each setting is valid alone, but the degrees do not fit the ranks or the combination is refused."""


class DamagedEvidence(Exception):
    """A file that a verdict depends on is missing or cannot be read. The test fails with this message."""


class MissingEvidence(Exception):
    """Raised inside a check, which is then reported as not checked."""

    def __init__(self, why: str, fix: str | None = None) -> None:
        super().__init__(why)
        self.fix = fix


def describe_own_error(verb: str, error: Exception) -> str:
    """A test's cause, when the runner itself failed to `verb` the test."""
    if isinstance(error, OSError):
        return f"the runner could not {verb} it: {error}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"the runner could not {verb} it: {type(error).__name__}: {error} ({place.filename}:{place.lineno})"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suffix for an error message that suggests the closest choices. Empty when none is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold()[:200], by_folded, n=3, cutoff=0.6)
    return f"; did you mean {' or '.join(repr(by_folded[name]) for name in nearest)}?" if nearest else ""
