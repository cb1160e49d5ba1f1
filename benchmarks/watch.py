"""From a saved edit to the verdict, against serial torchrun: `python -m benchmarks.watch [--rounds N] [--edits N]`.

It runs `benchmarks/trainer.toml` under `--watch`, on a copy. Each edit changes the script, so every test runs again.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.speed import our_command, run_baseline, spread
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.machine import Devices, describe_environment, usable_cores
from torchtitan_lite.runner.selection import Criteria, load_tests, select

ROOT = Path(__file__).parent.parent
SUITE, EXAMPLE = "benchmarks/trainer.toml", "examples/trainer"
_PAUSE_SECONDS = 2
"""A person reads the verdict before the next edit."""


def copy_project(project: Path) -> None:
    shutil.copytree(ROOT / EXAMPLE, project / EXAMPLE)
    (project / SUITE).parent.mkdir()
    shutil.copy(ROOT / SUITE, project / SUITE)
    (project / "pyproject.toml").touch()


def read_until(lines: Iterator[str], words: str) -> None:
    if not any(words in line for line in lines):
        raise SystemExit("titan-test ended")


def time_edits(project: Path, folder: Path, edits: int) -> list[float]:
    """The seconds from each save to the line that sums up the run."""
    out, script, seconds = folder / "ours", project / EXAMPLE / "train.py", []
    command = our_command(["--suite", str(project / SUITE), "--watch"], out, folder / "our-cache")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as runner:
        assert runner.stdout
        try:
            read_until(runner.stdout, "Waiting for a save")
            for number in range(edits):
                time.sleep(_PAUSE_SECONDS)
                text, start = f"{script.read_text()}# Edit {number}.\n", time.perf_counter()
                script.write_text(text)
                read_until(runner.stdout, " s on cpu")
                seconds.append(time.perf_counter() - start)
                read_until(runner.stdout, "Waiting for a save")
                if any(test.cached or test.status != "passed" for test in load_results(out).tests):
                    raise SystemExit("a test failed or did not run again, so the time says nothing")
        finally:
            runner.send_signal(signal.SIGINT)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--edits", type=int, default=5, help="in each round, of which the median counts")
    args = parser.parse_args()
    baseline, ours = [], []
    for number in range(1, args.rounds + 1):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            copy_project(project := folder / "project")
            selection = select(load_tests([project / SUITE]), Criteria())
            baseline.append(run_baseline(selection, folder / "theirs", folder / "their-cache", compiling=False))
            ours.append(median(time_edits(project, folder, args.edits)))
            print(f"round {number}: {baseline[-1]:.0f} s against {ours[-1]:.2f} s", file=sys.stderr)
    environment = describe_environment(Devices("cpu"), Path.cwd())
    ratios = [theirs / seconds for theirs, seconds in zip(baseline, ours, strict=True)]
    print(f"torch {environment.torch}, {usable_cores()} cores; median (least to most) of {args.rounds} rounds\n")
    print("| Serial torchrun, s | From a save to the verdict, s | Times faster |\n|---|---|---|")
    print(f"| {spread(baseline, 0)} | {spread(ours, 2)} | {spread(ratios, 1)} |")


if __name__ == "__main__":
    main()
