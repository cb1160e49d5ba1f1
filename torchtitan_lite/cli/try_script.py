"""`titan-test try`: a verdict on a script in one command."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchtitan_lite.cli.conclusion import ON_GPUS, Conclusion, failed_to_import
from torchtitan_lite.cli.resume_search import FoundResume, find_resume
from torchtitan_lite.cli.run import (
    add_run_options,
    against_flags,
    exit_code,
    on_stop_signals,
    refuse_empty_run,
    run_options,
)
from torchtitan_lite.cli.starter_suite import StarterSuite, add_script_arguments
from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.errors import DamagedEvidence, UsageError
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.evidence.records import gpu_requests, read_job_records
from torchtitan_lite.launch.piped_input import serving_piped_input
from torchtitan_lite.launch.simulated import needs_real_gpu
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.report.github import publish
from torchtitan_lite.report.terminal import TerminalReporter
from torchtitan_lite.results.events import Listener, Notice, RunFinished, RunStarted, TestJudged
from torchtitan_lite.results.model import PROBLEMS, Finding, RunResult, TestResult
from torchtitan_lite.results.storage import save_results
from torchtitan_lite.runner.machine import find_gpus
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import Criteria, load_tests, select
from torchtitan_lite.simulated_gpu.build import BuildError
from torchtitan_lite.suite.model import Selection

_UNSAVED_SUITE = ".titan-try.toml"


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
    unproved: list[str] = []
    with on_stop_signals(runner.interrupt), serving_piped_input(), runner:
        selection = _write_and_load(starter, file, overwrite=not args.write)
        while True:
            may_use_cpu = (
                starter.simulates_gpus and args.device != "simulated" and "cuda_on_cpu" not in starter.settings
            )
            with TerminalReporter(args.verbose, with_findings=False) as reporter:
                if has_too_few_gpus:
                    where = "get simulated ones" if selection.tests[0].cuda_on_cpu else "run on the CPU"
                    reporter(Notice(f"There are fewer GPUs than the {args.ngpu} ranks, so the ranks {where}."))
                try:
                    result = runner.run(selection, _without(reporter, RunFinished))
                except BuildError as error:
                    if not may_use_cpu:
                        raise
                    better, why = replace(starter, simulates_gpus=False), str(error)
                else:
                    if runner.interrupted or not (change := _better_suite(starter, result, args.out, may_use_cpu)):
                        resume = _add_resume(runner, starter, file, result, args.out, reporter)
                        reporter(RunFinished(args.out.absolute(), result))
                        break
                    better, why = change
                leaves_gpus = starter.simulates_gpus and not better.simulates_gpus
                reporter(Notice(f"Trying {'plain CPU ranks' if leaves_gpus else 'again'}, because {why.rstrip('.')}."))
            unproved += [f"{ON_GPUS}: {why}"] * leaves_gpus
            starter = better
            selection = _write_and_load(starter, file, overwrite=True)
    publish(result)
    if not runner.interrupted:
        ranks = _count_ranks(result.tests[0], args.out)
        saved_as = shlex.join(command) if args.write else None
        Conclusion(selection.tests[0], result, ranks, resume, unproved, saved_as, args.out.absolute()).print()
    return exit_code(runner, result)


def _without(listener: Listener, *kinds: type) -> Listener:
    return lambda event: None if isinstance(event, kinds) else listener(event)


def _write_and_load(starter: StarterSuite, file: Path, overwrite: bool) -> Selection:
    starter.write(file, overwrite)
    try:
        selection = select(load_tests([file]), Criteria(ngpu=starter.ngpu))
        refuse_empty_run(selection)
    except UsageError:
        file.unlink()  # Otherwise --write would refuse the corrected command.
        raise
    return selection


def _add_resume(
    runner: Runner, starter: StarterSuite, file: Path, result: RunResult, out: Path, reporter: Listener
) -> FoundResume | Finding | None:
    """Adds a test of the script's resume to the suite and to the result. Otherwise returns why not, if that is news."""
    test, given = result.tests[0], starter.resume_args
    if starter.has_several_jobs or runner.interrupted or not test.checks or not test.steps:
        return None
    if test.status not in ("passed", "flaky", "inconclusive") and given is None:
        return Finding(what="it is tested once the script trains without a failure")
    trials: list[RunResult] = []

    def trial(keys: dict[str, Any], how: str) -> TestResult | None:
        selection = _write_and_load(replace(starter, resume=keys), file, overwrite=True)
        reporter(Notice(f"Trying a resume: {how}."))
        listener = _without(reporter, RunStarted, Notice, TestJudged, RunFinished)
        trials.append(runner.run(replace(selection, tests=selection.tests[1:]), listener))
        return None if runner.interrupted else trials[-1].tests[0]

    found: FoundResume | Finding | None = None
    try:
        found = find_resume(test, out, None if given is None else split_args(given), trial)
    finally:
        if isinstance(found, FoundResume):
            result.tests += trials[-1].tests
            result.references += trials[-1].references
            result.definitions |= trials[-1].definitions
        else:
            starter.write(file, overwrite=True)
        result.seconds += sum(one.seconds for one in trials)
        if trials:  # Each trial replaced the folder's results with its own.
            save_results(result, out)
            result.warnings += write_reports(result, out)
    return found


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
    if failed_to_import(last):
        return None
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
