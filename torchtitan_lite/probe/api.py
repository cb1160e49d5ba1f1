"""What a training script or a hook may use. This module imports nothing heavy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, SupportsFloat

if TYPE_CHECKING:
    import torch

metrics_sink: Callable[[int | None, Mapping[str, SupportsFloat]], None] | None = None


@dataclass(frozen=True)
class StepInfo:
    """What a suite's hook is given in each rank, right after an optimizer step."""

    step: int
    rank: int
    loss: float | None
    """The sum of the scalars that this rank called `backward` on."""
    lr: float | None
    parameters: Mapping[str, torch.nn.Parameter]
    optimizers: tuple[torch.optim.Optimizer, ...]


def log_metrics(*, step: int | None = None, **metrics: SupportsFloat) -> None:
    """Report metrics for the current step. Outside the runner this does nothing.

    `loss` replaces the loss that the probe saw. Each metric is averaged over the ranks that report it.
    `step` is the trainer's own number for the step, from 1, which goes on counting after a resume.
    """
    if metrics_sink is not None:
        metrics_sink(step, metrics)
