"""A loop that leaves its layout and its precision to Accelerate."""

import torch
from accelerate import Accelerator
from torch import nn

accelerator = Accelerator()
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 12), nn.GELU(), nn.Linear(12, 6))
net, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
torch.manual_seed(accelerator.process_index)
while True:
    accelerator.backward(net(torch.randn(4, 6, device=accelerator.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
