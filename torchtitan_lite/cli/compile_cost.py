"""`titan-test compile-cost`."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from torchtitan_lite.compile_cost.counts import (
    Expected,
    Point,
    load_expected,
    measure,
    over_expected,
    save_expected,
    superlinear_growth,
)
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.text import one_line
from torchtitan_lite.report.console import Screen

DEFAULT_FILE = Path("compile_cost.json")
_LONGEST_TIMEOUT = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--update", action="store_true", help="write the counts as the expected ones")
    add("--expected", type=Path, metavar="FILE", help=f"the expected counts (default: ./{DEFAULT_FILE})")
    add(
        "--benchmarks",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a .py file with your own benchmarks",
    )
    add("--only", action="append", default=[], metavar="NAME", help="names or globs, repeatable or comma-separated")
    add("--count", choices=("auto", "instructions", "calls"), default="auto", help="what to count (default: auto)")
    add("--timeout", type=float, default=900, metavar="S", help="each benchmark's deadline (default: %(default)s)")
    parser.epilog = "Exits 1 when a count is above the expected one, or grows faster than its graph."


def execute(args: argparse.Namespace) -> int:
    path = args.expected or DEFAULT_FILE
    _refuse_bad_flags(args, path)
    must_exist = args.expected and not args.update
    expected = load_expected(path) if path.exists() or must_exist else Expected(version=1)
    names = [name.strip() for value in args.only for name in value.split(",")]
    screen = Screen()
    failed = []
    with measure(args.benchmarks, names, args.count, args.timeout) as (key, measurements):
        screen.say(f"counting {key}")
        known = expected.counts.setdefault(key, {})
        for one in measurements:
            counts = known.get(one.name, {})
            problems = [one.error] if one.error else superlinear_growth(one.points)
            if not args.update:
                problems += over_expected(one.points, counts, expected.margin)
            screen.say(screen.text(f"{one.name}: {'FAILED' if problems else 'ok'}", "bold"))
            for point in one.points:
                screen.say(f"  {_describe(point, counts, expected.margin)}")
            for problem in problems:
                screen.say(f"  {one_line(problem)}")
            if problems:
                failed.append(one.name)
            else:
                known[one.name] = {point.size: point.cost for point in one.points}
    if args.update and known:
        save_expected(path, expected)
        screen.say(f"wrote {path}" + (", without the counts of what failed" if failed else ""))
    screen.say(f"failed: {', '.join(failed)}" if failed else "passed")
    return 1 if failed else 0


def _refuse_bad_flags(args: argparse.Namespace, path: Path) -> None:
    if not 0 < args.timeout <= _LONGEST_TIMEOUT:
        raise UsageError(f"--timeout must be above 0 and at most {_LONGEST_TIMEOUT}, not {args.timeout:g}")
    if args.update and not path.parent.is_dir():
        raise UsageError(f"{path}: cannot write it: its folder does not exist")
    for file in args.benchmarks:
        if file.suffix != ".py" or not file.is_file():
            raise UsageError(f"{file}: not a Python file")


def _describe(point: Point, counts: Mapping[int, int], margin: float) -> str:
    row = f"size {point.size:<3} {point.nodes:>5,} nodes {point.cost:>15,}"
    if point.size not in counts:
        return f"{row}  not compared: no expected count yet"
    change = point.cost / counts[point.size] - 1
    return f"{row}  {change:+.2%}" + (", lower than expected: --update keeps the gain" if change < -margin else "")
