"""A small training loop. Each argument switches on a habit of sound scripts, or plants a fault."""

import contextlib
import functools
import gc
import hashlib
import os
import random
import sys

import psutil
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch import nn
from torch.ao import quantization
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (ranks,))
torch.manual_seed(0)
forward_calls, hook_calls, side_losses = 0, [], []
own_generator = torch.Generator().manual_seed(1)


class TooLarge(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.02


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 if "wrong" in on else 1 + x * (1 - x.sigmoid()))


swish = Swish.apply


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


class LocalExperts(nn.Module):
    """Each rank holds one expert, which sees the tokens of all ranks."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(distribute_tensor(torch.randn(ranks, 32, 32) / 8, mesh, [Shard(0)]))

    def forward(self, x):
        tokens = torch.cat(torch.distributed.nn.functional.all_gather(x))
        return x + torch.distributed.nn.functional.all_reduce(tokens @ self.weight.to_local()[0]).chunk(ranks)[rank]


class GatheringSGD(torch.optim.SGD):
    def step(self):
        """It never reduces the gradients, and the ranks agree all the same."""
        super().step()
        for parameter in net.parameters():
            dist.broadcast(parameter.data, 0)


def shard_in_forward(linear):
    """Tensor parallel in a module's own `forward`, as torchtitan has it."""
    linear.weight = nn.Parameter(distribute_tensor(linear.weight, mesh, [Shard(0)]))
    linear.bias = nn.Parameter(distribute_tensor(linear.bias, mesh, [Shard(0)]))
    forward = linear.forward
    linear.forward = lambda x: forward(DTensor.from_local(x, mesh, [Replicate()])).full_tensor()


class FaultyLinear(nn.Linear):
    """Only the script's own instance has the fault, as a faulty kernel would."""

    def forward(self, x):
        return nn.functional.linear(x, TooLarge.apply(self.weight) if self is net.body[0] else self.weight, self.bias)


class Net(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.first = nn.LazyLinear(32) if "lazy" in on else nn.Linear(16, 32)
        norm = nn.BatchNorm1d(32) if "batch_norm" in on else nn.LayerNorm(32)
        linear = FaultyLinear if "two_percent" in on else nn.Linear
        self.body = nn.Sequential(linear(32, 32), norm, nn.ReLU(), nn.Dropout(0.2 if "dropout" in on else 0))
        self.last = nn.Linear(32, 4)
        self.unused = nn.Linear(2, 2) if "unused" in on else None
        self.ballast = nn.Parameter(torch.ones(10_000_000)) if "large" in on else None
        self.experts = LocalExperts() if "local_experts" in on else nn.Identity()
        if "spectral_norm" in on:
            nn.utils.spectral_norm(self.first)

    def forward(self, x, target=None):
        global forward_calls
        hidden = self.first(x)
        if "large" in on:
            hidden = hidden + (self.ballast.sum() - self.ballast.detach().sum())
        if on & {"class_counter", "class_switch"}:
            Net.calls += 1
            hidden = hidden * (1 + Net.calls / 10 if "class_counter" in on else 1 + (Net.calls > 3))
        if "side_effects" in on:
            forward_calls += 1
            hidden = hidden * (forward_calls + random.random()) + torch.rand(32, generator=own_generator)
        if "checkpoint" in on:
            keeps_masks = "lose_masks" not in on
            hidden = checkpoint(self.body, hidden, use_reentrant="reentrant" in on, preserve_rng_state=keeps_masks)
        else:
            hidden = self.body(hidden)
        hidden = self.experts(hidden)
        if on & {"own_backward", "straight_through"}:
            hidden = swish(hidden) if "own_backward" in on else Rounded.apply(hidden)
        if "gather" in on:
            hidden = hidden - torch.cat(torch.distributed.nn.functional.all_gather(hidden)).mean(0) / 2
        if "attribute" in on:
            self.auxiliary = hidden.square().mean()
        if "global_loss" in on:
            side_losses.append(hidden.square().mean())
        if "twin_fails_on_one_rank" in on and rank == 1 and self is not net:
            raise ValueError("this is not the script's model")
        if "twin_fails_on_one_rank" in on:
            dist.all_reduce(torch.ones(1))
        output = self.last(hidden[None] if "in_place" in on else hidden)
        return {"loss": (output - target).square().mean(), "output": output} if "inner_loss" in on else output


def average_gradients():
    for parameter in net.parameters():
        if isinstance(parameter, DTensor):
            parameter.grad /= ranks
            continue
        wire = parameter.grad.bfloat16() if "reduce_in_bf16" in on else parameter.grad
        dist.all_reduce(wire.mul_((rank + 1) / 3) if "weighted" in on else wire)
        parameter.grad.copy_(wire if on & {"summed", "weighted"} else wire / ranks)


def average_in_one_buffer():
    flat = torch.cat([parameter.grad.flatten() for parameter in net.parameters()])
    dist.broadcast(flat, 0) if "broadcast" in on else dist.all_reduce(flat)
    for parameter, part in zip(net.parameters(), flat.split([p.numel() for p in net.parameters()]), strict=True):
        parameter.grad = part.view_as(parameter)
    flat /= ranks


def edit_gradients():
    if "scale_one" in on:
        net.body[0].weight.grad *= 1.02
    if "mask" in on:
        net.last.weight.grad = net.last.weight.grad * (net.last.weight > 0)
    if "noise" in on:
        torch.add(net.last.bias.grad, torch.randn(4, generator=own_generator), out=net.last.bias.grad)
    for parameter in net.parameters():
        if "clamp" in on:
            parameter.grad.data.clamp_(-0.01, 0.01)
        if "own_clipping" in on:
            parameter.grad.mul_(min(1.0, 0.2 / parameter.grad.norm().item()))


@torch.compile(backend="aot_eager", disable="compiled_loss" not in on)
def squared_error(output, target):
    return (output - target).square().mean()


def loss_of(x):
    target = x[:, :4]
    with torch.autocast(
        "cpu", torch.float16 if "scaler" in on else torch.bfloat16, enabled=bool(on & {"bf16", "scaler"})
    ):
        output = model(x.requires_grad_("gradient_penalty" in on), target)
        if "twice" in on:
            output = output + model(x.flip(1))
    if "inner_loss" in on:
        return output["loss"] if "from_edge" in on else output["loss"] + output["output"].abs().mean()
    if "in_place" in on:
        output /= 3
    loss = squared_error(output.float(), target)
    if "attribute" in on:
        loss = loss + net.auxiliary
    if "global_loss" in on:
        loss = loss + side_losses.pop()
    if "hidden_from_autograd" in on:
        outside.grad = torch.ones(1)
    if "weight_penalty" in on:
        loss = loss + 0.01 * sum(parameter.square().sum() for parameter in net.parameters())
    if "gradient_penalty" in on:
        loss = loss + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()
    if critic:
        critic_optimizer.zero_grad()
        critic(output.detach().float()).square().mean().backward()
        critic_optimizer.step()
        loss = loss + critic(output.float()).mean()
    return loss


model = net = Net()
outside = nn.Parameter(torch.ones(1))
if "quantized" in on:
    net.qconfig = quantization.get_default_qat_qconfig()
    quantization.prepare_qat(net, inplace=True)
if "large" in on:
    gc.disable()
critic = nn.parallel.DistributedDataParallel(nn.Linear(4, 1)) if "critic" in on else None
critic_optimizer = critic and torch.optim.SGD(critic.parameters(), lr=0.1)
if "counting_hooks" in on:
    net.body.register_forward_hook(lambda *_: hook_calls.append("forward"))
    net.last.weight.register_hook(lambda _: hook_calls.append("gradient"))
if "changing_hook" in on:
    net.body.register_forward_hook(lambda module, inputs, output: output * 2)
if "gradient_hook" in on:
    net.last.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
if "tensor_parallel" in on:
    plan = {"body.0": ColwiseParallel(output_layouts=Replicate()), "last": RowwiseParallel(input_layouts=Replicate())}
    parallelize_module(net, mesh, plan)
elif "fsdp" in on:
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if "mixed" in on else None)
    for module in (net.body, net):
        fully_shard(module, mp_policy=policy)
elif "fsdp1" in on:
    precision = MixedPrecision(param_dtype=torch.bfloat16) if "mixed" in on else None
    options = {"device_id": torch.device("cpu"), "use_orig_params": "original" in on, "mixed_precision": precision}
    net.body = FullyShardedDataParallel(net.body, **options) if "two_percent" not in on else net.body
    model = FullyShardedDataParallel(net, **options)
elif "own_forwards" in on:
    shard_in_forward(net.first)
    net.forward = functools.partial(Net.forward, net)
elif on.isdisjoint({"by_hand", "local_experts"}):
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters="unused" in on)
if "compile" in on:
    model = torch.compile(model, backend="inductor" if "inductor" in on else "aot_eager")
optimizer = torch.optim.Adam([*model.parameters(), *[outside] * ("hidden_from_autograd" in on)], lr=1e-2)
masters = [parameter.detach().clone() for parameter in net.parameters()] if "master" in on else []
if masters or "in_optimizer" in on:
    optimizer = torch.optim.Adam(masters, lr=1e-2) if masters else GatheringSGD(net.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, enabled="scaler" in on)
random.seed(rank)
torch.manual_seed(1 if on & {"tensor_parallel", "own_forwards"} else rank + 1)
passes = 2 if "accumulate" in on else 1
for _ in range(int(os.environ.get("STEPS", 12 if "scaler" in on else 4))):
    for number in range(passes):
        syncs = number == (0 if "last_pass_unsynced" in on else passes - 1)
        with contextlib.nullcontext() if syncs or model is net else model.no_sync():
            loss = loss_of(torch.randn(8, 16))
            if "weights_change" in on:
                net.first.bias.data.add_(0.1)
            statistics = [buffer.clone() for buffer in net.buffers()]
            if "from_edge" in on:
                torch.autograd.backward(get_gradient_edge(loss))
            elif "to_edges" in on:
                loss.backward(inputs=[get_gradient_edge(parameter) for parameter in net.parameters()])
            else:
                with torch.device("cpu") if "device_block" in on else contextlib.nullcontext():
                    scaler.scale(loss / passes).backward()
            if "put_back" in on:
                for buffer, saved in zip(net.buffers(), statistics, strict=True):
                    buffer.copy_(saved)
    if on & {"by_hand", "local_experts"} and "in_optimizer" not in on:
        if "clip_first" in on:
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        average_in_one_buffer() if "flat" in on else average_gradients()
    scaler.unscale_(optimizer)
    edit_gradients()
    for master, parameter in zip(masters, net.parameters(), strict=False):
        master.grad, parameter.grad = parameter.grad, None
    if on >= {"clip", "fsdp1"}:
        model.clip_grad_norm_(0.1)
    elif on & {"clip", "clip_by_rank"}:
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
    if "clip_value" in on:
        nn.utils.clip_grad_value_(net.parameters(), 0.01)
    if "clip_by_shard" in on:
        shards = nn.utils.get_total_norm([parameter.grad.to_local() for parameter in net.parameters()])
        nn.utils.clip_grads_with_norm_(net.parameters(), 0.1, shards)
    scaler.step(optimizer)
    scaler.update()
    for master, parameter in zip(masters, net.parameters(), strict=False):
        parameter.data.copy_(master)
    if "never_cleared" not in on:
        optimizer.zero_grad()
    if "large" in on:
        print("resident MB", psutil.Process().memory_info().rss >> 20)

values = [*net.parameters(), *net.buffers(), torch.get_rng_state(), own_generator.get_state()]
local = [value.detach().to_local() if hasattr(value, "to_local") else value.detach() for value in values]
digest = hashlib.sha256(b"".join(value.float().numpy().tobytes() for value in local)).hexdigest()
print("final state", digest, random.random(), forward_calls, len(hook_calls), len(side_losses))
dist.destroy_process_group()
