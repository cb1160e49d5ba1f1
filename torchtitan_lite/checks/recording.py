"""Says what the probe could not record, so that missing evidence is never a silent pass."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torchtitan_lite.checks.base import CheckResult, check, not_checked, warning
from torchtitan_lite.core.records import BuffersRecord, GapReason, NotRecordedRecord, StateRecord, StepRecord
from torchtitan_lite.core.text import name_list, rank_list
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.step_tables import unreduced_gradients

REASONS: dict[GapReason, str] = {
    "error": "torchtitan-lite's probe failed with {}",
    "cuda_graph": "the probe cannot read what a replayed graph does",
    "unknown_backend": "the probe cannot count the collectives of the backend {}",
    "later_workers": "only the first workers that train are recorded",
    "no_values": "it has no values",
    "hidden_values": "it is a {}, which hides its values",
    "freed": "its storage was freed",
    "nested": "it is a nested tensor",
    "large_sparse": "it is sparse, and too large to make dense",
    "wrong_size": "it stores another number of values than its shape has ({})",
    "packed": "torch cannot convert its dtype, {}",
    "fsdp1_with_tensor_parallel": "it is sharded by both FSDP1 and tensor parallelism",
}
_COMPARED_KINDS = frozenset(record.kind for record in (StepRecord, BuffersRecord, StateRecord))


@check(required=True, reads_training=False)
def recording(evidence: Evidence) -> Iterator[CheckResult]:
    """Only an error of the probe makes any test inconclusive. A comparison needs every value, and says so itself."""
    subjects: dict[str, dict[str, None]] = defaultdict(dict)
    for _, gap in _gaps(evidence):
        subjects[_explain(gap)][gap.subject] = None
    notes = [f"{name_list(list(names))}: {reason}" for reason, names in subjects.items()]
    notes += filter(None, [_unreduced(evidence)])
    steps = evidence.training.steps
    if lagging := next((step for step in steps if step.tables.lagging_ranks), None):
        ranks = rank_list(lagging.tables.lagging_ranks)
        notes.append(
            f"the replicas on {ranks} from step {lagging.number} on: join() leaves the optimizer state of a rank "
            "that ran out of data behind"
        )
    if notes:
        has_failed = any(gap.error_traceback for _, gap in _gaps(evidence))
        yield replace(not_checked("recording", notes[0], evidence=notes[1:]), is_allowed=not has_failed)


def unread_values(evidence: Evidence) -> str | None:
    """What is missing from the steps' values. Gradients that an optimizer reduces still show in its updates."""
    gaps = (gap for _, gap in _gaps(evidence) if not gap.kinds or _COMPARED_KINDS.intersection(gap.kinds))
    return next((f"{gap.subject} was not recorded: {_explain(gap)}" for gap in gaps), None)


def _explain(gap: NotRecordedRecord) -> str:
    return REASONS[gap.reason].format(gap.detail)


def _unreduced(evidence: Evidence) -> str | None:
    names = sorted({name for step in evidence.training.steps for name in unreduced_gradients(step.tables)})
    return (
        f"the gradients of {name_list(names)}: the optimizer reduces them out of the probe's sight" if names else None
    )


@warning
def recording_warnings(evidence: Evidence) -> Iterator[str]:
    first_errors = {gap.subject: (rank, gap) for rank, gap in reversed(list(_gaps(evidence))) if gap.error_traceback}
    for rank, gap in first_errors.values():
        yield (
            f"torchtitan-lite's probe failed at step {gap.step} ({gap.subject}): {gap.detail}. The script is not at "
            f"fault; please report this with the traceback in the log of rank {rank}"
        )


def _gaps(evidence: Evidence) -> Iterator[tuple[int, NotRecordedRecord]]:
    for job in evidence.jobs:
        for rank, records in job.ranks.items():
            yield from ((rank, gap) for gap in records.written(NotRecordedRecord))
