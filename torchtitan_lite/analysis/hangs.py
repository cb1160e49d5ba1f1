"""Finds the rank that the others wait for, or the cycle in which they wait for each other."""

from torchtitan_lite.analysis.evidence import RankEvidence
from torchtitan_lite.analysis.mismatches import drift
from torchtitan_lite.analysis.records import JobRecords
from torchtitan_lite.analysis.sentences import UNDECIDED, Finding, at, whereabouts
from torchtitan_lite.analysis.waits import Wait, find_waits, is_blocked, shortest_cycle
from torchtitan_lite.core.text import rank_list


def explain_waits(ranks: list[RankEvidence], records: JobRecords) -> Finding | None:
    waits = find_waits(ranks)
    if stopped := [rank for rank in ranks if rank.stopped]:
        return _absent(stopped, waits)
    if not waits:
        return None
    awaited = _awaited(ranks, waits)
    if not awaited:
        waits = [wait for wait in waits if is_blocked(ranks[wait.waiter])]
        awaited = _awaited(ranks, waits)
    left = [rank for rank in awaited if rank.ended or rank.phase == "teardown"]
    if awaited and not left:
        return _absent(awaited, waits)
    if drifted := drift(records, {wait.channel for wait in waits if wait.channel}):
        stuck = [wait.waiter for wait in waits if wait.operation == waits[0].operation]
        ending = f"{rank_list(stuck, 'was', 'were')} left waiting in {waits[0].operation}{at(ranks[stuck[0]])}"
        return Finding("mismatch", f"{drifted.summary}; {ending}", drifted.culprits)
    if left:
        return _left_too_soon(left, ranks, waits)
    if cycle := shortest_cycle(waits):
        told = "; ".join(
            f"rank {wait.waiter} waits for rank {wait.peer} in {wait.operation}"
            + (f" ({place})" if (place := ranks[wait.waiter].place) else "")
            for wait in cycle
        )
        return Finding("deadlock", f"deadlock: {told}", sorted(wait.waiter for wait in cycle))
    return None


def explain_standstill(ranks: list[RankEvidence]) -> Finding:
    """Nobody waits for anybody, as far as can be seen."""
    stuck = [rank for rank in ranks if rank.alive]
    done = [rank.rank for rank in ranks if not rank.alive]
    if not done and len(ranks) > 1:
        return Finding("hang", f"{whereabouts(stuck)}; {UNDECIDED}")
    culprits = [rank.rank for rank in stuck]
    others = f"; {rank_list(done, 'has', 'have')} finished" if done else ""
    return Finding("hang", f"{rank_list(culprits, 'does', 'do')} not finish; {whereabouts(stuck)}{others}", culprits)


def _awaited(ranks: list[RankEvidence], waits: list[Wait]) -> list[RankEvidence]:
    """Those at the end of a chain of waits."""
    ends = {wait.peer for wait in waits} - {wait.waiter for wait in waits}
    return [ranks[end] for end in sorted(ends) if not ranks[end].is_victim]


def _absent(absent: list[RankEvidence], waits: list[Wait]) -> Finding:
    culprits = [rank.rank for rank in absent]
    direct = [wait for wait in waits if wait.peer in culprits]
    if not direct:
        return Finding("hang", f"{rank_list(culprits, 'does', 'do')} not go on; {whereabouts(absent)}", culprits)
    needs = direct[0].needs
    late = {wait.peer for wait in direct if wait.needs == needs}
    there = {wait.waiter for wait in direct if wait.needs == needs}
    gone = all(not rank.alive for rank in absent)
    verbs = ("was left waiting", "were left waiting") if gone else ("waits", "wait")
    where = "there" if direct[0].operation == needs else "for it"
    summary = f"{rank_list(late)} never reached {needs}; {whereabouts(absent)}; {rank_list(there, *verbs)} {where}"
    return Finding("crash" if gone else "hang", summary, culprits)


def _left_too_soon(left: list[RankEvidence], ranks: list[RankEvidence], waits: list[Wait]) -> Finding:
    """Either those who left owed an operation, or those who stayed made one too many."""
    numbers = {rank.rank for rank in left}
    direct = [wait for wait in waits if wait.peer in numbers]
    first = direct[0]
    waiter = ranks[first.waiter]
    cut_short = all(rank.progress.get("exit_frames") or rank.phase != "teardown" for rank in left)
    behind = all(rank.steps_done < waiter.steps_done for rank in left)
    group = waiter.members(first.channel) if first.channel else [first.waiter, first.peer]
    gone = numbers.intersection(group)
    in_training = waiter.is_in("backward", "forward", "init_process_group", "new_group")
    if 2 * len(gone) < len(group) or (2 * len(gone) == len(group) and cut_short) or behind or in_training:
        return _absent(left, waits)
    stayed = sorted({wait.waiter for wait in direct if wait.operation == first.operation})
    summary = f"{rank_list(stayed)} called {first.operation}{at(waiter)}, but {rank_list(gone)} finished without it"
    if 2 * len(gone) > len(group):
        return Finding("mismatch", summary, stayed)
    return Finding("mismatch", f"{summary}; {UNDECIDED}")
