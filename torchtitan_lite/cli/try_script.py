"""`titan-test try`: a verdict on a script in one command."""

import argparse
import re
import shlex
import time
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from torchtitan_lite.cli.conclusion import ON_GPUS, Conclusion, failed_to_import
from torchtitan_lite.cli.resume_search import FoundResume, find_resume
from torchtitan_lite.cli.run import (
    add_run_options,
    add_watch_option,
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
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import Criteria, load_tests, select
from torchtitan_lite.simulated_gpu.build import BuildError
from torchtitan_lite.suite.model import Selection

_UNSAVED_SUITE = ".titan-try.toml"
_ASKS_FOR_THE_CPU = re.compile(
    r"(?<!\S)(--(use[-_]cpu|cpu|no[-_](cuda|gpu|accel))(=true)?(?! (false|no|0)\b)"
    r"|(--)?(\w+\.)*(device|device_type|accelerator)[= ]cpu)(?!\S)",
    re.IGNORECASE,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, default=Path("outputs/try"), metavar="DIR", help="the output folder (default %(default)s)")
    add("--write", type=Path, metavar="FILE", help="save the suite as this .toml file")
    add_watch_option(add)
    add_run_options(parser)


def execute(args: argparse.Namespace) -> int:
    as_given, starter = copy(args), StarterSuite.from_arguments(args)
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
    options = replace(run_options(args, args.out), rerun=command)
    trier = _Trier(args, file, command, has_too_few_gpus)
    if args.watch:
        _watch(as_given, options, trier)
    runner = Runner(options)
    with on_stop_signals(runner.interrupt), serving_piped_input(), runner:
        return trier.run(runner, starter)


def _watch(args: argparse.Namespace, options: RunOptions, trier: "_Trier") -> NoReturn:
    if args.write:
        raise UsageError("--watch would overwrite edits to the --write file; write it first, then use `run --watch`")
    from torchtitan_lite.cli.watch import WatchingRunner, watch

    def try_once(runner: WatchingRunner) -> None:
        with runner.loading():
            starter = StarterSuite.from_arguments(args)
        if trier.no_resume and runner.has_input_saved_since(trier.no_resume[1]):
            trier.no_resume = None
        trier.run(runner, starter)

    with serving_piped_input():
        watch(options, try_once)


@dataclass
class _Trier:
    args: argparse.Namespace
    file: Path
    command: tuple[str, ...]
    has_too_few_gpus: bool
    last_resume: FoundResume | None = None
    no_resume: tuple[Finding, int] | None = None
    """Why the last search found nothing, and when it began."""

    def run(self, runner: Runner, starter: StarterSuite) -> int:
        args, file, command, has_too_few_gpus = self.args, self.file, self.command, self.has_too_few_gpus
        unproved: list[str] = []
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
                        resume = self._resume(runner, starter, result, reporter)
                        if not (args.watch and runner.interrupted):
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

    def _resume(
        self, runner: Runner, starter: StarterSuite, result: RunResult, reporter: Listener
    ) -> FoundResume | Finding | None:
        """Under `--watch`, it starts from what the last search found."""
        if self.no_resume and result.tests[0].cached:
            return self.no_resume[0]
        began = time.time_ns()
        found = _add_resume(runner, starter, self.file, result, self.args.out, reporter, self.last_resume)
        self.last_resume = found if isinstance(found, FoundResume) else self.last_resume
        self.no_resume = (found, began) if isinstance(found, Finding) and not runner.interrupted else None
        return found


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
    runner: Runner,
    starter: StarterSuite,
    file: Path,
    result: RunResult,
    out: Path,
    reporter: Listener,
    earlier: FoundResume | None,
) -> FoundResume | Finding | None:
    """Adds a test of the script's resume to the suite and to the result. Otherwise returns why not, if that is news."""
    test, given = result.tests[0], starter.resume_args
    if starter.has_several_jobs or runner.interrupted or not test.checks or not test.steps:
        return None
    if test.status not in ("passed", "flaky", "inconclusive") and given is None:
        return Finding(what="not tested until the failure is fixed")
    trials: list[RunResult] = []

    def trial(keys: dict[str, Any], how: str) -> TestResult | None:
        selection = _write_and_load(replace(starter, resume=keys), file, overwrite=True)
        reporter(Notice(f"Trying a resume: {how}."))
        listener = _without(reporter, RunStarted, Notice, TestJudged, RunFinished)
        trials.append(runner.run(replace(selection, tests=selection.tests[1:]), listener))
        return None if runner.interrupted else trials[-1].tests[0]

    found: FoundResume | Finding | None = None
    try:
        found = find_resume(test, out, None if given is None else split_args(given), trial, earlier)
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
    if may_use_cpu and last.diagnosis and (flag := _ASKS_FOR_THE_CPU.search(" ".join(starter.args))):
        # A library may still turn to the GPUs that it sees, as for a `device_map` of "auto".
        why = f"its arguments ask for the CPU with {flag[0]}, and it did not finish beside GPUs ({last.reason})"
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
