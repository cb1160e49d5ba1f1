"""Describes the first failure of a job that crashed."""

import re
import signal
from dataclasses import replace

from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.live import end_of_log
from torchtitan_lite.core.text import one_line, rank_list
from torchtitan_lite.evidence.diagnosis.ranks import Cause, Rank

ALLOW_WRITE = "list the path under the test's key `writes` to let the job change it"

_SHRINK = "give the test a smaller model or batch, since the faults that the checks find show at any size"
_TAIL_BYTES = 6000
_OUT_OF_MEMORY = re.compile(
    r"^(\w+\.)*\w*MemoryError|(CUDA|HIP|CUDA error:|Cuda failure .*) ?'?out of memory|can't allocate memory"
    r"|Cannot allocate memory|std::bad_alloc|CUBLAS_STATUS_ALLOC_FAILED"
)
_UNCAUGHT = re.compile(
    r"terminate called after throwing an instance of '(?P<type>.*)'\n(?:.*\n)??.*what\(\): +"
    r"(?:\[enforce fail at [^]]*\] )?(?P<message>.*)"
)
_LOG_NOISE = re.compile(r"torchtitan_lite/(launch|probe)/|^Extension modules:")


def explain_crash(failed: list[Rank], folders: JobFolders) -> Cause:
    """Blames the rank that failed first, and those that failed in the same way."""
    first = min(failed, key=lambda rank: rank.error.time if rank.error else rank.process.exit_time or float("inf"))
    culprits = [rank.rank for rank in failed if _signature(rank) == _signature(first)]
    message = first.error.message if first.error else ""
    if first.error and first.error.type != "SystemExit":
        detail = first.error.traceback
        exception, _, text = message.partition(": ")
        # A line that ends in a colon only introduces the next line.
        headline = re.sub(r":\n\s*", ": ", text.strip()).partition("\n")[0]
        what = f"raised {exception.splitlines()[0]}{first.at}" + (f": {headline[:500]}" if headline else "")
    elif first.exit_code == -signal.SIGABRT and (thrown := _uncaught_exception(folders, first.rank)):
        # One of the backend's threads threw it, so the line at which Python waited says nothing.
        detail = f"{thrown[0]}\n{_log_tail(folders, first.rank).rpartition(thrown[0])[2].strip()}".strip()
        what = f"was aborted by {thrown['type']}: {one_line(thrown['message'], 500)}"
    else:
        detail = _log_tail(folders, first.rank)
        what = _describe_exit(first, detail)
    if first.process.out_of_memory:
        summary = rank_list(culprits, "ran out of memory and was", "ran out of memory and were")
        return Cause("out_of_memory", f"{summary} killed by the system", culprits, detail or None, fix=_SHRINK)
    if _OUT_OF_MEMORY.search(message):
        summary = f"{rank_list(culprits)} ran out of memory: {what}"
        return Cause("out_of_memory", summary, culprits, detail, fix=_SHRINK, at=first)
    summary = rank_list(culprits, what, re.sub("^was ", "were ", what))
    is_daemon = first.progress.ended and first.exit_code == -signal.SIGABRT
    fix = "a daemon thread that is still inside torch does this, so stop and join it" if is_daemon else None
    return Cause("crash", summary, culprits, detail or None, fix=fix, at=first)


def with_refusal(cause: Cause, folders: JobFolders, level: str) -> Cause:
    """Says so if the kernel seems to have refused a native writer or a subprocess."""
    errors = "Read-only file system|Value too large for defined data type"
    errors += "|Permission denied" if level == "landlock" else ""
    text = "\n".join([*(_log_tail(folders, rank) for rank in cause.culprits[:1]), cause.first_error or ""])
    if not (lines := re.findall(f"^.*(?:{errors}|`writes`).*$", text, re.MULTILINE)):
        return cause
    quoted = "" if lines[-1].partition(": ")[2] in cause.summary else f": {one_line(lines[-1], 400)}"
    return replace(cause, fix=ALLOW_WRITE).adding(f"a write was refused{quoted}")


def _uncaught_exception(folders: JobFolders, rank: int) -> re.Match[str] | None:
    """The stacks of all threads follow it in the log, and may be long."""
    return _UNCAUGHT.search(end_of_log(folders, rank, 20 * _TAIL_BYTES).decode("utf-8", "replace"))


def _signature(rank: Rank) -> object:
    return (rank.error.type, rank.location) if rank.error else rank.exit_code


def _describe_exit(rank: Rank, log: str) -> str:
    code = rank.exit_code
    if code is not None and code < 0:
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        if rank.progress.ended:
            return f"was killed by {name} after its program had ended"
        return f"was killed by {name}{rank.at}"
    last_line = log.strip().rpartition("\n")[2][:300]
    how = "crashed" if code is None else f"exited with code {code}"
    return f"{how}{rank.at}" + (f", after printing: {last_line}" if last_line else "")


def _log_tail(folders: JobFolders, rank: int) -> str:
    lines = end_of_log(folders, rank, _TAIL_BYTES).decode("utf-8", "replace").splitlines()
    return "\n".join(line for line in lines if not _LOG_NOISE.search(line)).strip()
