"""`make gpu-check`: tries this project on the machine's GPUs, and writes one report for a bug report.

Arguments that it does not know go to the main job, such as `--test NAME`.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.secrets import redact
from torchtitan_lite.results.model import PROBLEMS
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.machine import find_gpus

ROOT = Path(__file__).resolve().parent.parent
TITAN_TEST = [sys.executable, "-m", "torchtitan_lite"]
# In seconds from the start, so that a part also gets the time that earlier parts left.
DOCTOR_ENDS, MAIN_JOB_ENDS, TESTS_END = 200, 440, 560
SECONDS_TO_STOP = 20
_STARTED = time.monotonic()


def run(command: list[str], ends: float) -> tuple[int | None, str]:
    """The exit code, or None if its time ran out, and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            code = process.wait(_STARTED + ends - time.monotonic())
        except subprocess.TimeoutExpired:
            code = None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)  # As with Ctrl-C, a run still writes its reports.
                try:
                    process.wait(SECONDS_TO_STOP)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return code, output.read()


def passed_in_part(out: Path) -> bool:
    try:
        statuses = {test.status for test in load_results(out).tests} - {"interrupted", "skipped"}
    except UsageError:
        return False
    return bool(statuses) and statuses.isdisjoint(PROBLEMS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", choices=["cuda", "simulated"], default="cuda")
    args, selection = parser.parse_known_args()
    out, device = args.out.absolute(), ["--device", args.device]
    try:
        ranks = min(len(find_gpus()), 4) if args.device == "cuda" else 4
    except UsageError as error:
        sys.exit(str(error))
    if not ranks:
        sys.exit("torch sees no GPU. `titan-test doctor --device cuda` says why, and DEVICE=simulated needs none.")
    out.mkdir(parents=True, exist_ok=True)
    (out / "main" / "results.json").unlink(missing_ok=True)  # An earlier pass must not count.
    main_job = ["run", str(out / "main"), *device, "--ngpu", str(ranks), *selection]
    parts = {
        "doctor": ([*TITAN_TEST, "doctor", *device], DOCTOR_ENDS),
        "The main job": ([*TITAN_TEST, *main_job], MAIN_JOB_ENDS),
    }
    if args.device == "cuda":
        parts["The tests marked gpu"] = [sys.executable, "-m", "pytest", "-xq", "-rs", "-m", "gpu"], TESTS_END
    summary, details, is_good = [], [], True
    for name, (command, ends) in parts.items():
        print(f"{name} ...", flush=True)
        code, output = run(command, ends)
        if code is None and name == "The main job" and passed_in_part(out / "main"):
            verdict = "passed as far as its time allowed"
        elif code is None and "pytest" in command:  # It would have ended at a failure.
            verdict = "no failure before its time ran out"
        else:
            verdict = "passed" if code == 0 else "ran out of time" if code is None else f"failed, with exit code {code}"
        is_good &= verdict.startswith(("passed", "no failure"))
        summary.append(f"- {name}: {verdict}")
        details.append(f"## {name}\n\n````text\n{output.strip()}\n````\n")
    title = f"# make gpu-check on {'simulated' if args.device == 'simulated' else 'real'} GPUs\n"
    report = "\n".join([title, *summary, "", *details]).replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/")
    (out / "report.md").write_text(redact(report, os.environ), encoding="utf-8")
    print(*summary, f"The report is {out / 'report.md'}", sep="\n")
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
