"""Finds ranks that disagree about a collective or a message."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import pairwise
from typing import Any

from torchtitan_lite.analysis.evidence import RankEvidence
from torchtitan_lite.analysis.records import JobRecords
from torchtitan_lite.analysis.sentences import Finding, at, group_words
from torchtitan_lite.core.records import CollectivesRecord
from torchtitan_lite.core.text import rank_list

# In the others, ranks may rightly give different amounts.
_SAME_SIZE = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks that differ from more than half of them; none when there is no such majority."""
    for value in set(values.values()):
        others = [rank for rank in values if values[rank] != value]
        if 2 * len(others) < len(values):
            return others
    return []


def collective_mismatch(ranks: list[RankEvidence], records: JobRecords) -> Finding | None:
    """The earliest collective, still open somewhere, for which ranks gave different operations or sizes."""
    calls: dict[tuple[int, str], dict[int, str]] = defaultdict(dict)
    open_somewhere = set()
    for rank in ranks:
        for channel in rank.counts or {}:
            history = rank.history(channel)
            for call in history:
                calls[call["sequence"], channel][rank.rank] = _signature(call)
                if not call["finished"] or (rank.failed and call is history[-1]):
                    open_somewhere.add((call["sequence"], channel))
    for sequence, channel in sorted(open_somewhere):
        signatures = calls[sequence, channel]
        sides: dict[str, list[int]] = defaultdict(list)
        for number, signature in signatures.items():
            sides[signature].append(number)
        if len(sides) == 1:
            continue
        members = ranks[min(signatures)].members(channel)
        told = ", but ".join(
            f"{rank_list(side)} called {signature}{at(ranks[side[0]])}"
            for signature, side in sorted(sides.items(), key=lambda item: len(item[1]))
        )
        summary = f"collective {sequence}{group_words(channel, members, len(ranks))} does not match: {told}"
        if drifted := drift(records, [channel]):
            return Finding("mismatch", f"{drifted.summary}; {summary}", drifted.culprits)
        return Finding("mismatch", summary, minority(signatures) or sorted(signatures))
    return None


def _signature(call: dict[str, Any]) -> str:
    sized = call["operation"] in _SAME_SIZE
    return f"{call['operation']} on {call['elements']} {call['dtype']} elements" if sized else call["operation"]


def message_mismatch(ranks: list[RankEvidence]) -> Finding | None:
    """A message that is larger than the tensor that its receiver gave."""
    for sender in ranks:
        for sent in sender.messages:
            if sent["operation"] != "send":
                continue
            receiver = ranks[sent["peer"]]
            for received in receiver.messages:
                if (received["operation"], received["group"], received["peer"]) != ("recv", sent["group"], sender.rank):
                    continue
                room = _sizes_by_number(received)
                for number, size in _sizes_by_number(sent).items():
                    if size > room.get(number, size):
                        summary = (
                            f"message {number} does not match: rank {sender.rank} sent {size} bytes, "
                            f"but rank {receiver.rank} expected {room[number]}{at(receiver)}"
                        )
                        return Finding("mismatch", summary, sorted([sender.rank, receiver.rank]))
    return None


def _sizes_by_number(messages: dict[str, Any]) -> dict[int, int]:
    return dict(enumerate(messages["bytes"], messages["count"] - len(messages["bytes"]) + 1))


def drift(records: JobRecords, channels: Iterable[str]) -> Finding | None:
    """The step in which a rank skipped or added a collective.

    From then on its collectives pair silently with the wrong ones, and the job fails much later.
    """
    for channel in sorted(channels):
        totals = {
            rank: [record.so_far.get(channel, 0) for record in own.all(CollectivesRecord)]
            for rank, own in records.items()
        }
        totals = {rank: series for rank, series in totals.items() if any(series)}
        by_step = [dict(zip(totals, row, strict=True)) for row in zip(*totals.values(), strict=False)]
        agreed = max((step for step, row in enumerate(by_step, 1) if len(set(row.values())) == 1), default=0)
        if agreed == len(by_step):
            continue
        before = [0, *(min(row.values()) for row in by_step[:agreed])]
        made = {rank: total - before[-1] for rank, total in by_step[agreed].items()}
        odd = minority(made)
        if not odd:  # Between two sides, the one that broke its own habit. The first step holds the start-up too.
            usual = [later - earlier for series in totals.values() for earlier, later in pairwise(series)]
            habit = max(set(usual), key=usual.count, default=None)
            odd = [rank for rank in made if made[rank] != habit]
        others = [rank for rank in made if rank not in odd]
        if odd and others:
            difference = made[odd[0]] - made[others[0]]
            what = "a collective" if abs(difference) == 1 else f"{abs(difference)} collectives"
            summary = (
                f"{rank_list(odd)} {'added' if difference > 0 else 'skipped'} {what} in step {agreed + 1} "
                f"({made[odd[0]]} against {made[others[0]]} on {rank_list(others)})"
            )
            return Finding("mismatch", summary, odd)
    return None
