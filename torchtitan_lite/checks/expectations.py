"""The keys of `expect` that require a feature, so that a flag which silently does nothing fails."""

from collections.abc import Iterator

from torchtitan_lite.checks.base import CheckResult, check
from torchtitan_lite.core.text import plural
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.observed import observe
from torchtitan_lite.results.model import Observed

_KEYS = ("data_parallel", "shards", "compiled", "recomputed", "precision", "accumulation")


@check(applies=lambda test: bool(_expected(test)), required=True)
def expectations(evidence: Evidence) -> Iterator[CheckResult]:
    observed = observe(evidence)
    for key, value in _expected(evidence).items():
        seen, text = _seen(observed)[key] if observed else (None, "the test took no step")
        shown = f'"{value}"' if isinstance(value, str) else str(value).lower()
        detail = f"{text}, as expected" if seen == value else f"{text}, but expect.{key} is {shown}"
        yield CheckResult(key, seen == value, detail, is_secondary=True)


def _expected(evidence: Evidence) -> dict[str, object]:
    return {key: value for key in _KEYS if (value := getattr(evidence.manifest.expect, key)) is not None}


def _seen(observed: Observed) -> dict[str, tuple[object, str]]:
    return {
        "data_parallel": (observed.data_parallel, f"the data-parallel wrapper is {observed.data_parallel}"),
        "shards": (observed.shards, f"parameters have up to {plural(observed.shards, 'shard')}"),
        "compiled": (observed.compiled_graphs > 0, f"it compiled {plural(observed.compiled_graphs, 'graph')}"),
        "recomputed": (
            observed.recomputed_modules > 0,
            f"it recomputed {plural(observed.recomputed_modules, 'module')}",
        ),
        "precision": (observed.precision, f"the coarsest precision is {observed.precision}"),
        "accumulation": (observed.accumulation, f"the number of backward passes in a step is {observed.accumulation}"),
    }
