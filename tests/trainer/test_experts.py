"""The mixture of experts against a dense version that autograd differentiates."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEBUG_MODEL
from torchtitan_lite.trainer.config import load_job_config
from torchtitan_lite.trainer.data import Samples, split_batch
from torchtitan_lite.trainer.engine import Engine
from torchtitan_lite.trainer.evaluation import BALANCE_LOSS_WEIGHT, balance_experts
from torchtitan_lite.trainer.flavors import FLAVORS
from torchtitan_lite.trainer.model import experts
from torchtitan_lite.trainer.parallel.world import World
from torchtitan_lite.trainer.randomness import materialize
from torchtitan_lite.trainer.validate import check_job

SHAPE = FLAVORS["debugmodel_moe"]
CPU = torch.device("cpu")


def one_rank(overrides):
    args = f"--model.flavor debugmodel_moe --activation_checkpoint.mode none --training.seq_len 8 {overrides}"
    config = load_job_config(["--job.config_file", str(DEBUG_MODEL), *args.split()])
    world = World(check_job(config, 1), 0, CPU, *[None] * 6)
    return config, world, Engine(config, world), split_batch(Samples(config.training).take(8), world)


def dense(moe, x, balance_losses):
    """Every expert computes every token."""
    logits, weights = x @ moe.router.T, moe.experts
    chosen, fade = experts.choose_experts(logits, SHAPE.top_k)
    assigned, probabilities = torch.zeros_like(logits).scatter(-1, chosen, fade), logits.softmax(-1)
    loads = assigned.sum((0, 1)) / assigned.sum()
    balance_losses.append(BALANCE_LOSS_WEIGHT * SHAPE.n_experts * loads @ probabilities.mean((0, 1)))
    gate, up = (torch.einsum("bsd,edh->bseh", x, weight) for weight in (weights.w1, weights.w3))
    return torch.einsum("bseh,edh,bse->bsd", F.silu(gate) * up, weights.w2, assigned * probabilities)


def test_four_passes_give_the_gradient_of_cross_entropy_plus_the_global_batchs_balancing_loss(monkeypatch):
    config, world, engine, passes = one_rank("--training.batch_size 2")
    metrics = balance_experts(engine, passes, config, world)
    for batch in passes:
        engine.forward_backward(batch, is_last=batch is passes[-1])

    _, _, plain, [(tokens, targets)] = one_rank("")
    balance_losses = []
    monkeypatch.setattr(experts.MoE, "forward", lambda moe, x: dense(moe, x, balance_losses))
    (F.cross_entropy(plain.model(tokens).flatten(0, 1), targets.flatten()) + sum(balance_losses)).backward()

    assert metrics["balance_loss"] == pytest.approx(sum(balance_losses).item(), rel=1e-5)
    for name, parameter in plain.updater.parameters.items():
        assert (engine.updater.parameters[name].grad - parameter.grad).norm() < 1e-4 * parameter.grad.norm(), name


def outputs_and_gradients_near_a_tie(rounding):
    """Experts 0 and 1 have the same router row but for `rounding`, whose sign decides which of them a token gets."""
    with torch.device("meta"):
        moe = experts.MoE(SHAPE, CPU)
    materialize(moe, "moe", SHAPE, 0, CPU)
    with torch.no_grad():
        moe.router[1] = moe.router[0] * (1 + rounding)
    x = torch.randn(4, 64, SHAPE.dim, generator=torch.Generator().manual_seed(0))
    output = moe(x)
    output.square().sum().backward()
    return [output.detach(), *(parameter.grad for parameter in moe.parameters())]


def largest_change_when_ties_flip():
    pairs = zip(outputs_and_gradients_near_a_tie(1e-6), outputs_and_gradients_near_a_tie(-1e-6), strict=True)
    return max((first - second).norm() / first.norm() for first, second in pairs)


def test_ties_that_rounding_flips_change_nothing_beyond_rounding(monkeypatch):
    assert largest_change_when_ties_flip() < 2e-5
    monkeypatch.setattr(experts, "TIE_MARGIN", 1e-12)  # Plain top-k.
    assert largest_change_when_ties_flip() > 1e-2
