"""What the profiler saw."""

from typing import Literal

from torchtitan_lite.results.base import Model


class OperatorTime(Model):
    name: str
    calls: int
    self_cpu_us: float = 0.0
    cpu_us: float = 0.0
    self_device_us: float = 0.0
    device_us: float = 0.0


class Span(Model):
    kind: Literal["compute", "communication", "waiting", "forward", "backward"]
    start_us: float
    """From the start of the earliest rank's profile."""
    duration_us: float
    label: str = ""
    stage: int | None = None


class RankTime(Model):
    rank: int
    compute_us: float = 0.0
    communication_us: float = 0.0
    waiting_us: float = 0.0
    timeline: list[Span] = []
    """Coarse, at most a few hundred spans; the raw trace has the rest."""


class ProfileSummary(Model):
    self_cpu_us: float = 0.0
    self_device_us: float = 0.0
    ops: list[OperatorTime] = []
    ranks: list[RankTime] = []
    straggler: int | None = None
    straggler_delay_us: float | None = None
    pipeline_idle_share: float | None = None
    warnings: list[str] = []
