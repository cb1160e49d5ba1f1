"""What the runner costs besides the jobs: `python -m benchmarks.overheads [MEASURE]...`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.speed import spread
from benchmarks.time_spent import cpu_seconds_by_rank
from torchtitan_lite.evidence.load import read_evidence
from torchtitan_lite.results.storage import load_results

COMMAND = [sys.executable, "-m", "torchtitan_lite"]
TIMED_STEPS = Path(__file__).with_name("timed_steps.py")
TIMED_SUITE = f"[[test]]\nname = 'timed'\nngpu = 1\nscript = '{TIMED_STEPS}'\nargs = ['{{output_dir}}/step_seconds']\n"
ROUNDS = 5
EMPTY_JOBS = 20
EMPTY_JOB = "import torch.distributed as dist\ndist.init_process_group('gloo')\ndist.destroy_process_group()\n"


def start(folder: Path) -> None:
    """Ranks that only join their group. The warm time is what each further test adds to a run, with its verdict."""
    (folder / "empty.py").write_text(EMPTY_JOB)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "4", "empty.py"]

    def ours(tests: int) -> float:
        entries = "".join(f"[[test]]\nname = 'empty{number}'\n" for number in range(tests))
        (folder / "suite.toml").write_text("[suite]\nscript = 'empty.py'\nexpect = { steps = 0 }\n" + entries)
        return _timed([*COMMAND, "run", "out", "--suite", "suite.toml", "--jobs", "1", "--device", "cpu"], folder)

    cold, warm = [], []
    for _ in range(ROUNDS):
        cold.append(_timed(torchrun, folder))
        warm.append((ours(1 + EMPTY_JOBS) - ours(1)) / EMPTY_JOBS)
    ratios = [theirs / seconds for theirs, seconds in zip(cold, warm, strict=True)]
    print(f"An empty job: torchrun {spread(cold, 1)} s, warm {spread(warm, 3)} s, {spread(ratios, 0)} times faster")


def _timed(command: list[str], folder: Path) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def _timings(folder: Path) -> list[float]:
    return [float(text) for text in (folder / "out/timed/step_seconds").read_text().split()]


def probe(folder: Path) -> None:
    """The same script with and without the probe, in turns.

    A shared machine's speed drifts by more than the probe costs. So a step is timed relative to the products
    after it, in which the probe has no hook.
    """
    suite, timings = folder / "suite.toml", folder / "step_seconds"
    suite.write_text(TIMED_SUITE)
    plain, probed = [], []
    for _ in range(ROUNDS):
        subprocess.run([sys.executable, TIMED_STEPS, timings], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        plain.append([float(text) for text in timings.read_text().split()])
        args = ["run", folder / "out", "--suite", suite, "--launcher", "torchrun"]  # A new interpreter on both sides.
        subprocess.run([*COMMAND, *args], check=True, capture_output=True)
        probed.append(_timings(folder))
    added = [100 * (after[1] / before[1] - 1) for before, after in zip(plain, probed, strict=True)]
    print(f"The probe adds {spread(added, 1)} % to steps of {spread([1000 * step for step, _ in plain], 0)} ms")


def replay(folder: Path) -> None:
    """Steps 2 to 4 of the same script, with and without replay, by the CPU time in their records."""
    entries = "[[test]]\nname = 'plain'\n[[test]]\nname = 'replayed'\nreplay = 4\n"
    head = f"[suite]\nscript = '{TIMED_STEPS}'\nargs = ['{folder / 'unused'}']\nngpu = 1\nmax_steps = 4\n"
    (folder / "suite.toml").write_text(head + entries)
    times, memory = [], []
    for _ in range(ROUNDS):
        _timed([*COMMAND, "run", "out", "--suite", "suite.toml", "--jobs", "1", "--device", "cpu"], folder)
        plain, replayed = load_results(folder / "out").tests
        assert any(check.name == "replay" and check.passed for check in replayed.checks), replayed.checks
        jobs = [plain.name, f"_references/{replayed.name}@replay"]
        [(before, _)], [(after, _)] = (cpu_seconds_by_rank(folder / "out" / job) for job in jobs)
        times.append(after / before)
        memory.append([read_evidence(folder / "out", job).peak_memory_mb or 0 for job in jobs])
    plain_mb, replayed_mb = (spread(values, 0) for values in zip(*memory, strict=True))
    print(f"A replayed step takes {spread(times, 1)} times the CPU time. Peak MB: {replayed_mb} against {plain_mb}")


def simulated(folder: Path) -> None:
    """The same script on the CPU and on a simulated GPU, in turns. The narrow model's time is mostly dispatch."""
    for width in (16, 192):
        (folder / "suite.toml").write_text(f"{TIMED_SUITE}overrides = ['{width}']\n")
        seconds: dict[str, list[float]] = {"cpu": [], "simulated": []}
        for device in ROUNDS * list(seconds):
            _timed([*COMMAND, "run", "out", "--suite", "suite.toml", "--device", device], folder)
            seconds[device].append(_timings(folder)[0])
        ratios = [slow / fast for fast, slow in zip(*seconds.values(), strict=True)]
        on_cpu = spread([1000 * step for step in seconds["cpu"]], 0)
        print(f"A step of {on_cpu} ms takes {spread(ratios, 2)} times as long on a simulated GPU")


def commands(folder: Path) -> None:
    for args in (["list"], ["--help"], ["run", "--help"], ["run", "out", "--override", "--training.stepz 3"]):
        seconds = []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            subprocess.run([*COMMAND, *args], cwd=folder, capture_output=True)
            seconds.append(time.perf_counter() - began)
        print(f"titan-test {' '.join(args)}: {spread(seconds, 2)} s")


def memory(folder: Path) -> None:
    """Measured separately from the time, because reading each process's PSS takes CPU time."""
    for state in ("empty", "warm"):
        peak, args = 0, ["run", folder / "out", "--device", "cpu", "--compile-cache", folder / "cache"]
        with psutil.Popen([*COMMAND, *args], stdout=subprocess.DEVNULL) as runner:
            while runner.poll() is None:
                peak = max(peak, sum(map(_pss, [runner, *runner.children(recursive=True)])))
                time.sleep(0.5)
        print(f"Peak PSS of the main job, {state} cache: {peak / 1e9:.2f} GB (exit code {runner.returncode})")


def _pss(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_full_info().pss)
    return 0


if __name__ == "__main__":
    measures = {
        "start": start,
        "probe": probe,
        "replay": replay,
        "simulated": simulated,
        "commands": commands,
        "memory": memory,
    }
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](Path(scratch))
