"""Why a job did not finish."""

from typing import Literal

from torchtitan_lite.results.base import Model

DiagnosisKind = Literal["crash", "hang", "deadlock", "mismatch", "deadline", "out_of_memory", "infrastructure"]


class StackGroup(Model):
    ranks: list[int]
    frames: list[str]
    """`file:line in function`, outermost first."""


class LastCollective(Model):
    rank: int
    operation: str
    sequence: int | None = None
    group: str = ""
    sizes: str = ""
    finished: bool = False


class Diagnosis(Model):
    kind: DiagnosisKind
    summary: str
    """The cause, in a sentence."""
    culprit_ranks: list[int] = []
    phase: str | None = None
    first_error: str | None = None
    """The first cause's traceback."""
    stacks: list[StackGroup] = []
    collectives: list[LastCollective] = []
