"""Trains a transformer of 1.8 million parameters, and writes two medians into the file that it is given.

They are a step's time in seconds, and its ratio to the time of some products after it, in which the probe has no hook.
A second argument is another width for the model.
"""

import sys
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn

width = int(sys.argv[2]) if sys.argv[2:] else 192
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True), num_layers=4)
model.to(device)
optimizer = torch.optim.AdamW(model.parameters())
inputs = torch.randn(8, width // 2, width, device=device)
left, right, product = torch.randn(768, 192), torch.randn(192, 768), torch.empty(768, 768)
seconds, ratios = [], []
for _ in range(40):
    start = time.perf_counter()
    loss = (model(inputs) - inputs).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds.append((end := time.perf_counter()) - start)
    for _ in range(12):
        torch.mm(left, right, out=product)
    ratios.append(seconds[-1] / (time.perf_counter() - end))
Path(sys.argv[1]).write_text(f"{median(seconds)} {median(ratios)}")
