"""False alarms, and the largest errors of correct tests: `python -m benchmarks.noise [--only PART] [OUT...]`.

With no folder given, it runs two parts. `trainer` is the built-in suite under three seeds, and the pairs that it leaves
out. `scripts` is a grid of small models, precisions, optimizers, rates and seeds, for 100 steps each.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from torchtitan_lite.results.model import TestResult
from torchtitan_lite.results.storage import load_results

HERE = Path(__file__).absolute().parent
QUANTITIES = ("loss", "grad_norm", "gradient", "weights", "update")
TRAINER_SEEDS = (0, 1, 2)
MODELS = ("relu", "smooth", "convolution", "dropout", "batch_norm")
OPTIMIZERS = ("AdamW --lr 1e-4", "AdamW --lr 1e-3", "AdamW --lr 1e-2", "AdamW --lr 0.05", "SGD --lr 0.05")


def script_suite(seeds: int, first_seed: int) -> str:
    """Each combination has a reference, and two tests that must match it."""
    lines = ["[suite]", f"script = '{HERE / 'noise_model.py'}'"]
    grid = product(range(seeds), MODELS, ("float32", "bfloat16", "float16"), OPTIMIZERS)
    for number, (_, model, precision, optimizer) in enumerate(grid, first_seed):
        name = f"{model}-{precision}-{optimizer.replace(' --lr ', '-')}-{number}"
        args = f"{model} --precision {precision} --optimizer {optimizer} --seed {number}"
        # Dropout and batch norm see their own rank's batch, so only the same split can match.
        splits = [(1, " --by-hand")] + ([] if model in ("dropout", "batch_norm") else [(2 + number % 2, "")])
        lines += ["[[test]]", f"name = '{name}'", "ngpu = 1", f"args = '{args}'", f"tags = '{precision}'"]
        for ranks, more in splits:
            lines += ["[[test]]", f"name = '{name}-on{ranks}'", f"ngpu = {ranks}", f"args = '{args}{more}'"]
            lines += [f"matches = '{name}'", f"tags = '{precision}'"]
    return "\n".join(lines)


def run_parts(out: Path, parts: Sequence[str], seeds: int, first_seed: int) -> list[Path]:
    flags = {}
    if "trainer" in parts:
        flags = {out / f"seed{seed}": ["--override", f"--training.seed {seed}"] for seed in TRAINER_SEEDS}
        flags[out / "pairs"] = ["--suite", str(HERE / "pairs.toml")]
    if "scripts" in parts:
        out.mkdir(parents=True, exist_ok=True)
        (out / "scripts.toml").write_text(script_suite(seeds, first_seed))
        flags[out / "scripts"] = ["--suite", str(out / "scripts.toml")]
    for folder, args in flags.items():
        subprocess.run([sys.executable, "-m", "torchtitan_lite", "run", str(folder), "--ngpu", "8", *args])
    return list(flags)


def report(tests: Sequence[TestResult]) -> int:
    """The largest share of a tolerance shows how near a false alarm came, in the comparison that decided."""
    nearest: dict[tuple[str, str], tuple[float, str]] = {}
    for test in tests:
        for series in (s for c in test.comparisons if c.check == "matches" for s in c.series):
            key, share = (series.tolerance_source, series.quantity), max(filter(None, series.errors), default=0.0)
            nearest[key] = max(nearest.get(key, (0.0, "")), (share / series.tolerance, test.name))
    print("| Tolerance | Quantity | Largest share of it | In |\n|---|---|---|---|")
    for (source, quantity), (share, name) in sorted(nearest.items()):
        if quantity in QUANTITIES:
            print(f"| {source} | {quantity} | {share:.1e} | {name} |")
    checks = [(test, check) for test in tests for check in test.checks if check.name == "matches" and test.comparisons]
    short = [test.name for test, check in checks if len(check.step_numbers) < len(test.steps)]
    alarms = [test.name for test in tests if test.status not in ("passed", "xfailed")]
    print(f"\n{len(tests)} tests ran, {len(checks)} of them with a reference")
    print(f"{len(short)} were not compared to their last step: {', '.join(short) or 'none'}")
    print(f"{len(alarms)} did not pass: {', '.join(alarms) or 'none'}")
    return int(bool(alarms or short))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="OUT", help="report on these, and run nothing")
    parser.add_argument("--only", choices=["trainer", "scripts"])
    parser.add_argument("--seeds", type=int, default=5, help="for each combination of the scripts' grid")
    parser.add_argument("--first-seed", type=int, default=0, help="of the scripts' grid")
    args = parser.parse_args()
    parts = [args.only] if args.only else ["trainer", "scripts"]
    folders = args.folders or run_parts(Path("outputs/noise"), parts, args.seeds, args.first_seed)
    return report([test for folder in folders for test in load_results(folder).tests if test.status != "skipped"])


if __name__ == "__main__":
    sys.exit(main())
