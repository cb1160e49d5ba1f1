"""Trains for two steps, and in between treats its output folder as its second argument says."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

out, habit = Path(sys.argv[1]), sys.argv[2]
weight = torch.nn.Parameter(torch.ones(3))
optimizer = torch.optim.SGD([weight], lr=0.1)
is_first_run = "LR" not in os.environ


def step():
    (weight.square().sum() * float(os.environ.get("LR", 1))).backward()
    optimizer.step()
    optimizer.zero_grad()


print("before")
step()
if habit == "fail" or (habit == "clear-on-retry" and is_first_run and not Path("attempted").exists()):
    Path("failed" if habit == "fail" else "attempted").touch()
    raise RuntimeError("planted: the first attempt")
if habit in ("clear", "clear-on-retry"):
    shutil.rmtree(out)
if habit == "clear-files":
    for path in list(out.rglob("*")):
        if path.is_file():
            path.unlink()
if habit == "take-names" and is_first_run:
    shutil.rmtree(out / "logs")
    (out / "logs").write_text("the script's own")
if habit in ("save", "note") and is_first_run:
    (out / "checkpoint").mkdir()
    torch.save(weight, out / "checkpoint" / "model.pt")
if habit == "save" and is_first_run:
    (out / "by_open.txt").write_text("the job's")
    torch.save(weight, f=str(out / "by_torch.pt"))
    (out / "draft").mkdir()
    (out / "draft" / "state.txt").write_text("the job's")
    (out / "draft").rename(out / "renamed")
if habit == "note" and is_first_run:
    # Another process stands in for a person who saves notes while the test runs.
    subprocess.run(["sh", "-c", "echo mine > notes.txt"], cwd=out / "checkpoint", check=True)
step()
print("and after")
