"""`titan-test bisect`."""

import argparse
from dataclasses import replace
from pathlib import Path

from torchtitan_lite.bisect import Bisection, Found
from torchtitan_lite.cli.run import add_run_options, on_stop_signals, run_options
from torchtitan_lite.cli.selection import add_selection_arguments, criteria_from, note_unused_suites, select_one
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import REPORT
from torchtitan_lite.core.text import one_line, printable
from torchtitan_lite.report import wording
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.findings import failure_fields
from torchtitan_lite.report.terminal import TerminalReporter, print_fields
from torchtitan_lite.runner.against.git import Repository
from torchtitan_lite.runner.against.sides import find_repository
from torchtitan_lite.runner.options import Against
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import load_tests

_STYLES = {"good": "green", "bad": "bold red", "skip": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="TEST", help="a test that changed, or that fails")
    add("--good", required=True, metavar="REV", help="a revision at which it trains as it should")
    add("--bad", default="HEAD", metavar="REV", help="a later one at which it does not (default %(default)s)")
    add("--only-failures", action="store_true", help="look for a failure, and let commits change the training")
    add(
        "--out",
        type=Path,
        default=Path("outputs", "bisect"),
        metavar="DIR",
        help="the output folder, which ends up with the first bad commit's run (default %(default)s)",
    )
    add_selection_arguments(parser)
    add_run_options(parser, can_compare=False)
    parser.epilog = "Exits 0 when it finds the commit, 1 when --bad is not bad, and 3 when it had to skip candidates."


def execute(args: argparse.Namespace) -> int:
    note_unused_suites(args)
    selection = select_one(load_tests(args.suite, args.config_dir), criteria_from(args), args.name)
    [test] = selection.tests
    if test.xfail or test.fake_world or test.expect.steps == 0:
        raise UsageError(f"{test.name!r} is marked xfail or trains nothing, so its revisions cannot be compared")
    repository = find_repository(selection.tests, "bisect")
    bad = repository.commit(args.bad, "--bad")
    good = repository.merge_base(args.good, "--good", bad)
    if good == bad:
        raise UsageError(f"--good {args.good} is not older than --bad {args.bad}, so no commit lies between them")
    against = Against(good, None, (test.name,) if args.only_failures else (), tuple(args.override), args.config_dir)
    runner, screen = Runner(replace(run_options(args, args.out), against=against)), Screen()

    def say(label: str, text: str) -> None:
        screen.say(screen.text(label.ljust(7), _STYLES.get(label, "bold")), " ", text)

    with on_stop_signals(runner.interrupt), runner, TerminalReporter(verbose=True) as reporter:
        listener = reporter if args.verbose else lambda event: None
        found = Bisection(repository, selection, runner, args.out.absolute(), against, say, listener).run(good, bad)
    screen.say()
    if found is None:
        screen.say(one_line(f"{test.name} neither changed nor fails at {args.bad}. Uncommitted changes are left out."))
        return 1
    _print_conclusion(screen, repository, found, args.out)
    return 3 if found.skipped else 0


def _print_conclusion(screen: Screen, repository: Repository, found: Found, out: Path) -> None:
    def field(label: str, text: str) -> None:
        screen.say(screen.text(f"  {label:<10}", "dim"), printable(text))

    title = "The first bad commit that can run is" if found.skipped else "The first bad commit is"
    screen.say(screen.text(one_line(f"{title} {repository.describe(found.commit)}"), "bold red"))
    field("commit", found.commit)
    for commit in found.skipped:
        field("or", one_line(f"{repository.describe(commit)}, which was skipped"))
    print_fields(screen, (one for one in failure_fields(found.result, out) if one[0] != "accept"))
    for index, line in enumerate(wording.diff_lines(found.result)):
        field("" if index else "diff", line)
    field("report", str(out / REPORT))
