"""The runner's own CPU time for N tests and for ten times as many: `python -m benchmarks.runner_cpu [--tests N]`.

One real job is recorded first. A launcher then copies its records for every test, so that no ranks compete for the
cores. Planning, judging, storing and the reports are the real ones. Imports are left out, since they would hide growth.
"""

import argparse
import gzip
import json
import tempfile
import time
from pathlib import Path

from tests.helpers import ROOT, run_suite
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.manifest import load
from torchtitan_lite.core.outcome import JobOutcome
from torchtitan_lite.launch.job import Job, JobControl
from torchtitan_lite.launch.launchers import LAUNCHERS
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import Criteria, load_tests, select

TARGET = 11


class CopyingLauncher:
    recorded: JobFolders

    def __init__(self, _settings: object) -> None:
        self._outcome = load(JobOutcome, self.recorded.outcome)
        start, _, self._rest = gzip.decompress(Path(f"{self.recorded.record_file(0)}.gz").read_bytes()).partition(b"\n")
        self._start = json.loads(start)

    def run(self, job: Job, _control: JobControl) -> JobOutcome:
        job.folders.records.mkdir(parents=True, exist_ok=True)
        start = json.dumps({**self._start, "job_id": job.probe.job_id}).encode()
        job.folders.record_file(0).write_bytes(start + b"\n" + self._rest)
        return self._outcome

    def close(self) -> None:
        """It holds nothing."""


def suite_text(tests: int) -> str:
    """All tests share one reference."""
    lines = [f"[suite]\nscript = '{ROOT}/examples/ddp/train.py'\nngpu = 1\n[[test]]\nname = 't0'"]
    return "\n".join([*lines, *(f"[[test]]\nname = 't{number}'\nmatches = 't0'" for number in range(1, tests))])


def cpu_seconds(folder: Path, tests: int) -> float:
    suite = folder / f"{tests}.toml"
    suite.write_text(suite_text(tests))
    start = time.process_time()
    with Runner(RunOptions(folder / f"out{tests}", device="cpu", launcher="copying")) as runner:
        result = runner.run(select(load_tests([suite]), Criteria()))
    seconds = time.process_time() - start
    assert all(test.status == "passed" for test in result.tests), result.tests[-1].reason
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=100)
    parser.add_argument("--recorded", type=Path, help="the folder of a passed test of one rank, instead of a new job")
    args = parser.parse_args()
    LAUNCHERS["copying"] = f"{__name__}:CopyingLauncher"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        CopyingLauncher.recorded = JobFolders(args.recorded or run_suite(folder, suite_text(1)).out / "t0")
        cpu_seconds(folder, 2)
        few, many = cpu_seconds(folder, args.tests), cpu_seconds(folder, 10 * args.tests)
    print(f"{args.tests} tests: {few:.2f} s; {10 * args.tests} tests: {many:.2f} s; {many / few:.1f} times")
    return int(many / few > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
