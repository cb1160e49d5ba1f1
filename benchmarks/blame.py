"""How often each planted hang or crash names its ranks: `python -m benchmarks.blame [--times N] [runner options]`."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.helpers import titan_test
from tests.launch.faults import FAULTS, fault_entry
from torchtitan_lite.results.storage import load_results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=10)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        suite, out = Path(name, "suite.toml"), Path(name, "out")
        suite.write_text("".join(fault_entry(fault, f"{fault}-{n}") for n in range(args.times) for fault in FAULTS))
        process = titan_test("run", out, "--suite", suite, "--device", "cpu", "--jobs", 8, *flags, timeout=None)
        if process.returncode != 1:
            sys.exit(process.stderr or "no planted fault failed")
        tests = load_results(out).tests
    wrong = 0
    print("| Fault | Ranks to name | Named |\n|---|---|---|")
    for fault, expected in FAULTS.items():
        if repeats := [test for test in tests if test.name.rpartition("-")[0] == fault]:
            misses = [
                test for test in repeats if (test.status, test.culprit_ranks) != (expected.status, expected.culprits)
            ]
            print(f"| {fault} | {expected.culprits} | {len(repeats) - len(misses)} of {len(repeats)} |")
            for test in misses:
                print(f"{test.name}: {test.status}: {test.reason}", file=sys.stderr)
            wrong += len(misses)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
