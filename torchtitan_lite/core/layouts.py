"""What both the ranks and the runner need to know about models that are split by hand."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torchtitan_lite.core.records import DeclaredLayout, ModelParallelRecord


def declared_for(name: str, shards: Mapping[str, DeclaredLayout]) -> DeclaredLayout | None:
    """The first entry of a suite's `shards` whose glob matches."""
    return next((layout for glob, layout in shards.items() if fnmatchcase(name, glob)), None)


def without_numbers(name: str) -> str:
    """A glob for the same parameter of every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def earlier_stages(rank: int, layouts: Mapping[int, ModelParallelRecord]) -> list[int]:
    """The ranks before this one in its pipeline, the nearest first. Each waited for the next before its first call."""
    chain = [rank]
    while (layout := layouts.get(chain[-1])) and layout.previous_stage is not None:
        if layout.previous_stage in chain:
            break
        chain.append(layout.previous_stage)
    return chain[1:]
