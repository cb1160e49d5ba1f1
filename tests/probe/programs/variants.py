"""One small regression, trained in many ways. Usage: variants.py FOLDER [VARIANT...]"""

import contextlib
import copy
import functools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

saved, variants = Path(sys.argv[1]) / "state.pt", sys.argv[2:]
has = variants.__contains__
if not has("no_group"):
    dist.init_process_group("gloo")
rank, ranks = (0, 1) if has("no_group") else (dist.get_rank(), dist.get_world_size())
STEPS = 6
REENTRANT = has("reentrant")
RECOMPUTE = REENTRANT or has("recompute")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(7) if has("batch_norm") else nn.LayerNorm(7)
        self.up, self.down = nn.Linear(7, 13), nn.Linear(13, 7)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = Block(), Block(), nn.Linear(7, 3)
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))

    def forward(self, x):
        if RECOMPUTE:
            x = x.clone().requires_grad_() if REENTRANT else x
            for block in (self.first, self.second):
                x = checkpoint(block, x, use_reentrant=REENTRANT)
            return self.head(x)
        return self.head(self.second(self.first(x)))


class Wrapper(nn.Module):
    def __init__(self, attribute, inner):
        super().__init__()
        self.add_module(attribute, inner)

    def forward(self, x):
        return next(self.children())(x)


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.div_(ranks))


class ReducingSGD(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            gradient = parameter.grad.clone() if has("reduce_copies") else parameter.grad
            average([gradient])
            parameter.data.sub_(gradient, alpha=self.param_groups[0]["lr"])


class Shadow:
    """A moving average that is no module. Each update replaces its tensors."""

    def __init__(self, net, by_name):
        self.values = {name: p.detach().clone() for name, p in net.named_parameters()}
        self.keys = list(self.values if by_name else range(len(self.values)))
        self.values = self.values if by_name else list(self.values.values())

    def update(self, net):
        for key, live in zip(self.keys, net.parameters(), strict=True):
            self.values[key] = self.values[key].lerp(live.detach(), 0.2)

    def state_dict(self):
        return self.values

    def load_state_dict(self, state):
        self.values = state


torch.manual_seed(0)
model = net = Net()
if has("wrappers"):
    net.second = Wrapper("inner", net.second)
    model = Wrapper("module", Wrapper("network", net))
shadow = copy.deepcopy(net).requires_grad_(False) if has("average") or has("snapshot") else None
if has("listed") or has("keyed"):
    shadow = Shadow(net, by_name=has("keyed"))
    start, sums = copy.deepcopy(net.state_dict()), [torch.zeros_like(p) for p in net.parameters()]
if has("fsdp1"):
    model = FullyShardedDataParallel(
        net,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        sharding_strategy=ShardingStrategy.SHARD_GRAD_OP if has("original") else None,
        device_id=torch.device("cpu"),
        use_orig_params=has("original"),
    )
elif has("fsdp2"):
    for part in (net.first, net):
        fully_shard(part)
elif has("ddp"):
    model = nn.parallel.DistributedDataParallel(model)
if has("compile"):
    model = torch.compile(model, backend="eager")
if has("forward_first"):
    with torch.no_grad():
        model(torch.ones(2, 7))

parameters = list(model.parameters())
reduces_in_step = has("reduce_in_place") or has("reduce_copies")
reduces_by_hand = not (reduces_in_step or {"ddp", "fsdp1", "fsdp2", "no_group"} & set(variants))
if reduces_in_step:
    optimizer = ReducingSGD(parameters, {"lr": 0.05})
else:
    optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.9 * has("join"), weight_decay=0.1 * has("zero_loss"))
scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=has("scaler"))
clip = model.clip_grad_norm_ if has("fsdp1") else functools.partial(nn.utils.clip_grad_norm_, parameters)

if has("allocate"):
    optimizer.param_groups[0]["lr"] = 0.0
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.05

stateful = {"net": net, "scaler": scaler} | ({"shadow": shadow} if shadow and not has("snapshot") else {})
if has("second_half"):
    for name, state in torch.load(saved).items():
        if not has(f"lose_{name}"):
            stateful[name].load_state_dict(state)


def loss_of(step, part):
    batch = torch.randn(8, 7, generator=torch.Generator().manual_seed(step))
    x = batch.chunk(ranks)[rank].chunk(2 if has("accumulate") else 1)[part]
    if (has("error_from_3") and step >= 3) or (has("error_at_3") and step == 3):
        x = x[:, :5]
    with torch.autocast("cpu", enabled=has("bfloat16")):
        loss = (model(x).float() - x[:, :3]).square().mean()
    is_nan = (has("nan_from_3") and step >= 3) or (has("nan_at_3") and step == 3)
    return loss * (torch.nan if is_nan else 0 if has("zero_loss") else 1)


def backward(loss):
    if has("engine"):  # As Megatron does.
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    else:
        scaler.scale(loss).backward()


def train(step):
    if not has("no_zero_grad") and not (has("kept_trial_batch") and step == 1):
        optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] = 0.0 if has("warm_up") and step == 1 else 0.05
    for part in range(2 if has("accumulate") else 1):
        loss = loss_of(step, part)
        if has("guard_loss") and not loss.isfinite():
            return
        backward(loss)
    if reduces_by_hand:
        average(p.grad for name, p in net.named_parameters() if not (has("own_head") and name.startswith("head")))
    if has("wrong_bias") and parameters[-1].grad is not None:
        parameters[-1].grad *= 1.01
    if has("clip") and not clip(0.3).isfinite():
        return
    scaler.step(optimizer)
    scaler.update()
    if has("average") or (has("snapshot") and step % 2):
        for kept, live in zip(shadow.parameters(), parameters, strict=True):
            kept.lerp_(live.detach(), 0.2 if has("average") else 1.0)
    if isinstance(shadow, Shadow):
        shadow.update(net)
        sums[0] += rank + 1  # It has the weights' shapes, differs between layouts, and is no average.
    if has("spoil_statistics") and step == 3 and rank == ranks - 1:
        net.first.norm.running_var.data[0] = torch.nan if has("nan") else 2


if has("trial_batch") or has("kept_trial_batch"):
    model(torch.full((4, 7), rank + 2.0).cumsum(1)).square().mean().backward()
    if has("trial_batch"):
        optimizer.zero_grad(set_to_none=not has("in_place"))
halves = [range(1, STEPS // 2 + 1), range(STEPS // 2 + 1, STEPS + 1)]
for steps in halves[:1] if has("first_half") else halves[1:] if has("second_half") else halves:
    with model.join() if has("join") else contextlib.nullcontext():
        for step in steps[: -1 if has("join") and rank == 0 else None]:
            with contextlib.suppress(*[RuntimeError] * has("catches")):
                train(step)
if has("saliency"):
    for step in range(5):
        loss_of(step, 0).backward()
if has("first_half") and rank == 0:
    torch.save({name: part.state_dict() for name, part in stateful.items()}, saved)
if not has("no_group"):
    dist.destroy_process_group()
