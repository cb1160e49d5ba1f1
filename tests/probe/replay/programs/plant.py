"""A hook file that makes one module of the built-in trainer compute wrongly, as a faulty kernel would.

FAULT is `kind module`. The fault belongs to that one instance, so the twin does not share it.
"""

import os

import torch

from torchtitan_lite.compat.interception import intercept

kind, path = os.environ["FAULT"].split()
factor = float(os.environ.get("FACTOR", "1.05"))


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * factor


def faulty(forward, module, x, *rest):
    if kind == "output":
        return forward(module, x, *rest) * factor
    if kind == "positions":
        return forward(module, x, rest[0].flip(1) * factor)
    if kind == "input_gradient":
        return forward(module, ScaleGradient.apply(x), *rest)
    assert kind == "weight_gradient"
    return torch.nn.functional.linear(x, ScaleGradient.apply(module.weight))


def build(original, llama, *args, **kwargs):
    original(llama, *args, **kwargs)
    if (target := dict(llama.named_modules()).get(path)) is not None:
        forward = type(target).forward

        def forward_with_fault(module, *inputs):
            return faulty(forward, module, *inputs) if module is target else forward(module, *inputs)

        type(target).forward = forward_with_fault


intercept(("torchtitan_lite.trainer.model.llama", "Llama.__init__"), build)


def at_each_step(step):
    """Loading this file has planted the fault."""
