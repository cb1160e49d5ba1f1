"""`titan-test try`: a verdict on a script in one command."""

import argparse
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torchtitan_lite.cli.run import (
    add_run_options,
    against_flags,
    exit_code,
    on_stop_signals,
    refuse_empty_run,
    run_options,
)
from torchtitan_lite.cli.starter_suite import StarterSuite, add_script_arguments
from torchtitan_lite.core.errors import DamagedEvidence, UsageError
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.text import one_line, plural
from torchtitan_lite.evidence.records import gpu_requests, read_job_records
from torchtitan_lite.launch.simulated import needs_real_gpu
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.github import publish
from torchtitan_lite.report.terminal import TerminalReporter
from torchtitan_lite.results.events import Notice
from torchtitan_lite.results.model import FAILURES, PROBLEMS, RunResult, StoredCheck, TestResult
from torchtitan_lite.results.steps import step_list
from torchtitan_lite.runner.machine import find_gpus
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import Criteria, load_tests, select
from torchtitan_lite.simulated_gpu.build import BuildError
from torchtitan_lite.suite.model import Selection
from torchtitan_lite.suite.toml_suite import toml_value

_UNSAVED_SUITE = ".titan-try.toml"
_ON_GPUS = "it runs on real GPUs"
_CLAIMS = {
    "trained": "it trains",
    "replay": "its gradients are right for its inputs",
    "replicas": "the ranks hold the same weights",
    "matches": "it trains the same as on one rank",
    "unchanged": "it trains as it did before",
    "microbatches": "it trains the same without accumulation",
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
    command += against_flags(args)
    runner = Runner(replace(run_options(args, args.out), rerun=command))
    unproved: dict[str, str] = {}
    with on_stop_signals(runner.interrupt), runner:
        selection = _write_and_load(starter, file, overwrite=not args.write)
        while True:
            may_use_cpu = (
                starter.simulates_gpus and args.device != "simulated" and "cuda_on_cpu" not in starter.settings
            )
            with TerminalReporter(args.verbose) as reporter:
                if has_too_few_gpus:
                    where = "get simulated ones" if selection.tests[-1].cuda_on_cpu else "run on the CPU"
                    reporter(Notice(f"There are fewer GPUs than the {args.ngpu} ranks, so the ranks {where}."))
                try:
                    result = runner.run(selection, reporter)
                except BuildError as error:
                    if not may_use_cpu:
                        raise
                    better, why = replace(starter, simulates_gpus=False), str(error)
                else:
                    if runner.interrupted or not (change := _better_suite(starter, result, args.out, may_use_cpu)):
                        break
                    better, why = change
                leaves_gpus = starter.simulates_gpus and not better.simulates_gpus
                reporter(Notice(f"Trying {'plain CPU ranks' if leaves_gpus else 'again'}, because {why.rstrip('.')}."))
            if leaves_gpus:
                unproved[_ON_GPUS] = why
            starter = better
            selection = _write_and_load(starter, file, overwrite=True)
    publish(result)
    if not runner.interrupted:
        ranks, gaps = _count_ranks(result.tests[-1], args.out), [f"{claim}: {why}" for claim, why in unproved.items()]
        _print_conclusion(starter, result, ranks, gaps, shlex.join(command) if args.write else None)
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


def _first_job(test: TestResult, out: Path) -> JobFolders:
    return JobFolders(out / (test.folder or test.name), 1)


def _count_ranks(test: TestResult, out: Path) -> int:
    """A script's own workers count as ranks. One that was ended early has an exit code, but no records."""
    recorded = {file.name.partition(".")[0] for file in _first_job(test, out).records.glob("rank*")}
    return max(test.ngpu, len(recorded), *(len(job.exit_codes) for job in test.jobs))


def _better_suite(
    starter: StarterSuite, result: RunResult, out: Path, may_use_cpu: bool
) -> tuple[StarterSuite, str] | None:
    """Another suite and the reason for it, when the result shows that this one does not fit the script."""
    last = result.tests[-1]
    if may_use_cpu and (test := _spoiled_by_default_gpu(result, out)):
        why = f"the script asks for no GPU, and did not pass where torch chose one by default ({test.reason})"
        return replace(starter, simulates_gpus=False), why
    if starter.spawns:
        workers = _count_ranks(last, out)
        if workers == 1 < starter.ngpu and not needs_real_gpu(last.diagnosis):
            return replace(starter, spawns=False), "the script did not start several workers of its own"
        if workers > starter.ngpu and not starter.has_counted_workers:  # It may start two workers for each GPU.
            why = "the script chooses its own number of workers"
            return replace(starter, has_counted_workers=True, ngpu=workers), why
    return None


def _spoiled_by_default_gpu(result: RunResult, out: Path) -> TestResult | None:
    """A test that did not pass on simulated GPUs, which only torch's defaults turned to."""
    if not (problems := [test for test in result.tests if test.status in PROBLEMS]):
        return None
    try:
        requests = gpu_requests(read_job_records(_first_job(test, out)) for test in result.tests)
    except DamagedEvidence:
        return None
    if not requests or "program" in requests:
        return None
    # torch's default backend refuses the CPU's tensors, also after steps that trained on the CPU.
    refuses = "default_backend" in requests
    return next((test for test in problems if test.device == "simulated" or (refuses and test.diagnosis)), None)


def _print_conclusion(
    starter: StarterSuite, result: RunResult, ranks: int, unproved: list[str], saved_as: str | None
) -> None:
    test = result.tests[-1]
    steps = {step.step for step in test.steps}
    checks = [check for check in test.checks if check.name in _claims(ranks)]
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


def _claims(ranks: int) -> set[str]:
    """One rank proves nothing about ranks."""
    return {"trained", "replay", "microbatches", "resume", "unchanged"} if ranks == 1 else set(_CLAIMS)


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
    checks = {check.name: check for check in test.checks}
    # Replay accepts one factor on every gradient, such as a sum over the ranks in place of a mean.
    factor = checks["replay"].gradient_factor if "replay" in checks else None
    if factor not in (None, 1) and not ("matches" in checks and checks["matches"].passed is not None):
        seen = f"they are {factor:.4g} times the twins' mean, which only a comparison with one rank can judge"
        yield f"the scale of the gradients is right: {seen}"
    if "resume_at" not in starter.settings:
        yield f"{_CLAIMS['resume']}: that needs the script's own flags"
    if test.cuda_on_cpu:
        yield f"{_ON_GPUS}: simulated ones cannot show stream races, kernels' numerics or memory limits"


def _next_steps(result: RunResult, saved_as: str | None) -> Iterator[str]:
    test = result.tests[-1]
    if any(needs_real_gpu(one.diagnosis) for one in result.tests):
        yield "turn off what needs a real GPU, or try on a machine that has GPUs"
    elif result.exit_code() == 3:
        names = dict.fromkeys(check.name for one in result.tests for check in one.unchecked if check.required)
        accept = shlex.quote(f"allow_unchecked={toml_value(list(names))}")
        yield f"remove the cause of what could not be checked; to pass without that evidence, add --set {accept}"
    elif not any(one.steps for one in result.tests):
        yield "make it reach its first step: put the script's arguments after --, and add --verbose to see its output"
    elif result.exit_code():
        yield "fix the failure, and try again; report.html in the output folder has the details"
    elif any(check.name == "matches" and check.passed is None for check in test.checks):
        yield "if one rank needs other arguments, such as its batch size, give them with --reference-args"
    if saved_as:
        yield f"fill in the resume test of the saved suite, and run the suite with: {saved_as}"
    else:
        yield "add --write FILE.toml to save these tests as a suite, which has a resume test to fill in"
