"""Finds ranks that disagree about a collective or a message."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import pairwise

from torchtitan_lite.core.live import Collective, Messages
from torchtitan_lite.core.records import CollectivesRecord
from torchtitan_lite.core.text import plural, rank_list
from torchtitan_lite.evidence.diagnosis.ranks import SAME_COLLECTIVES, Cause, Rank, describe_group
from torchtitan_lite.evidence.records import JobRecords

# In other collectives, ranks may pass different sizes.
_SAME_SIZE = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")


def collective_mismatch(ranks: list[Rank], records: JobRecords) -> Cause | None:
    """The earliest unfinished collective for which ranks passed different operations or sizes."""
    calls: dict[tuple[int, str], dict[int, str]] = defaultdict(dict)
    unfinished = set()
    for rank in ranks:
        for channel in rank.communication.counts:
            history = rank.history(channel)
            for call in history:
                calls[call.sequence, channel][rank.rank] = _signature(call)
                if not call.finished or (rank.failed and call is history[-1]):
                    unfinished.add((call.sequence, channel))
    for sequence, channel in sorted(unfinished):
        signatures = calls[sequence, channel]
        callers: dict[str, list[int]] = defaultdict(list)
        for number, signature in signatures.items():
            callers[signature].append(number)
        if len(callers) == 1:
            continue
        group = describe_group(channel, ranks[min(signatures)].members(channel), len(ranks))
        difference = ", but ".join(
            f"{rank_list(numbers)} called {signature}{ranks[numbers[0]].at}"
            for signature, numbers in sorted(callers.items(), key=lambda item: len(item[1]))
        )
        seen = f"collective #{sequence}{group} does not match: {difference}"
        if earlier := count_mismatch(records, [channel]):
            return earlier.adding(seen)
        culprits = _minority(signatures) or sorted(signatures)
        operations = {signature.split()[0] for signature in callers}
        if len(operations) == len({ranks[number].location for number in signatures}) == 1:
            summary = f"the ranks gave {operations.pop()} tensors of different sizes or dtypes"
            fix = "give it tensors of one size and dtype on every rank, by padding if need be"
        else:
            summary, fix = "the ranks' collectives are out of step", SAME_COLLECTIVES
        return Cause("mismatch", summary, culprits, fix=fix, at=ranks[culprits[0]]).adding(seen)
    return None


def _signature(call: Collective) -> str:
    sized = call.operation in _SAME_SIZE
    return f"{call.operation} on {plural(call.elements, f'{call.dtype} element')}" if sized else call.operation


def message_mismatch(ranks: list[Rank]) -> Cause | None:
    """A message that is larger than the receiver's tensor."""
    for sender in ranks:
        for sent in sender.communication.messages:
            if sent.operation != "send":
                continue
            receiver = ranks[sent.peer]
            for received in receiver.communication.messages:
                if (received.operation, received.group, received.peer) != ("recv", sent.group, sender.rank):
                    continue
                expected = _sizes_by_number(received)
                for number, size in _sizes_by_number(sent).items():
                    if size > expected.get(number, size):
                        summary = (
                            f"message #{number} does not match: rank {sender.rank} sent {size} bytes, "
                            f"but rank {receiver.rank} expected {expected[number]}{receiver.at}"
                        )
                        fix = "receive into a tensor with the shape and dtype of the one that is sent"
                        return Cause("mismatch", summary, sorted([sender.rank, receiver.rank]), fix=fix, at=receiver)
    return None


def _sizes_by_number(messages: Messages) -> dict[int, int]:
    return dict(enumerate(messages.sizes, messages.count - len(messages.sizes) + 1))


def count_mismatch(records: JobRecords, channels: Iterable[str]) -> Cause | None:
    """The step in which a rank skipped or added a collective.

    From then on its collectives pair silently with the wrong ones, and the job fails much later.
    """
    for channel in sorted(channels):
        totals = {
            rank: [record.so_far.get(channel, 0) for record in own.written(CollectivesRecord)]
            for rank, own in records.items()
        }
        totals = {rank: series for rank, series in totals.items() if any(series)}
        by_step = [dict(zip(totals, row, strict=True)) for row in zip(*totals.values(), strict=False)]
        last_equal = max((step for step, row in enumerate(by_step, 1) if len(set(row.values())) == 1), default=0)
        if last_equal == len(by_step):
            continue
        before = min(by_step[last_equal - 1].values()) if last_equal else 0
        counts = {rank: total - before for rank, total in by_step[last_equal].items()}
        culprits = _minority(counts)
        if not culprits:
            # With no majority, blame the ranks whose count differs from the usual one. Step 1 includes the start-up.
            later_steps = [after - earlier for series in totals.values() for earlier, after in pairwise(series)]
            usual = max(set(later_steps), key=later_steps.count, default=None)
            culprits = [rank for rank in counts if counts[rank] != usual]
        others = [rank for rank in counts if rank not in culprits]
        if culprits and others:
            difference = counts[culprits[0]] - counts[others[0]]
            what = "a collective" if abs(difference) == 1 else f"{abs(difference)} collectives"
            summary = (
                f"{rank_list(culprits)} {'added' if difference > 0 else 'skipped'} {what} in step {last_equal + 1}"
            )
            own, usual = counts[culprits[0]], counts[others[0]]
            seen = f"in that step {rank_list(culprits)} called {own}, and {rank_list(others)} called {usual}"
            return Cause("mismatch", summary, culprits, fix=SAME_COLLECTIVES).adding(seen)
    return None


def _minority(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks that differ from the majority. Empty when no value has more than half of the ranks."""
    for value in set(values.values()):
        others = [rank for rank in values if values[rank] != value]
        if 2 * len(others) < len(values):
            return others
    return []
