"""Warns of a graph that is compiled again in every run, although the compile cache is warm."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchtitan_lite.results.model import TestResult
from torchtitan_lite.runner.inputs import digest

_FOLDER = "titan_test_misses"
_OTHER_KEY = "unless you changed the compiler's options, its key varies; compare the keys in two runs' compile traces"


def repeated_misses(test: TestResult, setup: str, cache: Path) -> Iterator[str]:
    """An empty file in the cache marks each graph that missed. `setup` is a digest of all else that decides its key."""
    ranks = test.compile.ranks if test.compile else []
    for frame in ranks[0].frames if ranks else []:
        if frame.is_cached is None or frame.error or not frame.graph:
            continue
        marker = cache / _FOLDER / digest(setup, frame.compile_id, frame.graph)
        with suppress(OSError):
            if frame.is_cached:
                marker.unlink(missing_ok=True)
            elif marker.exists():
                where = f"{frame.name} ({frame.source})" if frame.source else frame.name
                missed = f"{test.name} missed the compile cache for {where}, in this run as in the last"
                yield f"{missed}: {frame.cache_bypass or _OTHER_KEY}"
            else:
                marker.parent.mkdir(exist_ok=True)
                marker.touch()
