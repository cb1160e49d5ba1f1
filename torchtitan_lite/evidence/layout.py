"""How a script splits its model by hand, as its one-rank reference found."""

from contextlib import suppress

from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import SplitsRecord
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.one_rank import Taped, feeds
from torchtitan_lite.evidence.pairing import with_splits
from torchtitan_lite.evidence.training import Training


def found_splits(test: Evidence) -> SplitsRecord | None:
    """None unless a one-rank job has run, and has found a place for every parameter of the ranks."""
    if test.manifest.reference_args is None or not test.training.steps or len(test.jobs[0].ranks) == 1:
        return None
    with suppress(MissingEvidence):
        for variant in feeds(test, "one_rank"):
            with suppress(MissingEvidence):
                if (splits := Taped.of(test, variant).training.splits) and not splits.unplaced:
                    return splits
    return None


def training_as_split(test: Evidence) -> Training:
    """Its copies are those that the suite's `replicas` names, that one rank found, or that the ranks' records show."""
    splits = found_splits(test) if test.manifest.replicas is True else None
    return (
        with_splits(test.training, splits) if splits and (splits.parts or test.training.copies.parts) else test.training
    )
