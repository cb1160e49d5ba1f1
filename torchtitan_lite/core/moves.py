"""Where a job on another revision finds each path. Ranks import this module, so it uses the standard library only."""

import os
import re
from collections.abc import Sequence

Moves = Sequence[Sequence[str]]
"""Pairs of a path and what stands in for it. The first is the working tree and the revision's copy of it.

The longest path that fits counts, so a path that is paired with itself stays.
"""


def moved_path(path: str, moves: Moves) -> str:
    """It also follows links, since a working tree may have several names."""
    real = os.path.realpath(path)
    for name in (real if ".." in path.split(os.sep) else os.path.abspath(path), real):
        for source, target in sorted(moves, key=lambda move: -len(move[0])):
            if (name + os.sep).startswith(source + os.sep):
                return path if source == target else target + name.removeprefix(source)
    return path


def moved_text(text: str, moves: Moves) -> str:
    """For an argument or a variable, which may hold several absolute paths."""
    targets = {move[0]: move[1] for move in sorted(moves, key=lambda move: -len(move[0]))}
    sources = "|".join(map(re.escape, targets))
    return re.sub(rf"(?<![\w.}}-])({sources})(?![\w.-])", lambda match: targets[match[0]], text) if moves else text
