"""`titan-test try`: a verdict on a script in one command."""

import argparse
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan_lite.cli.run import add_run_options, exit_code, on_stop_signals, run_options
from torchtitan_lite.cli.starter_suite import StarterSuite, add_script_arguments
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.text import one_line, plural

if TYPE_CHECKING:
    from torchtitan_lite.results.model import RunResult, TestResult

_UNSAVED_SUITE = ".titan-try.toml"
_CLAIMS = {
    "trained": "it trains",
    "replay": "each step's gradients are right for its inputs",
    "replicas": "the ranks hold the same weights",
    "matches": "it trains the same as on one rank",
    "lint:same_data": "no data-parallel ranks read the same samples",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, default=Path("outputs/try"), metavar="DIR", help="the output folder (default %(default)s)")
    add("--write", type=Path, metavar="FILE", help="save the suite as this .toml file")
    add_run_options(parser)


def execute(args: argparse.Namespace) -> int:
    from torchtitan_lite.report.github import publish
    from torchtitan_lite.report.terminal import TerminalReporter
    from torchtitan_lite.results.events import Notice
    from torchtitan_lite.runner.machine import find_gpus
    from torchtitan_lite.runner.run import Runner
    from torchtitan_lite.runner.selection import Criteria, load_tests, select

    starter = StarterSuite.from_arguments(args)
    file: Path = args.write or args.out / _UNSAVED_SUITE
    if file.suffix.lower() != ".toml":
        raise UsageError(f"--write {file}: the name of a suite file must end in .toml")
    has_too_few_gpus = args.device == "auto" and args.launcher != "slurm" and 0 < len(find_gpus()) < args.ngpu
    if has_too_few_gpus:
        args.device = "cpu"
    command: tuple[str, ...] = ("titan-test", "run", str(args.out), "--suite", str(file), "--ngpu", str(args.ngpu))
    command += () if args.device == "auto" else ("--device", args.device)
    runner = Runner(replace(run_options(args, args.out), rerun=command))
    unproved: list[str] = []
    with on_stop_signals(runner.interrupt), runner:
        starter.write(file, overwrite=not args.write)
        while True:
            with TerminalReporter(args.verbose) as reporter:
                if has_too_few_gpus:
                    reporter(Notice(f"There are fewer GPUs than the {args.ngpu} ranks, so the ranks run on the CPU."))
                result = runner.run(select(load_tests([file]), Criteria(ngpu=args.ngpu)), reporter)
                ranks = _count_ranks(result.tests[-1], args.out)
                if runner.interrupted or not (change := _better_suite(starter, result, ranks)):
                    break
                starter, why = change
                reporter(Notice(f"Trying again, because {why}."))
            unproved = [f"{_CLAIMS['matches']}: {why}"] if starter.tests == "alone" else []
            starter.write(file, overwrite=True)
    publish(result)
    if not runner.interrupted:
        _print_conclusion(starter, result, ranks, unproved, shlex.join(command) if args.write else None)
    return exit_code(runner, result)


def _count_ranks(test: "TestResult", out: Path) -> int:
    """A script's own workers count as ranks."""
    records = JobFolders(out / (test.folder or test.name), 1).records
    return max(test.ngpu, len({file.name.partition(".")[0] for file in records.glob("rank*")}))


def _better_suite(starter: StarterSuite, result: "RunResult", ranks: int) -> tuple[StarterSuite, str] | None:
    """Another suite and the reason for it, when the result shows that this one does not fit the script."""
    first, last = result.tests[0], result.tests[-1]
    if starter.tests == "spawning" and ranks == 1 < starter.ngpu:
        return replace(starter, tests="compared"), "the script did not start several workers of its own"
    if first is not last and first.status == "failed" and not first.steps and last.steps:
        return replace(starter, tests="alone"), f"the script does not train on one rank ({first.reason})"
    return None


def _print_conclusion(
    starter: StarterSuite, result: "RunResult", ranks: int, unproved: list[str], saved_as: str | None
) -> None:
    from torchtitan_lite.report.console import Screen

    test = result.tests[-1]
    # One rank proves nothing about ranks, and only one kind of suite has a one-rank test to compare with.
    claims = (
        ("trained", "replay")
        if ranks == 1
        else _CLAIMS.keys() - ({"matches"} if starter.tests != "compared" else set())
    )
    outcomes = {check.name: check for check in test.checks if check.name in claims}
    not_checked = [
        f"{_CLAIMS[name]}: {check.detail.removeprefix('not checked: ')}"
        for name, check in outcomes.items()
        if check.passed is None
    ]
    proved = [_CLAIMS[name] for name, check in outcomes.items() if check.passed]
    sections = {
        f"Proved, for {plural(len(test.steps), 'step')} on {plural(ranks, 'rank')}": proved,
        "Failed": [f"{one.name}: {one.reason}" for one in result.tests if one.status != "passed"],
        "Lints": [f"{lint.id}: {lint.detail}" for lint in test.lints if f"lint:{lint.id}" not in outcomes],
        "Not proved": [*not_checked, *unproved, *_never_tested(starter, test, ranks)],
        "Next": list(_next_steps(result, saved_as)),
    }
    screen = Screen()
    screen.say()
    for title, lines in sections.items():
        if lines:
            screen.say(screen.text(title, "bold"))
        for line in lines:
            screen.say(f"  - {one_line(line, 1000)}")


def _never_tested(starter: StarterSuite, test: "TestResult", ranks: int) -> Iterator[str]:
    if not test.checks:
        yield "anything about its training: the job did not finish"
        return
    if ranks == 1:
        yield "anything about several ranks: it ran on one"
    elif starter.tests == "spawning":
        yield f"{_CLAIMS['matches']}: the script chooses its own number of workers"
    passed = {check.name: check.detail for check in test.checks if check.passed}
    # Replay accepts one factor on every gradient, such as a sum over the ranks in place of a mean.
    if "matches" not in passed and (factor := re.search(r"the gradients are .* can judge", passed.get("replay", ""))):
        yield f"the scale of the gradients is right: {factor[0]}"
    yield "it resumes from a checkpoint: that needs the script's own flags"
    if test.cuda_on_cpu:
        yield "it runs on GPUs: the CPU stood in for CUDA (cuda_on_cpu)"


def _next_steps(result: "RunResult", saved_as: str | None) -> Iterator[str]:
    test = result.tests[-1]
    if not any(one.steps for one in result.tests):
        yield "make it reach its first step: put the script's arguments after --, and add --verbose to see its output"
    elif any(one.status != "passed" for one in result.tests):
        yield "fix the failure, and try again; report.html in the output folder has the details"
    elif len(result.tests) > 1 and any(check.name == "matches" and check.passed is None for check in test.checks):
        yield "make the two tests comparable as said above; {ngpu} in an argument becomes the number of ranks"
    if saved_as:
        yield f"fill in the resume test of the saved suite, and run the suite with: {saved_as}"
    else:
        yield "add --write FILE.toml to save these tests as a suite, which has a resume test to fill in"
