"""Finds where a rank skipped a batch or an update that the others took. The job fails only much later."""

from dataclasses import dataclass
from statistics import mode

from torchtitan_lite.core.records import ForwardRecord
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.evidence.records import JobRecords

SKIP_TOGETHER = "let all ranks skip together: all-reduce the condition before acting on it"


@dataclass(frozen=True)
class Skip:
    ranks: list[int]
    step: int
    """From 1 in the job."""
    summary: str
    evidence: str


def first_skip(records: JobRecords) -> Skip | None:
    """The first step for which some ranks needed more model calls or batches than usual, and the others did not."""
    forwards = {rank: {r.step: r for r in own.written(ForwardRecord)} for rank, own in records.items()}
    forwards = {rank: by_step for rank, by_step in forwards.items() if by_step}
    calls = {rank: {step: r.calls for step, r in own.items()} for rank, own in forwards.items()}
    batches = {rank: {step: r.batches for step, r in own.items()} for rank, own in forwards.items()}
    skips = (_first_excess(calls, "model calls"), _first_excess(batches, "batches"))
    return min(filter(None, skips), key=lambda skip: skip.step, default=None)


def _first_excess(counts: dict[int, dict[int, int]], noun: str) -> Skip | None:
    # Pipeline stages make different numbers of calls, so each rank is compared with its own usual count.
    usual = {rank: mode(sorted(by_step.values())) for rank, by_step in counts.items()}
    for step in sorted(set.intersection(*map(set, counts.values()))) if counts else ():
        excess = {rank: by_step[step] - usual[rank] for rank, by_step in counts.items()}
        floor = max(min(excess.values()), 0)
        # Before the first step, one rank often looks at a batch to log it.
        if (ranks := [rank for rank in counts if excess[rank] > floor]) and (step > 1 or noun != "batches"):
            other = min(excess, key=excess.__getitem__)
            evidence = f"{rank_list(ranks)} took {counts[ranks[0]][step]} {noun} for that update"
            summary = f"{rank_list(ranks)} first skipped an update at step {step}"
            return Skip(ranks, step, summary, f"{evidence}, and rank {other} took {counts[other][step]}")
    return None
