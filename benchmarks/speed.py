"""Checked tests against the same jobs under serial torchrun: `python -m benchmarks.speed [--rounds N] [--suite FILE]`.

With no suite it runs the main job. Each round ends with a `--changed` run in which nothing has changed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import psutil

from benchmarks.time_spent import time_spent
from torchtitan_lite.cli.selection import add_selection_arguments, select_tests
from torchtitan_lite.launch.command import torchrun_command
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.machine import Devices, describe_environment, usable_cores
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import build_jobs, plan_tests
from torchtitan_lite.suite.model import Selection

STATES = ("empty", "warm")


def run_baseline(selection: Selection, out: Path, cache: Path, compiling: bool) -> float:
    """One after another, with no probe, no references and no checks."""
    options = RunOptions(out)
    planned = plan_tests(selection, out, "cpu")
    tests = [test for test in planned if test.is_selected and (test.trainer.compiles != "no") == compiling]
    commands = [torchrun_command(job) for test in tests for job in build_jobs(test, options)]
    cache.mkdir(exist_ok=True)
    # torch keeps its precompiled headers under TMPDIR, and they are part of the cache's state.
    env = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TMPDIR": str(cache)}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    start = time.perf_counter()
    for command in commands:
        job = subprocess.run(command, shell=True, env=os.environ | env, capture_output=True, text=True)
        if job.returncode:
            print(f"a baseline job failed, and its time still counts: {command}\n{job.stderr[-3000:]}", file=sys.stderr)
    return time.perf_counter() - start


def our_command(flags: Sequence[str], out: Path, cache: Path) -> list[str | Path]:
    return [sys.executable, "-m", "torchtitan_lite", "run", out, "--device", "cpu", "--compile-cache", cache, *flags]


def run_unchanged(flags: Sequence[str], out: Path, cache: Path) -> float:
    start = time.perf_counter()
    subprocess.run(our_command([*flags, "--changed"], out, cache), stdout=subprocess.DEVNULL, check=True)
    seconds = time.perf_counter() - start
    if again := [test.name for test in load_results(out).tests if not test.cached and test.status != "skipped"]:
        print(f"--changed ran these again, and their time counts: {', '.join(again)}", file=sys.stderr)
    return seconds


def run_ours(flags: Sequence[str], out: Path, cache: Path) -> tuple[float, dict[str, float]]:
    command = our_command(flags, out, cache)
    start, idle_before, runner_cpu = time.perf_counter(), psutil.cpu_times().idle, 0.0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as runner:
        os.waitid(os.P_PID, runner.pid, os.WEXITED | os.WNOWAIT)
        seconds, runner_cpu = time.perf_counter() - start, sum(runner.cpu_times()[:2])
        if runner.wait():
            raise SystemExit("a test failed, so the time says nothing")
    return seconds, time_spent(out, seconds, runner_cpu, psutil.cpu_times().idle - idle_before)


def spread(values: Sequence[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, flags = parser.parse_known_args()
    add_selection_arguments(selector := argparse.ArgumentParser())
    selection = select_tests(selector.parse_args(flags))
    baseline, ours, parts = defaultdict(list), defaultdict(list), defaultdict(list)
    unchanged = []
    for number in range(1, rounds.rounds + 1):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            # A job that compiles nothing never touches the cache, so one timing serves both states.
            eager = run_baseline(selection, folder / "eager", folder / "their-cache", compiling=False)
            for state in STATES:
                compiled = run_baseline(selection, folder / f"compiled-{state}", folder / "their-cache", compiling=True)
                seconds, spent = run_ours(flags, folder / f"ours-{state}", folder / "our-cache")
                baseline[state].append(eager + compiled)
                ours[state].append(seconds)
                parts[state].append(spent)
                print(f"round {number}, {state}: {eager + compiled:.0f} s against {seconds:.0f} s", file=sys.stderr)
            unchanged.append(run_unchanged(flags, folder / "ours-warm", folder / "our-cache"))
    environment = describe_environment(Devices("cpu"), Path.cwd())
    print(f"torch {environment.torch}, {usable_cores()} cores; median (least to most) of {rounds.rounds} rounds\n")
    print("| Compile cache | Serial torchrun, s | Ours, s | Times faster |\n|---|---|---|---|")
    for state in STATES:
        ratios = [theirs / seconds for theirs, seconds in zip(baseline[state], ours[state], strict=True)]
        print(f"| {state} | {spread(baseline[state], 0)} | {spread(ours[state], 0)} | {spread(ratios, 2)} |")
    print(f"\nWith --changed and nothing changed: {spread(unchanged, 2)} s")
    print("\n| Where our time goes, s | Empty cache | Warm cache |\n|---|---|---|")
    for part in parts["warm"][0]:
        print(f"| {part} | {' | '.join(f'{median(spent[part] for spent in parts[s]):.1f}' for s in STATES)} |")


if __name__ == "__main__":
    main()
