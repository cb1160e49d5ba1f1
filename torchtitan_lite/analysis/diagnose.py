"""Says why a job failed, from the files that its ranks left."""

from torchtitan_lite.analysis.evidence import RankEvidence
from torchtitan_lite.folders import JobFolders
from torchtitan_lite.results.diagnosis import Diagnosis


def diagnose(
    folders: JobFolders, ranks: list[RankEvidence], stalled_for: float | None = None, deadline: float | None = None
) -> Diagnosis:
    for rank in sorted((rank for rank in ranks if rank.failed), key=lambda rank: rank.is_victim):
        summary = f"rank {rank.rank} failed: {rank.error.get('message', rank.exit_code)}"
        return Diagnosis(kind="crash", summary=summary, first_error=rank.error.get("traceback"))
    return Diagnosis(kind="deadline" if deadline else "hang", summary="the job did not finish")
