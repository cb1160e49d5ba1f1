"""Puts the probe under one kind of stress. Usage: stresses.py KIND"""

import resource
import sys
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


def step(parameter, optimizer):
    parameter.sum().backward()
    nn.utils.clip_grad_norm_([parameter], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def probe_error():
    parameter = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([parameter], lr=0.1)
    with mock.patch("torchtitan_lite.probe.tensors._fingerprint", side_effect=IndexError("a planted bug")):
        for _ in range(3):
            step(parameter, optimizer)


class NoHostCopies(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise SystemExit("a value was read during the capture")
        return function(*args, **(kwargs or {}))


def graph_capture():
    """Stands in for a capture, which needs a GPU."""
    parameter = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([parameter], lr=0.1)
    step(parameter, optimizer)
    with (
        mock.patch("torch.cuda.is_initialized", return_value=True),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
        mock.patch("torch.Tensor.cpu", side_effect=SystemExit("a tensor was copied during the capture")),
        NoHostCopies(),
    ):
        step(parameter, optimizer)


def large_parameters():
    """Each has 40 MB. Prints how far any update raises the process's peak memory, in MB."""
    with torch.no_grad():
        values, gradient = torch.ones(10**7), torch.ones(10**7)
    warm = nn.Parameter(torch.ones(3))
    step(warm, torch.optim.SGD([warm], lr=0.1))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for shape in [(-1,), (1, -1), (-1, 1), (2, -1), (-1, 2), (2500, -1), (-1, 1000), (1, 5, -1)]:
        parameter = nn.Parameter(values.view(shape).transpose(0, -1))
        parameter.grad = gradient.view(shape).transpose(0, -1)
        torch.optim.SGD([parameter], lr=0.1).step()
    print("added", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6)


globals()[sys.argv[1]]()
