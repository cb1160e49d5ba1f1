"""What the runner can change in a job. Ranks import this module, so it uses the standard library only."""

from dataclasses import dataclass
from typing import Literal

Repeat = Literal["replay", "float64", "again"]
"""The ways in which the runner repeats a test, in jobs of their own, so that the test's own jobs are only watched."""


@dataclass(frozen=True)
class Controls:
    seed: int | None = None
    """Each rank of each job derives its generators' first state from it."""
    stop: int | None = None
    """The step after which the job ends. In a script's resume, the earlier jobs' steps count too."""
    float64: bool = False
    """Every floating-point dtype that the program names means float64."""
    moves: tuple[tuple[str, str], ...] = ()
    """For a job on another revision. See `core/moves.py`."""
    lines_below: str | None = None
    """A project's folder, whose lines are traced."""
    replay_steps: int = 0
    """How many of the first steps are taken again on a plain twin of the model."""
    fake_world: int | None = None
    """The ranks of a fake process group, which the program joins in place of a real one."""
