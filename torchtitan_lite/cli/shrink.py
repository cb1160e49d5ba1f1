"""`titan-test shrink`."""

import argparse
from pathlib import Path

from torchtitan_lite.cli.run import add_run_options, on_stop_signals, run_options
from torchtitan_lite.cli.selection import add_selection_arguments, criteria_from, note_unused_suites, select_one
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import load_tests
from torchtitan_lite.shrink import ShrinkTarget, Trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="TEST", help="a test that fails")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("outputs", "shrink"),
        metavar="DIR",
        help="the output folder, which ends up with the smallest failing run (default %(default)s)",
    )
    add_selection_arguments(parser)
    add_run_options(parser, can_compare=False)


def execute(args: argparse.Namespace) -> int:
    note_unused_suites(args)
    target = _target(args)

    runner = Runner(run_options(args, args.out))
    with on_stop_signals(runner.interrupt), runner:
        is_confirmed = Trials(target, runner, args.verbose).run()
    return 130 if runner.interrupted else 0 if is_confirmed else 1


def _target(args: argparse.Namespace) -> ShrinkTarget:
    tests, criteria = load_tests(args.suite, args.config_dir), criteria_from(args)
    [test] = select_one(tests, criteria, args.name).tests
    return ShrinkTarget(test.name, tests, criteria)
