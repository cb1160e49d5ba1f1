"""Finds a crash's first cause."""

import re
import signal

from torchtitan_lite.analysis.evidence import RankEvidence, end_of_log
from torchtitan_lite.analysis.sentences import Finding, at
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.text import rank_list

_TAIL_BYTES = 6000
_OUT_OF_MEMORY = re.compile(
    r"^(\w+\.)*\w*MemoryError|(CUDA|HIP|CUDA error:|Cuda failure .*) ?'?out of memory|can't allocate memory"
    r"|Cannot allocate memory|std::bad_alloc|CUBLAS_STATUS_ALLOC_FAILED"
)


def first_causes(ranks: list[RankEvidence]) -> list[RankEvidence]:
    """The ranks that failed by themselves, earliest first."""
    return earliest_first([rank for rank in ranks if rank.failed and not rank.is_victim])


def earliest_first(ranks: list[RankEvidence]) -> list[RankEvidence]:
    return sorted(ranks, key=lambda rank: rank.error.get("time") or rank.process.get("time") or float("inf"))


def explain_crash(causes: list[RankEvidence], folders: JobFolders) -> Finding:
    first = causes[0]
    alike = [rank.rank for rank in causes if _way(rank) == _way(first)]
    message = first.error.get("message", "")
    if first.error and first.error["type"] != "SystemExit":
        detail = first.error["traceback"]
        exception, _, text = message.partition(": ")
        # A line that ends in a colon only announces the next.
        headline = re.sub(r":\n\s*", ": ", text.strip()).partition("\n")[0]
        reason = f": {headline[:500]}" if headline else ""
        what = f"raised {exception.splitlines()[0]}{at(first)}{reason}"
    else:
        detail = log_tail(folders, first.rank)
        what = _how_it_exited(first, detail)
    if first.process.get("out_of_memory"):
        summary = (
            f"{rank_list(alike)} ran out of memory and {'was' if len(alike) == 1 else 'were'} killed by the system"
        )
        return Finding("out_of_memory", summary, alike, detail or None)
    if _OUT_OF_MEMORY.search(message):
        return Finding("out_of_memory", f"{rank_list(alike)} ran out of memory: {what}", alike, detail)
    return Finding(
        "crash",
        rank_list(alike, what, what.replace("was ", "were ", 1) if not first.error else what),
        alike,
        detail or None,
    )


def _way(rank: RankEvidence) -> object:
    return (rank.error["type"], rank.place) if rank.error else rank.exit_code


def _how_it_exited(rank: RankEvidence, log: str) -> str:
    code = rank.exit_code
    if code is not None and code < 0:
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"was killed by {name}{at(rank)}"
    last_line = log.strip().rpartition("\n")[2][:300]
    how = "crashed" if code is None else f"exited with code {code}"
    return f"{how}{at(rank)}" + (f"; its last line was: {last_line}" if last_line else "")


def log_tail(folders: JobFolders, rank: int) -> str:
    lines = end_of_log(folders, rank, _TAIL_BYTES).decode("utf-8", "replace").splitlines()
    noise = re.compile(r"torchtitan_lite/(launch|probe)/|^Extension modules:")
    return "\n".join(line for line in lines if not noise.search(line)).strip()
