"""All that the probe's instruments saw of one test, apart from its numerics."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchtitan_lite.analysis.records import JobRecords
from torchtitan_lite.analysis.traces.cache_waits import summarize_cache_waits
from torchtitan_lite.analysis.traces.compile import summarize_compile
from torchtitan_lite.analysis.traces.profile import summarize_profiles
from torchtitan_lite.core.records import MemoryRecord, ProfileRecord
from torchtitan_lite.results.model import CacheWait, CompileSummary, ProfileSummary


@dataclass(frozen=True)
class Observations:
    compile: CompileSummary | None
    cache_waits: list[CacheWait]
    profile: ProfileSummary | None
    peak_memory_mb: float | None
    warnings: list[str]


def observe(test_dir: Path, records: Sequence[JobRecords]) -> Observations:
    """`records` has one entry for each of the test's runs. A damaged trace gives a warning, never an error."""
    compiled = summarize_compile(test_dir)
    waits, warnings = summarize_cache_waits(records)
    profile = summarize_profiles(test_dir)
    for summary in (compiled, profile):
        warnings += summary.warnings if summary else []
    if profile is None and any(kinds.all(ProfileRecord) for job in records for kinds in job.values()):
        warnings.append("no profile was taken: it needs a second optimizer step, and no profiler of the script's own")
    return Observations(compiled, waits, profile, peak_memory_mb(records), warnings)


def peak_memory_mb(records: Sequence[JobRecords]) -> float | None:
    peaks = [sample.peak_bytes for job in records for kinds in job.values() for sample in kinds.all(MemoryRecord)]
    return round(max(peaks) / 1e6, 3) if peaks else None
