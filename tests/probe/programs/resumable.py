"""A trainer with a small learning rate and a batch norm. Each word of `--habits` changes something."""

import argparse
import contextlib
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--habits", nargs="*", default=[])
parser.add_argument("--checkpoint", type=Path)
parser.add_argument("--stop", type=int, default=6)
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW((model[:-1] if "forget_head" in args.habits else model).parameters(), lr=1e-5)
scaler = torch.amp.GradScaler("cpu", enabled="log_scaled_norm" in args.habits)
done = 0
if args.checkpoint and args.checkpoint.exists():
    done, weights, state = torch.load(args.checkpoint)
    if "lose_weights" not in args.habits:
        kept = {
            name: value for name, value in weights.items() if "lose_buffers" not in args.habits or "run" not in name
        }
        if "scramble_weights" in args.habits:
            kept["0.weight"] = kept["0.weight"].flip(0)
        model.load_state_dict(kept, strict=False)
    if "lose_optimizer" not in args.habits:
        if "negate_momentum" in args.habits:
            state["state"][0]["exp_avg"].neg_()
        optimizer.load_state_dict(state)

for step in range(done + 1, args.stop + 1):
    if "survive_an_error" in args.habits and step == 2:
        with contextlib.suppress(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
    inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(step))
    with torch.autocast("cpu", enabled="bfloat16" in args.habits):
        loss = nn.functional.mse_loss(model(inputs).float(), inputs[:, :4])
    scaler.scale(loss).backward()
    if scaler.is_enabled():
        print(nn.utils.clip_grad_norm_(model.parameters(), torch.inf))
    scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
if args.checkpoint:
    torch.save((args.stop, model.state_dict(), optimizer.state_dict()), args.checkpoint)
