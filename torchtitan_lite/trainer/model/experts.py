"""Mixture of experts: top-k routing that drops no token, and the gradient of the balancing loss.

A layer's balancing loss is `0.01 * experts * sum(load * mean probability)`, over the global batch. Each step counts the
loads in an extra forward pass, so that accumulation and microbatches do not change the gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from torchtitan_lite.trainer.flavors import ModelShape
from torchtitan_lite.trainer.parallel.expert import Dispatch, gradient_scale

TIE_MARGIN = 0.1
"""A chosen expert has its full weight when its logit leads the best unchosen expert's by this much."""


def choose_experts(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The indices of each token's experts, and a factor for each that falls to zero as it nears a tie.

    Rounding differs between layouts and can flip a tie. With the factor, outputs and gradients are continuous in the
    logits, so a flip changes them only by rounding.
    """
    best, chosen = logits.detach().topk(top_k + 1)
    return chosen[..., :-1], ((best[..., :-1] - best[..., -1:]) / TIE_MARGIN).clamp(max=1)


class Experts(nn.Module):
    """The routed experts' SwiGLU weights, each of shape (experts, width, hidden width)."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        size = (shape.n_experts, shape.dim, shape.expert_hidden_dim)
        self.w1, self.w2, self.w3 = (nn.Parameter(torch.empty(size)) for _ in range(3))


class MoE(nn.Module):
    def __init__(self, shape: ModelShape, device: torch.device | None) -> None:
        super().__init__()
        self.top_k = shape.top_k
        self.router = nn.Parameter(torch.empty(shape.n_experts, shape.dim))
        self.experts = Experts(shape)
        self.group = ""
        """The name of the expert-parallel process group, if there is one."""
        self.balance_gradient = torch.zeros(shape.n_experts, device=device)
        """The balancing loss's gradient for each token's routing probabilities. It is set before each step."""
        self.totals: Tensor | None = None
        """While this is set, each forward pass adds every expert's assigned tokens and routing probabilities."""

    def forward(self, x: Tensor) -> Tensor:
        logits = F.linear(x.float(), _local(self.router).float())  # (samples, positions, experts)
        chosen, fade = choose_experts(logits, self.top_k)  # (samples, positions, top_k)
        probabilities = _AddGradient.apply(logits.softmax(-1), self.balance_gradient)
        if self.totals is not None:
            assigned = torch.zeros_like(logits).scatter(-1, chosen, fade)
            self.totals += torch.stack([assigned, probabilities]).double().sum((1, 2))
        weights = (_local(weight) for weight in (self.experts.w1, self.experts.w2, self.experts.w3))
        outputs = _run_experts(x, chosen, *weights, self.group)  # (samples, positions, top_k, width)
        gates = probabilities.gather(-1, chosen) * fade
        return (outputs * gates.unsqueeze(-1)).sum(-2).type_as(x)


def _local(weight: Tensor) -> Tensor:
    """Under tensor parallel a rank computes part of the output, so a replicated weight gets part of its gradient."""
    if not isinstance(weight, DTensor):
        return weight
    return weight.to_local(grad_placements=[Partial() if p.is_replicate() else p for p in weight.placements])


class _AddGradient(torch.autograd.Function):
    """Adds a loss term's gradient in the backward pass. A pipeline stage has no other way to add a loss term."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, extra: Tensor) -> Tensor:
        ctx.save_for_backward(extra)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad + ctx.saved_tensors[0], None


# An expert's number of tokens depends on the data. Inside a custom operator, that is hidden from torch.compile and
# from fake tensors, which see only fixed shapes.
@torch.library.custom_op("torchtitan_lite::experts", mutates_args=())
def _run_experts(x: Tensor, chosen: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, group: str) -> Tensor:
    dispatch = Dispatch(chosen, len(w1), group)
    inputs = dispatch.to_experts(_row_per_choice(x, chosen))
    outputs = [(F.silu(rows @ w1[e]) * (rows @ w3[e])) @ w2[e].T for e, rows in enumerate(inputs)]
    return dispatch.from_experts(outputs).view(*chosen.shape, -1)


@torch.library.custom_op("torchtitan_lite::experts_backward", mutates_args=())
def _experts_backward(
    grad: Tensor, x: Tensor, chosen: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, group: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sends the tokens again, with their gradients, since tensors of unknown size cannot be saved for backward."""
    dispatch = Dispatch(chosen, len(w1), group)
    inputs = dispatch.to_experts(torch.stack([_row_per_choice(x, chosen), grad.flatten(0, -2)], 1))
    grad_rows, *grad_weights = zip(
        *(_swiglu_backward(pair[:, 0], pair[:, 1], w1[e], w2[e], w3[e]) for e, pair in enumerate(inputs)), strict=True
    )
    grad_w1, grad_w2, grad_w3 = (torch.stack(grads) * gradient_scale(group) for grads in grad_weights)
    return dispatch.from_experts(grad_rows).view(grad.shape).sum(-2), grad_w1, grad_w2, grad_w3


def _row_per_choice(x: Tensor, chosen: Tensor) -> Tensor:
    return x.unsqueeze(-2).expand(*chosen.shape, -1).flatten(0, -2)


def _swiglu_backward(x: Tensor, grad: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> tuple[Tensor, ...]:
    """The gradients of x, w1, w2 and w3. Autograd is off inside a custom operator."""
    gate, up, grad_hidden = x @ w1, x @ w3, grad @ w2
    activated = F.silu(gate)
    grad_gate, grad_up = torch.ops.aten.silu_backward(grad_hidden * up, gate), grad_hidden * activated
    return grad_gate @ w1.T + grad_up @ w3.T, x.T @ grad_gate, grad.T @ (activated * up), x.T @ grad_up


@_run_experts.register_fake
def _(x: Tensor, chosen: Tensor, *rest: object) -> Tensor:
    return x.new_empty(*chosen.shape, x.size(-1))


@_experts_backward.register_fake
def _(grad: Tensor, x: Tensor, chosen: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, group: str) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (x, w1, w2, w3))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.group = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, *grad_weights = _experts_backward(grad, *ctx.saved_tensors, ctx.group)
    return grad_x, None, *grad_weights, None


_run_experts.register_autograd(_differentiate, setup_context=_save_for_backward)
