"""Who waits for whom."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torchtitan_lite.analysis.evidence import RankEvidence
from torchtitan_lite.analysis.sentences import group_words

_MAKING_A_GROUP = ("init_process_group", "new_group")
_WAITING_FILE = re.compile(r"torch/(distributed/|autograd/|cuda/|futures/|nn/parallel/|_ops\.py|_tensor\.py)|inductor")


@dataclass(frozen=True)
class Wait:
    waiter: int
    peer: int
    operation: str
    """What the waiter is in, such as `all_reduce 14`."""
    needs: str
    """What the peer has not reached."""
    channel: str | None = None


def find_waits(ranks: list[RankEvidence]) -> list[Wait]:
    waits: list[Wait] = []
    for rank in ranks:
        if rank.snapshot and (rank.alive or rank.is_victim):
            own = [*_in_set_up(rank, ranks), *_in_collectives(rank, ranks), *_in_messages(rank, ranks)]
            waits += [wait for wait in own if wait.peer != rank.rank]
    return waits


def is_blocked(rank: RankEvidence) -> bool:
    """A rank may have started an operation and gone on to hang elsewhere. Under NCCL it blocks on any line."""
    if any(channel.endswith("/nccl") for channel in rank.counts or {}):
        return True
    in_torch = any(_WAITING_FILE.search(frame.file) for frame in rank.frames[-1:])
    return in_torch or ".wait()" in rank.snapshot.get("source", "")


def _in_set_up(rank: RankEvidence, ranks: list[RankEvidence]) -> Iterator[Wait]:
    made = rank.communication.get("groups_made", 0)
    for function in _MAKING_A_GROUP:
        if rank.is_in(function):
            for peer in ranks:
                if not peer.is_in(*_MAKING_A_GROUP) and peer.communication.get("groups_made", 0) < made:
                    yield Wait(rank.rank, peer.rank, function, function)
    if rank.is_in(leaving := "destroy_process_group"):
        for peer in ranks:
            if peer.alive and peer.phase != "teardown":
                yield Wait(rank.rank, peer.rank, leaving, leaving)


def _in_collectives(rank: RankEvidence, ranks: list[RankEvidence]) -> Iterator[Wait]:
    for channel, count in (rank.counts or {}).items():
        history = rank.history(channel)
        calls = dict(enumerate(history, count - len(history) + 1))
        # An error marks a collective as finished.
        still_open = [n for n, call in calls.items() if not call["finished"] or (rank.is_victim and n == count)]
        if history and not still_open:
            continue
        members = rank.members(channel)
        for peer in members:
            counts = ranks[peer].counts
            missed = min(still_open, default=count) if counts is None else counts.get(channel, 0) + 1
            if 0 < missed <= count:
                call = calls.get(missed, {"operation": "collective", "sequence": missed})
                name = f"{call['operation']} {call['sequence']}{group_words(channel, members, len(ranks))}"
                yield Wait(rank.rank, peer, name, name, channel)


def _in_messages(rank: RankEvidence, ranks: list[RankEvidence]) -> Iterator[Wait]:
    for own in rank.messages:
        if own["peer"] < 0:
            continue
        peer = ranks[own["peer"]]
        answered = sum(
            theirs["count"]
            for theirs in peer.messages
            if theirs["group"] == own["group"]
            and theirs["operation"] != own["operation"]
            and theirs["peer"] in (rank.rank, -1)
        )
        if peer.counts is None:
            answered = own["count"] - is_blocked(rank)
        if answered < own["count"]:
            send, recv = f"send {answered + 1} to rank", f"recv {answered + 1} from rank"
            mine, theirs = (send, recv) if own["operation"] == "send" else (recv, send)
            yield Wait(rank.rank, peer.rank, f"{mine} {peer.rank}", f"{theirs} {rank.rank}")


def shortest_cycle(waits: list[Wait]) -> list[Wait]:
    """Ranks that only wait for a cycle's members are not part of it."""
    by_waiter: dict[int, list[Wait]] = {}
    for wait in waits:
        by_waiter.setdefault(wait.waiter, []).append(wait)
    cycles = [cycle for start in by_waiter if (cycle := _way_back(start, by_waiter))]
    return min(cycles, key=len, default=[])


def _way_back(start: int, by_waiter: dict[int, list[Wait]]) -> list[Wait]:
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
