"""The pieces of a diagnosis's sentence."""

from dataclasses import dataclass, field

from torchtitan_lite.analysis.evidence import RankEvidence
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.results.model import DiagnosisKind

UNDECIDED = "the evidence does not show which rank is at fault"


@dataclass(frozen=True)
class Finding:
    kind: DiagnosisKind
    summary: str
    culprits: list[int] = field(default_factory=list)
    first_error: str | None = None


def at(rank: RankEvidence) -> str:
    return f" in {rank.place}" if rank.place else ""


def whereabouts(ranks: list[RankEvidence]) -> str:
    """Such as "it is in train.py:88"."""
    states: dict[str, list[int]] = {}
    for rank in ranks:
        states.setdefault(_state(rank), []).append(rank.rank)
    if len(ranks) == 1:
        return f"it {next(iter(states))}"
    return ", ".join(rank_list(group, state, state.replace("is ", "are ", 1)) for state, group in states.items())


def _state(rank: RankEvidence) -> str:
    if rank.stopped:
        return f"is stopped by a signal{at(rank)}"
    if rank.alive and rank.is_in("_shutdown"):
        return "is waiting for a thread that does not end"
    if rank.alive:
        return f"is{at(rank)}" if rank.place else f"is in {rank.phase}"
    return f"exited with code {rank.exit_code}{at(rank)}"


def group_words(channel: str, members: list[int], world_size: int) -> str:
    return "" if channel.startswith("0/") or len(members) == world_size else f" among {rank_list(members)}"


def when(phase: str, steps_done: int) -> str:
    if phase == "steps":
        return f"after step {steps_done}"
    return f"in {phase} after step {steps_done}" if steps_done else f"in {phase}"
