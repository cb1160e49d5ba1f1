"""Memory as a job grows: `python -m benchmarks.sizes [probe|runner|jobs]...`."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from torchtitan_lite.results.storage import load_results

ELEMENTS = 10_000_000
SHAPES = [(ELEMENTS,), (1, ELEMENTS), (ELEMENTS, 1), (10_000, 1000), (10, 10, ELEMENTS // 100)]
TENSORS = 2000

ONE_PARAMETER = """
import json, resource, sys, torch
weight = torch.nn.Parameter(torch.ones(json.loads(sys.argv[1])))
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(3):
    weight.grad = torch.ones_like(weight) if weight.grad is None else weight.grad
    optimizer.step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=open(sys.argv[2], "w"))
"""

MANY_PARAMETERS = f"""
import sys, torch
torch.manual_seed(0)
model = torch.nn.ParameterList(torch.randn(4) for _ in range({TENSORS}))
optimizer, weights = torch.optim.SGD(model.parameters(), lr=1.0), list(model)
for _ in range(int(sys.argv[1])):
    torch.cat(weights).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""

# A transformer of 100 million parameters. Its bfloat16 makes the comparison with one rank need float64.
LARGE_MODEL = """
import argparse, torch, torch.distributed as dist
from torch import nn
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--resume")
args = parser.parse_args()
dist.init_process_group("gloo")
torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.1, batch_first=True)
blocks = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
model = nn.Sequential(nn.Embedding(10_000, 768), blocks, nn.Linear(768, 10_000))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
data = torch.utils.data.TensorDataset(*torch.randint(10_000, (2, 16, 8)))
sampler, done = torch.utils.data.DistributedSampler(data), 0
if args.resume:
    done, weights, state = torch.load(args.resume)
    model.load_state_dict(weights), optimizer.load_state_dict(state)
    del weights, state
for step, (tokens, targets) in enumerate(torch.utils.data.DataLoader(data, args.batch_size, sampler=sampler), 1):
    if step <= done:
        continue
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step == 2 and dist.get_rank() == 0:
        torch.save((step, model.state_dict(), optimizer.state_dict()), "checkpoint.pt")
dist.destroy_process_group()
"""

# The runner reports its own peak, since what a parent learns from `wait` includes the ranks.
MEASURED_RUNNER = """
import atexit, resource, runpy, sys
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr))
runpy.run_module("torchtitan_lite", run_name="__main__")
"""


def probe(folder: Path) -> None:
    """The peak of a script with one parameter, with the probe and without. The script makes no temporary tensor."""
    (folder / "train.py").write_text(ONE_PARAMETER)
    peak = folder / "peak"
    for shape in SHAPES:
        args = [json.dumps(shape, separators=(",", ":")), str(peak)]
        subprocess.run([sys.executable, "train.py", *args], cwd=folder, check=True)
        plain = int(peak.read_text())
        suite = f"args = {json.dumps(args)}\nwrites = ['{peak.name}']\n[[test]]\nname = 'one'\n"
        _run(folder, suite, "--launcher", "torchrun")
        added = _megabytes(int(peak.read_text()) - plain)
        print(f"The probe adds {added:.0f} MB to a parameter of {4 * math.prod(shape) / 1e6:.0f} MB, shape {shape}")


def runner(folder: Path) -> None:
    """The runner's peak while it judges a test and its reference, and writes the reports."""
    (folder / "train.py").write_text(MANY_PARAMETERS)
    for steps in (200, 2000):
        tests = "[[test]]\nname = 'reference'\n[[test]]\nname = 'compared'\nmatches = 'reference'\n"
        peak = _run(folder, f"args = ['{steps}']\ntimeout = 3600\n{tests}")
        print(f"The runner peaks at {peak:.0f} MB for {TENSORS} tensors and {steps} steps")


def jobs(folder: Path) -> None:
    """The highest peak of a rank in each job of `try`, against that of a rank under torchrun, imports included."""
    (folder / "train.py").write_text(LARGE_MODEL)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2", "train.py"]
    plain = max(_peaks_by_job(torchrun, folder).values())
    print(f"A rank under torchrun peaks at {plain / 1e6:.0f} MB")
    ours = [sys.executable, "-m", "torchtitan_lite", "try", "train.py", "--steps", "4", "--jobs", "1", "--out", "out"]
    for job, peak in _peaks_by_job(ours, folder).items():
        print(f"{job}: {peak / 1e6:.0f} MB, {peak / plain:.2f} times as much")
    print({test.name: test.status for test in load_results(folder / "out").tests})


def _peaks_by_job(command: list[str], folder: Path) -> dict[str, int]:
    """A rank's record file names its job. The system keeps the peak, so polling misses only the last moment."""
    peaks: dict[str, int] = defaultdict(int)
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            for process in parent.children(recursive=True):
                with suppress(psutil.Error, OSError, TypeError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    files = " ".join(map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir()))
                    job = re.search(r"([^/]+)/records/run\d+/rank\d+\.jsonl", files)
                    if job or "torch.distributed.run" in command:
                        name, peak = job[1] if job else "", re.search(r"VmHWM:\s+(\d+)", status)[1]
                        peaks[name] = max(peaks[name], int(peak) * 1024)
            time.sleep(0.5)
    return peaks


def _run(folder: Path, keys: str, *flags: str) -> float:
    """The runner's peak in MB."""
    (folder / "suite.toml").write_text(f"[suite]\nscript = 'train.py'\nngpu = 1\n{keys}")
    command = [sys.executable, "-c", MEASURED_RUNNER, "run", "out", "--suite", "suite.toml", "--device", "cpu", *flags]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if process.returncode or any(test.status != "passed" for test in load_results(folder / "out").tests):
        raise SystemExit(f"a test did not pass, so the figure says nothing:\n{process.stdout}{process.stderr}")
    return _megabytes(int(process.stderr.split()[-1]))


def _megabytes(kibibytes: int) -> float:
    return kibibytes * 1024 / 1e6


if __name__ == "__main__":
    measures = {"probe": probe, "runner": runner, "jobs": jobs}
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](Path(scratch))
