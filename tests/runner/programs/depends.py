"""Trains for two steps, after reading the one input that its first argument names.

Its second argument is a folder outside its project, with its name cut short, so that no argument names the input.
"""

import ctypes
import glob
import importlib
import os
import sqlite3
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

source, prefix, *arguments = sys.argv[1:]
outside = Path(f"{prefix}ide", source)
if source in ("module", "optional"):
    sys.path.append(str(outside))
    with suppress(ImportError):
        importlib.import_module("helper")
if source == "preloaded":
    importlib.import_module("early")
if source == "installed":
    sys.path.append(str(outside / "site-packages"))
    importlib.import_module("library")
if source in ("config", "absent"):
    with suppress(FileNotFoundError):
        (outside / "config.toml").read_text()
if source == "data":
    torch.load(outside / "data.pt")
if source == "folder":
    glob.glob(f"{outside}/*")
if source == "link-and-parent":
    (outside / "current" / ".." / "config.toml").read_text()
if source == "safe-open":
    from safetensors import safe_open

    with safe_open(outside / "weights", framework="pt") as weights:
        assert isinstance(weights, safe_open) and weights.keys() == ["w"]
if source == "jit-load":
    torch.jit.load(outside / "model.pt")
if source == "sqlite":
    sqlite3.connect(f"file:{outside}/data.db?mode=ro", uri=True).execute("select * from samples").fetchall()
if source in ("tested-for", "in-repository", "in-large-folder"):
    os.path.exists({"in-repository": "../flag", "in-large-folder": "data/flag"}.get(source, "flag"))
if source in ("native", "deleted", "behind-a-link"):
    ctypes.CDLL(None).open(b"assets/table.bin", os.O_RDONLY)
if source == "generated":
    (outside / "generated.txt").write_text("the same each time")
    (outside / "generated.txt").read_text()
if source == "edited-meanwhile":
    (outside / "counter.txt").write_text((outside / "counter.txt").read_text() + "x")
if source == "locks-its-data":  # As LMDB does, which reads the other files outside Python.
    (outside / "lock").write_text("")
if source == "program":
    subprocess.run(["true"], check=True)

weight = torch.nn.Parameter(torch.ones(3))
optimizer = torch.optim.SGD([weight], lr=float(os.environ.get("RUNNER_LR", "0.1")))
for _ in range(2):
    weight.square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
