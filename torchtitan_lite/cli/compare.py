"""`titan-test compare`."""

import argparse
import sys
from pathlib import Path

from torchtitan_lite.compare.runs import compare_runs
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import RESULTS
from torchtitan_lite.report.comparison import print_comparison, render_comparison
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.files import write_each
from torchtitan_lite.results.storage import load_results

PAGE = "compare.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", type=Path, help="the earlier output folder, or its results.json")
    parser.add_argument(
        "new", metavar="NEW", type=Path, help=f"the later output folder, or its results.json; {PAGE} is written there"
    )
    parser.epilog = "Exits 1 when a status, the numerics, a compile count or the collectives per step regressed."


def execute(args: argparse.Namespace) -> int:
    old, new = load_results(args.old), load_results(args.new)
    if old.is_fake_world != new.is_fake_world:
        fake, real = (args.old, args.new) if old.is_fake_world else (args.new, args.old)
        problem = f"{fake} ran under --fake-world and trained nothing, and {real} did not"
        raise UsageError(f"{problem}; compare two runs of one kind")
    # A results file under another name is a copy, and the folders beside it may be a later run's.
    outs = [
        path if path.is_dir() else path.parent for path in (args.old, args.new) if path.is_dir() or path.name == RESULTS
    ]
    comparison = compare_runs(old, new, (outs[0], outs[1]) if len(outs) == 2 else None)
    if not comparison.pairs:
        raise UsageError(f"{args.old} and {args.new} have no test in common")
    screen = Screen()
    print_comparison(screen, comparison)

    folder = args.new if args.new.is_dir() else args.new.parent
    runs = [(args.old, old), (args.new, new)]
    if warnings := write_each(folder, {PAGE: lambda: render_comparison(comparison, runs, folder)}):
        print(f"warning: {warnings[0]}", file=sys.stderr)
    else:
        screen.say(f"page: {folder / PAGE}")
    return 1 if comparison.with_effect("regression") else 0
