"""Says why a job failed and which ranks are at fault, from the files that the job left."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.live import COMPILE, LAUNCH, TEARDOWN, LiveFolder
from torchtitan_lite.core.outcome import JobOutcome
from torchtitan_lite.core.text import name_list, rank_list
from torchtitan_lite.evidence.diagnosis.crashes import ALLOW_WRITE, explain_crash, with_refusal
from torchtitan_lite.evidence.diagnosis.hangs import explain_stall, explain_waits
from torchtitan_lite.evidence.diagnosis.mismatches import collective_mismatch, message_mismatch
from torchtitan_lite.evidence.diagnosis.ranks import NO_CULPRIT, Cause, Rank, read_ranks
from torchtitan_lite.evidence.records import read_job_records
from torchtitan_lite.evidence.skips import SKIP_TOGETHER, first_skip
from torchtitan_lite.results.model import Diagnosis, Finding, LastCollective, StackGroup

_BACKEND_MISMATCH = re.compile(r"gloo::EnforceNotMet|op\.preamble\.length|mismatch between coll")
# At its deadline, a job that has been idle for this long counts as hung rather than slow.
_IDLE_SECONDS = 5.0


class Diagnosed(Diagnosis):
    finding: Finding
    """It is stored with the test's other findings."""


def diagnose(folders: JobFolders, outcome: JobOutcome) -> Diagnosed | None:
    """None for a job that finished or was interrupted."""
    if outcome.finished or outcome.ending == "interrupted":
        return None
    if failure := outcome.failure:
        return _diagnosed(Cause(failure.kind, failure.summary, first_error=failure.output))
    refusal = f"it changed {name_list(outcome.refused_writes)}, which the test's key `writes` does not list"
    if set(outcome.exit_codes) == {0}:
        return _diagnosed(Cause("crash", refusal, fix=ALLOW_WRITE).adding("the originals are intact"))
    if not LiveFolder(folders).path.exists():
        fix = "change nothing in the output folder but {output_dir}"
        return _diagnosed(Cause("crash", "the job deleted the runner's records", fix=fix))
    ranks = read_ranks(folders, len(outcome.exit_codes))
    crashed = any(rank.failed for rank in ranks)
    cause = _explain_failure(folders, ranks) if crashed else _explain_timeout(folders, ranks, outcome)
    if outcome.refused_writes:
        cause = cause.adding(refusal)
    elif outcome.isolation and crashed and "`writes`" not in cause.summary:
        cause = with_refusal(cause, folders, outcome.isolation)
    phase = _main_rank(cause, ranks).phase
    return _diagnosed(
        cause,
        phase="start-up" if phase == LAUNCH else phase,
        stacks=_group_stacks([rank for rank in ranks if not rank.lost_a_peer]),
        collectives=[last for rank in ranks for last in _last_collectives(rank, ranks)],
    )


def _diagnosed(cause: Cause, **more: Any) -> Diagnosed:
    culprits, place = sorted(cause.culprits), cause.at.place if cause.at else None
    finding = Finding(what=cause.summary, ranks=culprits, place=place, evidence=list(cause.evidence), fix=cause.fix)
    return Diagnosed(
        kind=cause.kind,
        summary=cause.summary,
        culprit_ranks=culprits,
        first_error=cause.first_error,
        finding=finding,
        **more,
    )


def _explain_timeout(folders: JobFolders, ranks: list[Rank], outcome: JobOutcome) -> Cause:
    deadline = f"the deadline of {outcome.timeout:g} s passed"
    if outcome.ending == "deadline" and outcome.idle_seconds < min(_IDLE_SECONDS, outcome.timeout / 2):
        slowest = _slowest(ranks)
        state = "starting" if slowest.phase == LAUNCH else f"running {_when(slowest)}"
        fix = "raise the test's timeout, or give it fewer steps or a smaller model"
        return Cause("deadline", f"{deadline} while the job was still {state}", fix=fix)
    cause = _explain_disagreement(folders, ranks) or explain_stall(ranks)
    stall = f"the job made no progress for {outcome.idle_seconds:.0f} s {_when(_main_rank(cause, ranks))}"
    return cause.adding(f"{stall}, and {deadline}" if outcome.ending == "deadline" else stall)


def _explain_failure(folders: JobFolders, ranks: list[Rank]) -> Cause:
    if failed_alone := [rank for rank in ranks if rank.failed and not rank.lost_a_peer]:
        crash = explain_crash(failed_alone, folders)
        if not _BACKEND_MISMATCH.search(crash.first_error or ""):
            return _with_context(crash, ranks)
        # The backend ends the rank that notices a mismatch, which need not be the rank that caused it.
        cause = collective_mismatch(ranks, read_job_records(folders)) or message_mismatch(ranks)
        if cause is None:
            return replace(crash, kind="mismatch", culprits=[], at=None).adding(NO_CULPRIT)
        return replace(cause, first_error=crash.first_error).adding(crash.summary * ("gloo::" in crash.summary))
    if cause := _explain_disagreement(folders, ranks):
        return cause
    if exited := [rank.rank for rank in ranks if rank.exit_code == 0 and rank.phase != TEARDOWN]:
        summary = f"{rank_list(exited)} exited with code 0 while the other ranks were communicating"
        return Cause("crash", summary, exited, at=ranks[exited[0]])
    crash = explain_crash([rank for rank in ranks if rank.failed], folders)
    return crash if len(ranks) == 1 else replace(crash, kind="crash", culprits=[]).adding(NO_CULPRIT)


def _with_context(crash: Cause, ranks: list[Rank]) -> Cause:
    """How far the rank had come, and whether the others had the error too."""
    steps = _main_rank(crash, ranks).steps_done
    crash = crash.adding(f"it happened after step {steps}" if steps else "it happened before the first step had ended")
    others = [rank for rank in ranks if rank.rank not in crash.culprits]
    if crash.kind == "crash" and steps and others and all(rank.lost_a_peer or not rank.failed for rank in others):
        fix = f"look for what is different on {rank_list(crash.culprits)} at that point, such as its share of the data"
        seen = f"{rank_list(rank.rank for rank in others)} had no error of {'their' if others[1:] else 'its'} own"
        return replace(crash, fix=crash.fix or fix).adding(seen)
    return crash


def _explain_disagreement(folders: JobFolders, ranks: list[Rank]) -> Cause | None:
    records = read_job_records(folders)
    cause = collective_mismatch(ranks, records) or explain_waits(ranks, records)
    # A rank that skipped runs out of data first. A skip does not explain a rank that is stuck in its own code.
    if cause and cause.kind != "hang" and (skip := first_skip(records)):
        later = [f"later, {cause.summary}", *(text for text in cause.evidence if text != NO_CULPRIT)]
        return Cause("mismatch", skip.summary, skip.ranks, fix=SKIP_TOGETHER).adding(skip.evidence, *later)
    return cause


def _slowest(ranks: list[Rank]) -> Rank:
    return min(ranks, key=lambda rank: (not rank.alive, rank.phase != COMPILE, rank.steps_done))


def _main_rank(cause: Cause, ranks: list[Rank]) -> Rank:
    return ranks[cause.culprits[0]] if cause.culprits else _slowest(ranks)


def _when(rank: Rank) -> str:
    if rank.phase == "steps":
        return f"after step {rank.steps_done}"
    return f"in {rank.phase} after step {rank.steps_done}" if rank.steps_done else f"in {rank.phase}"


def _group_stacks(ranks: list[Rank]) -> list[StackGroup]:
    """The smallest group comes first, since the reader looks for the rank that differs."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank in ranks:
        if rank.frames:
            groups.setdefault(tuple(map(str, rank.frames)), []).append(rank.rank)
    ordered = sorted(groups.items(), key=lambda item: len(item[1]))
    return [StackGroup(ranks=numbers, frames=list(frames)) for frames, numbers in ordered]


def _last_collectives(rank: Rank, ranks: list[Rank]) -> Iterator[LastCollective]:
    """For each channel, the first unfinished collective, or else the last one."""
    for channel, count in rank.communication.counts.items():
        history = rank.history(channel)
        # The flight recorder marks a collective that failed as finished. None can finish before every member starts it.
        members = [ranks[member] for member in rank.members(channel)]
        started_by_all = min(
            (
                member.communication.counts.get(channel, 0) if member.communication_is_known else count - 1
                for member in members
                if rank.lost_a_peer
            ),
            default=count,
        )
        numbered = enumerate(history, count - len(history) + 1)
        unfinished = [call for number, call in numbered if not call.finished or number > started_by_all]
        for call in (unfinished or history[-1:])[:1]:
            yield LastCollective(
                rank=rank.rank,
                operation=call.operation,
                sequence=call.sequence,
                group=rank_list(rank.members(channel)),
                sizes=f"{call.elements} {call.dtype}" if call.dtype else "",
                finished=not unfinished,
            )
