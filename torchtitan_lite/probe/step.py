"""What happens in one training step. The tracker in `loop.py` fills it in, and instruments read it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from torchtitan_lite.probe.calls import CalledModel
    from torchtitan_lite.probe.samples import InputCopy

# A loop that calls the model with gradients on, and never steps, must not fill the memory.
_MAX_CALLS = 1024


@dataclass(eq=False)
class ModelCall:
    """A call of a module with parameters that is inside no other module's call."""

    model: CalledModel
    has_gradients: bool
    """Whether autograd was on. Only such calls join the step, and have the fields below."""
    site: int = 0
    """A hash of the script's call stack."""
    samples: dict[str, InputCopy] = field(default_factory=dict)
    takes_activations: bool = False
    random_state: int = 0
    draws: bool = False
    """Whether it drew from torch's generator."""
    nodes: range = range(0)
    """The numbers of the autograd nodes that it created."""
    is_reached: bool = False
    """Whether a backward pass went through it."""
    is_pending: bool = True
    """Until an update follows it."""


@dataclass(eq=False)
class BackwardPass:
    """A run of the autograd engine that fills in gradients, and is inside no other run."""

    roots: list[tuple[Any, Tensor | None]]
    """Tensors or gradient edges, each with the gradient that it starts from. Emptied when the pass ends."""
    keeps_graph: bool
    inputs: list[Any]
    """The only tensors or edges that get a gradient. Empty for all."""
    site: int
    scalar: tuple[Tensor, Tensor | None] | None = None
    """The only root, without the loss scale, and its gradient. They stay on the device until `loss` is read."""
    scaled: Tensor | None = None
    """The root, if a loss scaler multiplied it."""

    @property
    def loss_scale(self) -> float | None:
        return float(self.scaled) / loss if self.scaled is not None and (loss := self.loss) else None

    @property
    def loss(self) -> float | None:
        """None if the pass continues another, as in a pipeline stage."""
        if self.scalar is None or (self.scalar[1] is not None and self.scalar[1].item() != 1):
            return None
        return float(self.scalar[0])


@dataclass(eq=False)
class Clipping:
    """One call of a function that clips gradients."""

    parameters: list[Tensor]
    arguments: dict[str, Any]
    """The other arguments by name, with defaults filled in: `max_norm`, `norm_type`, `clip_value` and so on."""
    loss_scale: float = 1.0
    """What the same call divides the gradients by. Only DeepSpeed unscales and clips at once."""
    norm: Tensor | None = None
    """What the function returned."""


@dataclass(eq=False)
class Update:
    """One call of `Optimizer.step`."""

    optimizer: Optimizer
    parameters: list[Tensor]
    rates: list[float]
    in_backward: bool
    passes: list[BackwardPass]
    """Those since the update before it."""
    clips: list[Clipping]
    """The step's clippings so far."""
    gradient_scale: float
    """A fused optimizer is given gradients that still have the loss scale, and divides by it itself."""
    communicated: bool = False
    """Whether the optimizer's own code started a collective."""


@dataclass(eq=False)
class Step:
    """It ends when every optimizer has updated once."""

    number: int
    """From 1 in each job."""
    calls: deque[ModelCall] = field(default_factory=lambda: deque(maxlen=_MAX_CALLS))
    pending_passes: list[BackwardPass] = field(default_factory=list)
    """Those that no update has followed yet."""
    clips: list[Clipping] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    updated_ids: set[int] = field(default_factory=set)
    """Of the tensors whose updates have ended."""
    call_count: int = 0
    """It includes the calls whose gradients a loss scaler threw away."""
    batch_count: int = 0
    """Taken from data loaders, other than for validation."""
    collectives: int = 0
    """With sends and receives, and without those of checkpoints."""
    loss: float | None = None
    """The sum over its backward passes. This and `collectives` are set when the step ends."""

    @property
    def training_calls(self) -> list[ModelCall]:
        """Without a validation that leaves gradients on. After `torch.autograd.grad` alone, every call counts."""
        return [call for call in self.calls if call.is_reached] or list(self.calls)

    @property
    def losses(self) -> list[float]:
        return [loss for update in self.updates for one in update.passes if (loss := one.loss) is not None]

    @property
    def rates(self) -> list[float]:
        return list(dict.fromkeys(rate for update in self.updates for rate in update.rates))

    def following(self) -> Step:
        """A step whose end shows only at the next update hands over what came after its own last update."""
        step = Step(self.number + 1, pending_passes=self.pending_passes)
        if self.pending_passes:
            step.calls.extend(call for call in self.calls if call.is_pending)
            step.clips = self.clips[len(self.updates[-1].clips) :]
            step.call_count = len(step.calls)
            self.calls = deque(call for call in self.calls if not call.is_pending)
            self.call_count -= step.call_count
        return step
