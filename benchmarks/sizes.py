"""Memory as a job grows: `python -m benchmarks.sizes [probe|runner]...`."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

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
    measures = {"probe": probe, "runner": runner}
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](Path(scratch))
