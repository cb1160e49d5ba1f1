"""`titan-test try`: a verdict on a script in one command."""

import argparse
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torchtitan_lite.cli.run import add_run_options, exit_code, on_stop_signals, refuse_empty_run, run_options
from torchtitan_lite.cli.starter_suite import StarterSuite, add_script_arguments
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.text import one_line, plural
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.github import publish
from torchtitan_lite.report.terminal import TerminalReporter
from torchtitan_lite.results.events import Notice
from torchtitan_lite.results.model import FAILURES, RunResult, StoredCheck, TestResult
from torchtitan_lite.results.steps import step_list
from torchtitan_lite.runner.machine import find_gpus
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import Criteria, load_tests, select
from torchtitan_lite.suite.model import Selection
from torchtitan_lite.suite.toml_suite import toml_value

_UNSAVED_SUITE = ".titan-try.toml"
_CLAIMS = {
    "trained": "it trains",
    "replay": "its gradients are right for its inputs",
    "replicas": "the ranks hold the same weights",
    "matches": "it trains the same as on one rank",
    "resume": "it resumes from a checkpoint",
    "lint:same_data": "no data-parallel ranks read the same samples",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, default=Path("outputs/try"), metavar="DIR", help="the output folder (default %(default)s)")
    add("--write", type=Path, metavar="FILE", help="save the suite as this .toml file")
    add_run_options(parser)


def execute(args: argparse.Namespace) -> int:
    starter = StarterSuite.from_arguments(args)
    args.ngpu = starter.ngpu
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
        selection = _write_and_load(starter, file, overwrite=not args.write)
        while True:
            with TerminalReporter(args.verbose) as reporter:
                if has_too_few_gpus:
                    reporter(Notice(f"There are fewer GPUs than the {args.ngpu} ranks, so the ranks run on the CPU."))
                result = runner.run(selection, reporter)
                ranks = _count_ranks(result.tests[-1], args.out)
                if runner.interrupted or not (change := _better_suite(starter, result, ranks)):
                    break
                starter, why = change
                reporter(Notice(f"Trying again, because {why}."))
            unproved = [f"{_CLAIMS['matches']}: {why}"] if starter.tests == "alone" else []
            selection = _write_and_load(starter, file, overwrite=True)
    publish(result)
    if not runner.interrupted:
        _print_conclusion(starter, result, ranks, unproved, shlex.join(command) if args.write else None)
    return exit_code(runner, result)


def _write_and_load(starter: StarterSuite, file: Path, overwrite: bool) -> Selection:
    starter.write(file, overwrite)
    try:
        selection = select(load_tests([file]), Criteria(ngpu=starter.ngpu))
        refuse_empty_run(selection)
    except UsageError:
        file.unlink()  # Otherwise --write would refuse the corrected command.
        raise
    return selection


def _count_ranks(test: TestResult, out: Path) -> int:
    """A script's own workers count as ranks."""
    records = JobFolders(out / (test.folder or test.name), 1).records
    return max(test.ngpu, len({file.name.partition(".")[0] for file in records.glob("rank*")}))


def _better_suite(starter: StarterSuite, result: RunResult, ranks: int) -> tuple[StarterSuite, str] | None:
    """Another suite and the reason for it, when the result shows that this one does not fit the script."""
    first, last = result.tests[0], result.tests[-1]
    if starter.tests == "spawning" and ranks == 1 < starter.ngpu:
        return replace(starter, tests="compared"), "the script did not start several workers of its own"
    if first is not last and first.status == "failed" and not first.steps and last.steps:
        return replace(starter, tests="alone"), f"the script does not train on one rank ({first.reason})"
    return None


def _print_conclusion(
    starter: StarterSuite, result: RunResult, ranks: int, unproved: list[str], saved_as: str | None
) -> None:
    test = result.tests[-1]
    steps = {step.step for step in test.steps}
    checks = [check for check in test.checks if check.name in _claims(starter, ranks)]
    proved = [check for check in checks if check.passed or (check.passed is None and check.steps)]
    is_whole = test.status == "passed" and all(check.step_numbers == steps for check in proved)
    extent = f"for {plural(len(steps), 'step')} " if is_whole else ""
    failed_lints = {check.name for check in test.checks if check.passed is False}
    sections = {
        f"Proved, {extent}on {plural(ranks, 'rank')}": [_claim(check, check.step_numbers) for check in proved],
        "Failed": [
            f"{one.name}: {one.reason}" for one in result.tests if one.status in (*FAILURES, "xfailed", "interrupted")
        ],
        "Inconclusive": [f"{one.name}: {one.reason}" for one in result.tests if one.status == "inconclusive"],
        "Lints": [f"{lint.id}: {lint.detail}" for lint in test.lints if f"lint:{lint.id}" not in failed_lints],
        "Not proved": [*_gaps(checks, steps), *unproved, *_never_tested(starter, test, ranks)],
        "Next": list(_next_steps(result, saved_as)),
    }
    screen = Screen()
    screen.say()
    for title, lines in sections.items():
        if lines:
            screen.say(screen.text(title, "bold"))
        for line in lines:
            screen.say(f"  - {one_line(line, 1000)}")


def _claims(starter: StarterSuite, ranks: int) -> set[str]:
    """One rank proves nothing about ranks, and only one kind of suite has a one-rank test to compare with."""
    if ranks == 1:
        return {"trained", "replay", "resume"}
    return _CLAIMS.keys() - ({"matches"} if starter.tests != "compared" else set())


def _claim(check: StoredCheck, steps: set[int]) -> str:
    return _CLAIMS[check.name] + (f" ({step_list(steps)})" if steps else "")


def _gaps(checks: list[StoredCheck], steps: set[int]) -> Iterator[str]:
    for check in checks:
        left_out = steps - check.step_numbers if check.steps else set()
        if check.passed is None:
            yield f"{_claim(check, left_out)}: {check.why_not_checked}"
        elif check.passed and left_out:
            yield f"{_claim(check, left_out)}: {check.name} did not cover {'them' if len(left_out) > 1 else 'it'}"


def _never_tested(starter: StarterSuite, test: TestResult, ranks: int) -> Iterator[str]:
    if not test.checks:
        yield "anything about its training: the job did not finish"
        return
    if ranks == 1:
        yield "anything about several ranks: it ran on one"
    elif starter.tests == "spawning":
        yield f"{_CLAIMS['matches']}: the script chooses its own number of workers"
    checks = {check.name: check for check in test.checks}
    # Replay accepts one factor on every gradient, such as a sum over the ranks in place of a mean.
    factor = checks["replay"].gradient_factor if "replay" in checks else None
    if factor not in (None, 1) and not ("matches" in checks and checks["matches"].passed is not None):
        seen = f"they are {factor:.4g} times the twins' mean, which only a comparison with one rank can judge"
        yield f"the scale of the gradients is right: {seen}"
    if "resume_at" not in starter.settings:
        yield f"{_CLAIMS['resume']}: that needs the script's own flags"
    if test.cuda_on_cpu:
        yield "it runs on GPUs: the CPU stood in for CUDA (cuda_on_cpu)"


def _next_steps(result: RunResult, saved_as: str | None) -> Iterator[str]:
    test = result.tests[-1]
    if result.exit_code() == 3:
        names = dict.fromkeys(check.name for one in result.tests for check in one.unchecked if check.required)
        accept = shlex.quote(f"allow_unchecked={toml_value(list(names))}")
        yield f"remove the cause of what could not be checked; to pass without that evidence, add --set {accept}"
    elif not any(one.steps for one in result.tests):
        yield "make it reach its first step: put the script's arguments after --, and add --verbose to see its output"
    elif result.exit_code():
        yield "fix the failure, and try again; report.html in the output folder has the details"
    elif len(result.tests) > 1 and any(check.name == "matches" and check.passed is None for check in test.checks):
        yield "make the two tests comparable as said above; {ngpu} in an argument becomes the number of ranks"
    if saved_as:
        yield f"fill in the resume test of the saved suite, and run the suite with: {saved_as}"
    else:
        yield "add --write FILE.toml to save these tests as a suite, which has a resume test to fill in"
