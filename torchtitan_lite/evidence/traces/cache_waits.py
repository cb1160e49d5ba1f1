"""Adds up the time that ranks waited for a remote compile cache."""

from collections import Counter
from collections.abc import Sequence

from torchtitan_lite.core.records import CacheCallRecord, CacheCountersRecord, CacheWaitRecord
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.evidence.records import JobRecords, RankRecords
from torchtitan_lite.results.model import CacheWait


def summarize_cache_waits(records: Sequence[JobRecords]) -> tuple[list[CacheWait], list[str]]:
    """One entry for each rank, kind of cache and operation, over all of a test's jobs, and warnings."""
    waits: dict[tuple[int, str, str], CacheWait] = {}
    errors: Counter[str] = Counter()
    warnings = []
    for job in records:
        for rank, kinds in job.items():
            calls = list(kinds.written(CacheWaitRecord))
            if len(begun := kinds.written(CacheCallRecord)) > len(calls):
                calls.append(CacheWaitRecord(begun[-1].cache, begun[-1].operation, 0.0, "error", "no answer"))
                warnings.append(
                    f"rank {rank} ended while it waited for the remote cache; that wait's time is not counted"
                )
            for call in calls:
                cache, operation = call.cache, call.operation
                wait = waits.setdefault(
                    (rank, cache, operation), CacheWait(rank=rank, cache=cache, operation=operation)
                )
                wait.count += 1
                wait.seconds += call.seconds
                wait.longest_seconds = max(wait.longest_seconds, call.seconds)
                wait.hits += call.outcome == "hit"
                wait.misses += call.outcome == "miss"
                wait.errors += call.outcome == "error"
            errors.update(call.error for call in calls if call.outcome == "error")
            warnings += _disagreements(rank, kinds)
    if errors:
        failed, total = errors.total(), sum(wait.count for wait in waits.values())
        state = "is dead" if failed == total else "is unreliable"
        ranks = rank_list(wait.rank for wait in waits.values() if wait.errors)
        causes = ", ".join(errors)
        warnings.insert(0, f"the remote cache {state}: {failed} of {total} gets and puts failed on {ranks} ({causes})")
    return [waits[key] for key in sorted(waits)], warnings


def _disagreements(rank: int, kinds: RankRecords) -> list[str]:
    """The probe's timer encloses torch's, and a rank can be descheduled between them, so allow a wide margin."""
    warnings = []
    for record in kinds.written(CacheCountersRecord):
        for operation, counter in record.counters.items():
            waits = [call.seconds for call in kinds.written(CacheWaitRecord) if call.operation == operation]
            count, seconds = counter["total_calls"], counter["total_time_us"] / 1e6
            if count != len(waits) or abs(sum(waits) - seconds) > 0.5 + 0.2 * seconds:
                warnings.append(
                    f"on rank {rank} torch counted {count} remote {operation}s in {seconds:.3f} s, "
                    f"but the probe saw {len(waits)} in {sum(waits):.3f} s"
                )
    return warnings
