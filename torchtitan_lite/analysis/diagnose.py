"""Says why a job failed, from the files that its ranks left."""

import re
from dataclasses import replace

from torchtitan_lite.analysis.crashes import earliest_first, explain_crash, first_causes, log_tail
from torchtitan_lite.analysis.evidence import RankEvidence
from torchtitan_lite.analysis.hangs import explain_standstill, explain_waits
from torchtitan_lite.analysis.mismatches import collective_mismatch, message_mismatch
from torchtitan_lite.analysis.records import read_job_records
from torchtitan_lite.analysis.sentences import UNDECIDED, Finding, when
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.results.model import Diagnosis, LastCollective, StackGroup

_FROM_THE_BACKEND = re.compile(r"gloo::EnforceNotMet|op\.preamble\.length|mismatch between coll")
# At its deadline a job that has stood still for this long is treated as hung, and not as slow.
_STANDSTILL_SECONDS = 5.0


def diagnose(folders: JobFolders, ranks: list[RankEvidence], idle: float, deadline: float | None = None) -> Diagnosis:
    """`idle` is the time for which the job had made no progress, and `deadline` the limit that it passed, if so."""
    if any(rank.failed for rank in ranks):
        finding = _explain_failure(folders, ranks)
    elif deadline is not None and idle < min(_STANDSTILL_SECONDS, deadline / 2):
        slowest = _slowest(ranks)
        state = "starting" if slowest.phase == "launch" else f"at work {when(slowest.phase, slowest.steps_done)}"
        finding = Finding("deadline", f"the deadline of {deadline:g} s passed while the job was still {state}")
    else:
        finding = _explain_disagreement(folders, ranks) or explain_standstill(ranks)
        subject = _subject(finding, ranks)
        passed = "" if deadline is None else f", and the deadline of {deadline:g} s passed"
        stall = f"no progress for {idle:.0f} s {when(subject.phase, subject.steps_done)}{passed}"
        finding = replace(finding, summary=f"{finding.summary} ({stall})")
    phase = _subject(finding, ranks).phase
    return Diagnosis(
        kind=finding.kind,
        summary=finding.summary,
        culprit_ranks=sorted(finding.culprits),
        phase="start-up" if phase == "launch" else phase,
        first_error=finding.first_error,
        stacks=_group_stacks([rank for rank in ranks if not rank.is_victim]),
        collectives=[last for rank in ranks for last in _last_collectives(rank)],
    )


def _explain_disagreement(folders: JobFolders, ranks: list[RankEvidence]) -> Finding | None:
    records = read_job_records(folders)
    return collective_mismatch(ranks, records) or explain_waits(ranks, records)


def _explain_failure(folders: JobFolders, ranks: list[RankEvidence]) -> Finding:
    causes = first_causes(ranks)
    if causes:
        crash = explain_crash(causes, folders)
        if not _FROM_THE_BACKEND.search(causes[0].error.get("traceback") or log_tail(folders, causes[0].rank)):
            return crash
        # The backend ends whichever rank notices the trouble, and that need not be the one that made it.
        records = read_job_records(folders)
        found = collective_mismatch(ranks, records) or message_mismatch(ranks)
        return replace(found or Finding("mismatch", f"{crash.summary}; {UNDECIDED}"), first_error=crash.first_error)
    if found := _explain_disagreement(folders, ranks):
        return found
    victims = earliest_first([rank for rank in ranks if rank.failed])
    crash = explain_crash(victims, folders)
    quitters = [rank.rank for rank in ranks if rank.exit_code == 0 and rank.phase != "teardown"]
    if quitters:
        return Finding("crash", f"{rank_list(quitters)} exited with code 0 while the others still needed it", quitters)
    if len(ranks) == 1:
        return crash
    return Finding("crash", f"{crash.summary}; {UNDECIDED}", [], crash.first_error)


def _slowest(ranks: list[RankEvidence]) -> RankEvidence:
    return min(ranks, key=lambda rank: (not rank.alive, rank.phase != "compile", rank.steps_done))


def _subject(finding: Finding, ranks: list[RankEvidence]) -> RankEvidence:
    return ranks[finding.culprits[0]] if finding.culprits else _slowest(ranks)


def _group_stacks(ranks: list[RankEvidence]) -> list[StackGroup]:
    """The smallest group comes first, since the odd one out is what the reader looks for."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank in ranks:
        if frames := rank.frames:
            groups.setdefault(tuple(map(str, frames)), []).append(rank.rank)
    ordered = sorted(groups.items(), key=lambda item: len(item[1]))
    return [StackGroup(ranks=numbers, frames=list(frames)) for frames, numbers in ordered]


def _last_collectives(rank: RankEvidence) -> list[LastCollective]:
    found = []
    for channel in rank.counts or {}:
        history = rank.history(channel)
        for call in ([call for call in history if not call["finished"]] or history[-1:])[:1]:
            found.append(
                LastCollective(
                    rank=rank.rank,
                    operation=call["operation"],
                    sequence=call["sequence"],
                    group=rank_list(rank.members(channel)),
                    sizes=f"{call['elements']} {call['dtype']}" if call["dtype"] else "",
                    finished=call["finished"],
                )
            )
    return found
