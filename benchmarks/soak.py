"""Healthy jobs under two runners at once, and what they leave behind: `python -m benchmarks.soak [--jobs N]`."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from tests.helpers import COMMAND, ROOT
from torchtitan_lite.launch.supervisor import adopt_orphans
from torchtitan_lite.results.storage import load_results

RUNNERS = 2
# A runner keeps each test's result until it writes the reports.
MAX_GROWTH_MB_PER_JOB = 0.25


def suite_text(jobs: int) -> str:
    """Each test is compared with the first, so a job whose ranks joined another job's group would fail."""
    lines = [f"[suite]\nscript = '{ROOT}/examples/ddp/train.py'\n[[test]]\nname = 'job0'\nngpu = 1"]
    lines += [f"[[test]]\nname = 'job{n}'\nngpu = {2 ** (n % 3)}\nmatches = 'job0'" for n in range(1, jobs)]
    return "\n".join(lines)


def listening_ports() -> set[int]:
    return {socket.laddr.port for socket in psutil.net_connections("tcp") if socket.status == psutil.CONN_LISTEN}


def long_lived_mb(runner: psutil.Process) -> float | None:
    """The runner and its warm server."""
    with contextlib.suppress(psutil.Error):
        if servers := runner.children():
            return sum(process.memory_info().rss for process in (runner, *servers)) / 1e6
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    each = parser.parse_args().jobs // RUNNERS
    adopt_orphans()  # So that a process that escaped its runner turns up among our children.
    ports_before = listening_ports()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tmp").mkdir()
        (folder / "suite.toml").write_text(suite_text(each))
        env = os.environ | {"TMPDIR": str(folder / "tmp")}
        commands = [[*COMMAND, "run", f"out{n}", "--suite", "suite.toml", "--device", "cpu"] for n in range(RUNNERS)]
        runners = [psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) for command in commands]
        samples: list[list[float]] = [[] for _ in runners]
        while any(runner.poll() is None for runner in runners):
            for runner, sizes in zip(runners, samples, strict=True):
                if runner.poll() is None and (size := long_lived_mb(runner)):
                    sizes.append(size)
            time.sleep(0.25)
        tests = [test for n in range(RUNNERS) for test in load_results(folder / f"out{n}").tests]
        left = {
            "false failures": [f"{test.name}: {test.reason}" for test in tests if test.status != "passed"],
            "warnings": [warning for test in tests for warning in test.warnings],
            "processes": psutil.Process().children(recursive=True),
            "ports": sorted(listening_ports() - ports_before),
            "temporary files": os.listdir(folder / "tmp"),
        }
    print(f"{len(tests)} jobs under {RUNNERS} runners")
    for what, found in left.items():
        print(f"{what}: {found or 'none'}")
    # Skip the first quarter, which includes imports. The second and last quarters are half of the jobs apart.
    quarters = [(sizes[len(sizes) // 4 : len(sizes) // 2], sizes[-len(sizes) // 4 :]) for sizes in samples]
    growth = max(median(last) - median(second) for second, last in quarters) / (each / 2)
    print(f"growth of a runner and its server: {growth:.2f} MB a job (limit {MAX_GROWTH_MB_PER_JOB})")
    return int(any(left.values()) or growth > MAX_GROWTH_MB_PER_JOB)


if __name__ == "__main__":
    sys.exit(main())
