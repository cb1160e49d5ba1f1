"""Reads a pipeline schedule: a row for each rank, an action such as `2F0` in each cell. Does not import torch."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text
from torchtitan_lite.trainer.config import file_stamp

MAX_SCHEDULE_BYTES = 4 * 2**20
_ACTION = re.compile(r"([0-9]{1,6})\s*([FBIW])\s*([0-9]{1,6})")
_SEPARATOR_HINT = re.compile(r"\s*sep=.\s*", re.IGNORECASE)  # A first line that spreadsheets write


class Action(NamedTuple):
    stage: int
    kind: str
    """F is forward and B backward. I and W are backward's two halves: for the inputs and for the weights."""
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


@dataclass(frozen=True)
class CsvSchedule:
    rows: tuple[tuple[Action, ...], ...]
    stage_ranks: tuple[int, ...]
    microbatches: int
    splits_backward: bool


def read_schedule(path: Path) -> CsvSchedule:
    return _read_schedule(path, file_stamp(path))


@lru_cache(maxsize=64)
def _read_schedule(path: Path, stamp: object) -> CsvSchedule:
    rows: dict[str, tuple[Action, ...]] = {}
    for number, line in enumerate(read_text(path, MAX_SCHEDULE_BYTES).split("\n"), start=1):
        if not _SEPARATOR_HINT.fullmatch(line) and (row := _parse_row(line, f"{path}:{number}")):
            rows[f"{path}:{number}"] = row
    if not rows:
        raise UsageError(f"{path}: the schedule is empty; it needs a row of actions such as 0F0 for each rank")
    stage_ranks = _assign_stages(rows, path)
    actions = {action for row in rows.values() for action in row}
    microbatches = 1 + max(action.microbatch for action in actions)
    places = list(rows)
    for stage, rank in enumerate(stage_ranks):
        for microbatch in range(microbatches):
            _check_complete(actions, stage, microbatch, places[rank])
    _check_no_deadlock(rows, actions, len(stage_ranks))
    return CsvSchedule(tuple(rows.values()), stage_ranks, microbatches, any(a.kind == "I" for a in actions))


def _parse_row(line: str, place: str) -> tuple[Action, ...]:
    row: dict[Action, None] = {}
    for cell in re.split(r"[,;\t]", line):
        if not (cell := cell.strip().strip('"').strip()):
            continue
        match = _ACTION.fullmatch(cell.upper())
        if not match:
            raise UsageError(
                f"{place}: {cell[:40]!r} is not an action. Write the stage, one of F, B, I and W, and the microbatch, "
                "as in 2F0; communication is added for you"
            )
        action = Action(int(match[1]), match[2], int(match[3]))
        if action in row:
            raise UsageError(f"{place}: {action} appears twice")
        row[action] = None
    return tuple(row)


def _assign_stages(rows: dict[str, tuple[Action, ...]], path: Path) -> tuple[int, ...]:
    ranks: dict[int, int] = {}
    for rank, (place, row) in enumerate(rows.items()):
        for action in row:
            if ranks.setdefault(action.stage, rank) != rank:
                raise UsageError(f"{place}: stage {action.stage} is on rank {ranks[action.stage]} and on rank {rank}")
    for stage in range(len(ranks)):
        if stage not in ranks:
            raise UsageError(f"{path}: no rank runs stage {stage}; stages count from 0 without gaps")
    return tuple(ranks[stage] for stage in range(len(ranks)))


def _check_complete(actions: set[Action], stage: int, microbatch: int, place: str) -> None:
    kinds = "".join(kind for kind in "FBIW" if Action(stage, kind, microbatch) in actions)
    if kinds not in ("FB", "FIW"):
        raise UsageError(
            f"{place}: stage {stage} needs F and B, or F, I and W, for microbatch {microbatch}; "
            f"it has {', '.join(kinds) or 'none'}"
        )


def _prerequisites(action: Action, actions: set[Action], stages: int) -> list[Action]:
    stage, kind, microbatch = action
    if kind == "W":
        return [Action(stage, "I", microbatch)]
    if kind == "F":
        return [Action(stage - 1, "F", microbatch)] if stage else []
    after = [Action(stage + 1, half, microbatch) for half in "BI" if stage + 1 < stages]
    return [Action(stage, "F", microbatch), *(other for other in after if other in actions)]


def _check_no_deadlock(rows: dict[str, tuple[Action, ...]], actions: set[Action], stages: int) -> None:
    """Simulates the schedule: each rank runs its row until an action needs one that has not run yet."""
    places, queues = list(rows), [list(reversed(row)) for row in rows.values()]
    done: set[Action] = set()
    waiting: dict[Action, list[int]] = defaultdict(list)
    ready = list(range(len(queues)))
    while ready:
        rank = ready.pop()
        while queues[rank]:
            missing = [need for need in _prerequisites(queues[rank][-1], actions, stages) if need not in done]
            if missing:
                waiting[missing[0]].append(rank)
                break
            done.add(action := queues[rank].pop())
            ready += waiting.pop(action, [])
    if waiting:
        stuck = sorted((rank, need) for need, ranks in waiting.items() for rank in ranks)
        waits = "; ".join(f"rank {rank} waits at {queues[rank][-1]} for {need}" for rank, need in stuck[:8])
        raise UsageError(f"{places[stuck[0][0]]}: the schedule would deadlock: {waits}")

    # torch looks up the last stage's losses by their position in a list.
    for place, row in rows.items():
        forwards = [action for action in row if action.kind == "F" and action.stage == stages - 1]
        if forwards != sorted(forwards):
            raise UsageError(f"{place}: the last stage must run its forward passes in the order of the microbatches")
