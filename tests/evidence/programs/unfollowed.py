"""Sound ways to train that are more than optimizer steps on every rank, and their faulty look-alikes."""

import os
import sys

on = set(sys.argv[1:])
if "restarts" in on and not os.environ.get("RESTARTED"):
    os.environ["RESTARTED"] = "1"
    os.execv(sys.executable, [sys.executable, *sys.argv])
if "becomes_a_shell" in on:
    os.execvp("sh", ["sh", "-c", "true"])

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
net = torch.nn.Linear(4, 4)
loader = torch.utils.data.DataLoader(torch.randn(10_000, 8, 4), None, num_workers=2 if "workers" in on else 0)


class Counter(torch.nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.net = net

    def forward(self, x):
        Counter.calls += 1
        return self.net(x)


class Scheduled(torch.optim.Optimizer):
    def step(self):
        for parameter in net.parameters():
            parameter.data -= self.defaults["lr"]() * parameter.grad


if "searches" in on and rank == 0:
    start, finder = [parameter.clone() for parameter in net.parameters()], torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(2):
        net(torch.ones(2, 4)).sum().backward()
        finder.step()
        finder.zero_grad()
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(start).detach(), net.parameters())
model = Counter()
if "rate_function" in on:
    optimizer = Scheduled(net.parameters(), {"lr": lambda: 0.05})
elif "by_hand" not in on:
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
for step, batch in enumerate(loader, 1):
    model(batch[rank::ranks]).square().mean().backward()
    for parameter in net.parameters() if not on & {"averages", "never_averages"} else ():
        dist.all_reduce(parameter.grad.div_(1 if "summed" in on else ranks))
    if "by_hand" in on:
        for parameter in net.parameters():
            parameter.data -= 0.05 * parameter.grad
    elif "never_steps" not in on:
        optimizer.step()
    net.zero_grad()
    for parameter in net.parameters() if on & {"averages", "never_averages"} else ():
        dist.all_reduce(parameter.data.div_(ranks) if "averages" in on else parameter.data.clone())
    if "counts" in on:
        optimizer.param_groups[0]["lr"] = 0.05 / Counter.calls
    if step == 5 and on & {"searches", "never_steps"}:
        break
dist.destroy_process_group()
