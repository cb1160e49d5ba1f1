"""Finds the rank that the others wait for, or the cycle in which they wait for each other."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchtitan_lite.core.live import ANY_PEER, TEARDOWN
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.evidence.diagnosis.mismatches import count_mismatch
from torchtitan_lite.evidence.diagnosis.ranks import (
    NO_CULPRIT,
    SAME_COLLECTIVES,
    Cause,
    Rank,
    describe_group,
    describe_states,
)
from torchtitan_lite.evidence.records import JobRecords

_GROUP_CONSTRUCTORS = ("init_process_group", "new_group")
_BLOCKING_FILE = re.compile(r"torch/(distributed/|autograd/|cuda/|futures/|nn/parallel/|_ops\.py|_tensor\.py)|inductor")
_WHY_STUCK = "find what that line waits for or loops on; if it is only slow, raise the test's stall_timeout"


@dataclass(frozen=True)
class Wait:
    waiter: int
    peer: int
    operation: str
    """What the waiter is in, such as `send #3 to rank 1`."""
    counterpart: str
    """What the peer has not reached, such as `recv #3 from rank 0`."""
    channel: str | None = None


def explain_waits(ranks: list[Rank], records: JobRecords) -> Cause | None:
    waits = _find_waits(ranks)
    if stopped := [rank for rank in ranks if rank.process.stopped]:
        return _blame_absent(stopped, ranks, waits)
    if not waits:
        return None
    awaited = _awaited(ranks, waits)
    if not awaited:
        waits = [wait for wait in waits if _is_blocked(ranks[wait.waiter])]
        awaited = _awaited(ranks, waits)
    finished = [rank for rank in awaited if rank.ended or rank.phase == TEARDOWN]
    if awaited and not finished:
        return _blame_absent(awaited, ranks, waits)
    if earlier := count_mismatch(records, {wait.channel for wait in waits if wait.channel}):
        stuck = [wait.waiter for wait in waits if wait.operation == waits[0].operation]
        result = f"{rank_list(stuck, 'was', 'were')} left waiting in {waits[0].operation}{ranks[stuck[0]].at}"
        return earlier.adding(result)
    if finished:
        return _explain_early_finish(finished, ranks, waits)
    if cycle := _shortest_cycle(waits):
        links = [
            f"rank {one.waiter} waits for rank {one.peer} in {one.operation}{ranks[one.waiter].at}" for one in cycle
        ]
        culprits = sorted(wait.waiter for wait in cycle)
        fix = "order the ranks' sends, receives and collectives so that each meets its counterpart"
        summary = f"{rank_list(culprits)} are in a deadlock, each waiting for another"
        return Cause("deadlock", summary, culprits, fix=fix, at=ranks[culprits[0]]).adding(*links)
    return None


def explain_stall(ranks: list[Rank]) -> Cause:
    """For a hang in which no rank is known to wait for another."""
    stuck = [rank for rank in ranks if rank.alive]
    done = [rank.rank for rank in ranks if not rank.alive]
    if not done and len(ranks) > 1:
        return Cause("hang", describe_states(stuck), fix=_WHY_STUCK, at=next(iter(stuck), None)).adding(NO_CULPRIT)
    culprits = [rank.rank for rank in stuck]
    summary = f"{rank_list(culprits, 'does', 'do')} not finish: {describe_states(stuck)}"
    others = f"{rank_list(done, 'has', 'have')} finished" if done else None
    return Cause("hang", summary, culprits, fix=_WHY_STUCK, at=next(iter(stuck), None)).adding(others)


def _awaited(ranks: list[Rank], waits: list[Wait]) -> list[Rank]:
    """The ranks at the end of a chain of waits."""
    ends = {wait.peer for wait in waits} - {wait.waiter for wait in waits}
    return [ranks[end] for end in sorted(ends) if not ranks[end].lost_a_peer]


def _blame_absent(absent: list[Rank], ranks: list[Rank], waits: list[Wait]) -> Cause:
    culprits = [rank.rank for rank in absent]
    states = describe_states(absent)
    direct = [wait for wait in waits if wait.peer in culprits]
    if not direct:
        return Cause(
            "hang",
            f"{rank_list(culprits, 'makes', 'make')} no progress: {states}",
            culprits,
            fix=_WHY_STUCK,
            at=absent[0],
        )
    missed = direct[0].counterpart
    late = {wait.peer for wait in direct if wait.counterpart == missed}
    waiters = {wait.waiter for wait in direct if wait.counterpart == missed}
    exited = all(not rank.alive for rank in absent)
    verbs = ("was left waiting", "were left waiting") if exited else ("waits", "wait")
    summary = f"{rank_list(late)} never reached {missed}: {states}"
    fix = "keep every rank in the loop until all are done, with the same number of batches" if exited else _WHY_STUCK
    cause = Cause("crash" if exited else "hang", summary, culprits, fix=fix, at=absent[0])
    return cause.adding(f"{rank_list(waiters, *verbs)} in {direct[0].operation}{ranks[direct[0].waiter].at}")


def _explain_early_finish(finished: list[Rank], ranks: list[Rank], waits: list[Wait]) -> Cause:
    """Either the finished ranks skipped an operation, or the waiting ranks called one too many."""
    numbers = {rank.rank for rank in finished}
    direct = [wait for wait in waits if wait.peer in numbers]
    first = direct[0]
    waiter = ranks[first.waiter]
    exited_early = all(rank.progress.exit_frames or rank.phase != TEARDOWN for rank in finished)
    behind = all(rank.steps_done < waiter.steps_done for rank in finished)
    group = waiter.members(first.channel) if first.channel else [first.waiter, first.peer]
    gone = numbers.intersection(group)
    in_training = waiter.is_in("backward", "forward", *_GROUP_CONSTRUCTORS)
    if 2 * len(gone) < len(group) or (2 * len(gone) == len(group) and exited_early) or behind or in_training:
        return _blame_absent(finished, ranks, waits)
    callers = sorted({wait.waiter for wait in direct if wait.operation == first.operation})
    summary = f"{rank_list(callers)} called {first.operation}{waiter.at}, but {rank_list(gone)} finished without it"
    cause = Cause("mismatch", summary, fix=SAME_COLLECTIVES, at=waiter)
    return replace(cause, culprits=callers) if 2 * len(gone) > len(group) else cause.adding(NO_CULPRIT)


def _find_waits(ranks: list[Rank]) -> list[Wait]:
    return [
        wait
        for rank in ranks
        if rank.snapshot and (rank.alive or rank.lost_a_peer)
        for find in (_waits_for_groups, _waits_in_collectives, _waits_in_messages)
        for wait in find(rank, ranks)
        if wait.peer != rank.rank
    ]


def _is_blocked(rank: Rank) -> bool:
    """A rank may have started an operation and then hung elsewhere. Under NCCL it can block on any line."""
    if any("/nccl" in channel for channel in rank.communication.counts):
        return True
    in_torch = any(_BLOCKING_FILE.search(frame.file) for frame in rank.frames[-1:])
    return in_torch or (rank.snapshot is not None and ".wait()" in rank.snapshot.source_line)


def _waits_for_groups(rank: Rank, ranks: list[Rank]) -> Iterator[Wait]:
    made = rank.communication.groups_made
    for function in _GROUP_CONSTRUCTORS:
        if rank.is_in(function):
            for peer in ranks:
                if not peer.is_in(*_GROUP_CONSTRUCTORS) and peer.communication.groups_made < made:
                    yield Wait(rank.rank, peer.rank, function, function)
    if rank.is_in(destroy := "destroy_process_group"):
        for peer in ranks:
            if peer.alive and peer.phase != TEARDOWN:
                yield Wait(rank.rank, peer.rank, destroy, destroy)


def _waits_in_collectives(rank: Rank, ranks: list[Rank]) -> Iterator[Wait]:
    for channel, count in rank.communication.counts.items():
        history = rank.history(channel)
        calls = dict(enumerate(history, count - len(history) + 1))
        # The flight recorder marks a collective that failed as finished.
        unfinished = [n for n, call in calls.items() if not call.finished or (rank.lost_a_peer and n == count)]
        if history and not unfinished:
            continue
        members = rank.members(channel)
        for peer in (ranks[member] for member in members):
            if peer.communication_is_known:
                missed = peer.communication.counts.get(channel, 0) + 1
            else:
                missed = min(unfinished, default=count)
            if 0 < missed <= count:
                call = calls.get(missed)
                name = f"{call.operation} #{call.sequence}" if call else f"collective #{missed}"
                name += describe_group(channel, members, len(ranks))
                yield Wait(rank.rank, peer.rank, name, name, channel)


def _waits_in_messages(rank: Rank, ranks: list[Rank]) -> Iterator[Wait]:
    for own in rank.communication.messages:
        if own.peer == ANY_PEER:
            continue
        peer = ranks[own.peer]
        matched = sum(
            theirs.count
            for theirs in peer.communication.messages
            if theirs.group == own.group and theirs.operation != own.operation and theirs.peer in (rank.rank, ANY_PEER)
        )
        if not peer.communication_is_known:
            matched = own.count - _is_blocked(rank)
        if matched < own.count:
            send, recv = f"send #{matched + 1} to rank", f"recv #{matched + 1} from rank"
            operation, counterpart = (send, recv) if own.operation == "send" else (recv, send)
            yield Wait(rank.rank, peer.rank, f"{operation} {peer.rank}", f"{counterpart} {rank.rank}")


def _shortest_cycle(waits: list[Wait]) -> list[Wait]:
    """The shortest one leaves out ranks that only wait for the cycle's members."""
    by_waiter: dict[int, list[Wait]] = {}
    for wait in waits:
        by_waiter.setdefault(wait.waiter, []).append(wait)
    cycles = [cycle for start in by_waiter if (cycle := _cycle_through(start, by_waiter))]
    return min(cycles, key=len, default=[])


def _cycle_through(start: int, by_waiter: dict[int, list[Wait]]) -> list[Wait]:
    paths = [[wait] for wait in by_waiter[start]]
    seen = set()
    for path in paths:  # Breadth first: the list grows as it is read.
        end = path[-1].peer
        if end == start:
            return path
        if end not in seen:
            seen.add(end)
            paths += [[*path, wait] for wait in by_waiter.get(end, [])]
    return []
