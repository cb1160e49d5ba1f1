"""The largest errors of correct tests, by precision: `python -m benchmarks.noise [OUT...]`.

With no folder given, it first runs the whole matrix under three seeds, and then the pairs that the matrix leaves out.
"""

import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from torchtitan_lite.results.storage import load_results

QUANTITIES = ("loss", "grad_norm", "gradient", "weights", "update")
SEEDS = (0, 1, 2)


def run_everything(out: Path) -> list[Path]:
    flags = {out / f"seed{seed}": ["--override", f"--training.seed {seed}"] for seed in SEEDS}
    flags[out / "pairs"] = ["--suite", str(Path(__file__).with_name("pairs.toml"))]
    for folder, args in flags.items():
        subprocess.run([sys.executable, "-m", "torchtitan_lite", "run", str(folder), "--ngpu", "8", *args])
    return list(flags)


def main(folders: Sequence[Path]) -> int:
    tests = [test for folder in folders for test in load_results(folder).tests if test.status != "skipped"]
    largest: dict[tuple[str, str], tuple[float, float, str]] = {}
    for test in tests:
        precision = next((name for name in ("float8", "bfloat16") if name in test.features), "float32")
        for series in (s for c in test.comparisons if c.check == "matches" for s in c.series):
            key = precision, "grad_norm" if series.quantity == "clipped_grad_norm" else series.quantity
            error = max(error for error in series.errors if error is not None)
            largest[key] = max(largest.get(key, (0.0, 0.0, "")), (error, series.tolerance, test.name))
        # The update is compared at one step only, so it has no series.
        for check in test.checks:
            if found := re.search(r"update (\S+) \(limit (\S+?)\)", check.detail):
                key = precision, "update"
                largest[key] = max(largest.get(key, (0.0, 0.0, "")), (float(found[1]), float(found[2]), test.name))
    print("| Precision | Quantity | Tolerance | Largest error | In |\n|---|---|---|---|---|")
    for (precision, quantity), (error, tolerance, name) in sorted(largest.items()):
        if quantity in QUANTITIES:
            print(f"| {precision} | {quantity} | {tolerance:g} | {error:.1e} | {name} |")
    alarms = [test.name for test in tests if test.status not in ("passed", "xfailed")]
    print(f"\n{len(tests)} tests ran; {len(alarms)} did not pass: {', '.join(alarms) or 'none'}")
    return int(bool(alarms))


if __name__ == "__main__":
    sys.exit(main([Path(arg) for arg in sys.argv[1:]] or run_everything(Path("outputs/noise"))))
