"""Runs the planted faults, and prints what catches each: `python -m benchmarks.detection [OUT]`."""

import subprocess
import sys
from pathlib import Path

from benchmarks.faults.catalogue import FAULTS, caught_as_planned, failed_checks, first_step, suite_text
from torchtitan_lite.results.model import TestResult
from torchtitan_lite.results.storage import load_results


def first_step_of_loss_divergence(result: TestResult) -> int | None:
    """The loss alone is given the same references and the same tolerance as our checks."""
    steps = (
        step
        for comparison in result.comparisons
        for series in comparison.series
        if series.quantity == "loss"
        for step, error in enumerate(series.errors, 1)
        if error is None or error > series.tolerance
    )
    return min(steps, default=None)


def main(out: Path) -> int:
    out.mkdir(parents=True, exist_ok=True)
    (out / "faults.toml").write_text(suite_text(FAULTS), encoding="utf-8")
    command = [sys.executable, "-m", "torchtitan_lite", "run", str(out), "--suite", str(out / "faults.toml")]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode not in (0, 1):
        return 2
    results = {result.name: result for result in load_results(out).tests}
    by_exit_code = by_loss = by_us = 0
    print("| Planted fault | Exit code | Loss alone | Our checks |\n|---|---|---|---|")
    for fault in FAULTS:
        result = results[fault.name]
        exits = any(code for job in result.jobs for code in job.exit_codes)
        loss_step, step = first_step_of_loss_divergence(result), first_step(result)
        checks = ", ".join(f"`{name}`" for name in failed_checks(result)) or "missed"
        cells = ["caught" if exits else "missed", f"step {loss_step}" if loss_step else "missed"]
        print(f"| {fault.description} | {' | '.join(cells)} | {f'step {step}: ' if step else ''}{checks} |")
        by_exit_code += exits
        by_loss += loss_step is not None
        by_us += caught_as_planned(fault, result)
    print(f"| **Caught, of {len(FAULTS)}** | **{by_exit_code}** | **{by_loss}** | **{by_us}** |")
    return int(by_us < len(FAULTS))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "outputs/detection").absolute()))
