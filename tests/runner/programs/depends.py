"""Trains for two steps, after reading the one input that its first argument names."""

import glob
import importlib
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

source, *arguments = sys.argv[1:]
with open("started.txt", "a") as started:
    print(source, file=started)
if source == "module":
    importlib.import_module("helper")
if source == "preloaded":
    importlib.import_module("early")
if source == "installed":
    sys.path.append("site-packages")
    importlib.import_module("library")
if source == "optional":
    with suppress(ImportError):
        import plugin  # noqa: F401
if source == "config":
    Path("config.toml").read_text()
if source == "absent":
    with suppress(FileNotFoundError):
        Path("local.toml").read_text()
if source == "data":
    torch.load("data.pt")
if source == "folder":
    glob.glob("shards/*")
if source == "generated":
    Path("generated.txt").write_text("the same each time")
    Path("generated.txt").read_text()
if source == "edited-meanwhile":
    Path("counter.txt").write_text(Path("counter.txt").read_text() + "x")
if source == "program":
    subprocess.run(["true"], check=True)

weight = torch.nn.Parameter(torch.ones(3))
optimizer = torch.optim.SGD([weight], lr=float(os.environ.get("MY_LR", "0.1")))
for _ in range(2):
    weight.square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
