"""Slips in a model that is split by hand."""

from collections.abc import Iterator

from torchtitan_lite.checks.base import CheckResult, found, lint
from torchtitan_lite.core.text import name_list
from torchtitan_lite.evidence.layout import found_splits
from torchtitan_lite.evidence.load import Evidence


@lint(in_every_test=False)
def equal_shards(evidence: Evidence) -> Iterator[CheckResult]:
    splits = found_splits(evidence)
    if names := splits.equal_shards if splits else evidence.training.copies.equal_shards:
        what = f"the shards of {name_list(names)} start with the same values on all ranks"
        effect = "units that start alike can stay alike, which wastes the width that the other ranks add"
        yield found(
            what, "draw the whole tensor and keep this rank's part, or seed each rank apart", 1, evidence=[effect]
        )
