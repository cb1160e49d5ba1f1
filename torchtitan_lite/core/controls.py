"""What the runner can change in a job. Ranks import this module, so it uses the standard library only."""

from dataclasses import dataclass
from typing import Literal

Repeat = Literal["replay", "perturbation", "float64", "taped", "random_state", "again"]
"""The ways in which the runner repeats a test, in jobs of their own, so that the test's own jobs are only watched."""


@dataclass(frozen=True)
class Controls:
    seed: int | None = None
    """Each rank of each job derives its generators' first state from it."""
    stop: int | None = None
    """The step after which the job ends. In a script's resume, the earlier jobs' steps count too."""
    restored_steps: tuple[int, ...] = ()
    """The step that each later job of a resume goes back to. The random state of that step is carried over."""
    float64: bool = False
    """Every floating-point dtype that the program names means float64."""
    moves: tuple[tuple[str, str], ...] = ()
    """For a job on another revision. See `core/moves.py`."""
    lines_below: str | None = None
    """A project's folder, whose lines are traced."""
    replay_steps: int = 0
    """How many of the first steps are taken again on a plain twin of the model."""
    perturbation: bool = False
    """Backward passes ask which inputs influence which outputs, and new memory holds NaN."""
    tape: str | None = None
    """The folder to which the ranks write their start, samples and draws. Dropout is off in such a job."""
    tape_bytes: int = 0
    """What each rank may write there."""
    is_fed: bool = False
    """The job's one rank reads the tape."""
    joins_batches: bool = False
    """It gets the batches of all ranks at once, though its own batch size is that of one."""
    syncs_batch_norm: bool = False
    """Under a tape, batch norm uses the statistics of all ranks. Otherwise it uses its running statistics."""
    fake_world: int | None = None
    """The ranks of a fake process group, which the program joins in place of a real one."""
