"""What a test trained, and how that compares with its reference."""

from torchtitan_lite.results.base import Model


class Step(Model):
    step: int
    """Counts from 1; the runs of a test are joined end to end."""
    loss: float | None = None
    grad_norm: float | None = None
    """The global norm before clipping."""
    lr: float | None = None
    metrics: dict[str, float | None] = {}
    """What the trainer reported through `log_metrics`."""


class Check(Model):
    name: str
    passed: bool | None
    """Null when the check could not be made; `detail` says why."""
    detail: str = ""


class Divergence(Model):
    """The first place where a test differs from its reference."""

    step: int
    quantity: str
    parameter: str | None = None
    error: float | None = None
    tolerance: float = 0.0
    pattern: str | None = None


class ErrorSeries(Model):
    """One quantity's relative error at each step; for per-parameter quantities, that of the worst parameter."""

    quantity: str
    tolerance: float
    errors: list[float | None] = []


class ParameterError(Model):
    parameter: str
    quantity: str
    step: int
    error: float | None
    tolerance: float


class Comparison(Model):
    """A test held against one reference."""

    check: str
    """The name of the check that this backs."""
    reference: str
    """In words: "one rank", "the unbroken run" or a test's name."""
    folder: str | None = None
    """The reference's folder, relative to the output folder."""
    steps: list[Step] = []
    """The reference's steps."""
    series: list[ErrorSeries] = []
    worst_parameters: list[ParameterError] = []
