"""Keeps its weights on the CPU, and starts its backward pass from a gradient edge, as a pipeline stage does."""

import sys

import torch

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    loss = model(torch.randn(8, 4)).to(sys.argv[-1]).square().mean()
    torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [torch.ones_like(loss)])
    optimizer.step()
    optimizer.zero_grad()
