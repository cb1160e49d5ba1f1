"""`titan-test run`."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from torchtitan_lite.cli.selection import (
    add_selection_arguments,
    count_up_to,
    note_unused_suites,
    number_or_nan,
    select_tests,
    selection_flags,
)
from torchtitan_lite.core.devices import DEVICE_CHOICES, DEVICE_HELP
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import RESULTS
from torchtitan_lite.core.text import one_line
from torchtitan_lite.launch.command import torchrun_command
from torchtitan_lite.launch.launchers import LAUNCHERS
from torchtitan_lite.report.github import publish
from torchtitan_lite.report.terminal import TerminalReporter
from torchtitan_lite.results.model import RunResult
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner import options as defaults
from torchtitan_lite.runner.against.sides import find_repository
from torchtitan_lite.runner.machine import find_devices
from torchtitan_lite.runner.options import Against, RunOptions
from torchtitan_lite.runner.plan import build_jobs, plan_tests
from torchtitan_lite.runner.reuse import earlier_passes, still_valid_passes
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.suite.model import Selection, TestDefinition

_REPEATED_IN_A_RERUN = ("device", "launcher", "timeout", "stall_timeout")
_NOT_WITH_WATCH = {
    "last_failed": "it starts with the last failures by itself, and --changed leaves out the passes that still stand",
    "fail_on_skip": "it has no exit code for a verdict",
    "dry_run": "leave one of them out",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="OUT", help="the output folder")
    add_selection_arguments(parser)
    add_run_options(parser)
    add = parser.add_argument_group("this run").add_argument
    add("--retries", type=_count, default=0, metavar="N", help="run a failed test again; a later pass is flaky")
    add("--fail-fast", action="store_true", help="stop at the first failure")
    add("--fail-on-skip", action="store_true", help="exit 1 if a test is skipped for lack of ranks or packages")
    add("--last-failed", action="store_true", help="only the tests that failed, were inconclusive or never ran in OUT")
    add("--changed", action="store_true", help="reuse each pass in OUT whose code, data and settings are unchanged")
    add_watch_option(add)
    add("--dry-run", action="store_true", help="print each job's torchrun command and run nothing")


def add_watch_option(add: Callable[..., object]) -> None:
    add("--watch", action="store_true", help="keep the servers warm, and on each save run the tests that it affects")


def add_run_options(parser: argparse.ArgumentParser, can_compare: bool = True) -> None:
    parser.set_defaults(against=None, against_python=None, accept=[])
    if can_compare:
        add = parser.add_argument_group("did a change alter training?").add_argument
        add("--against", metavar="REV", help="also run each test on this git revision's merge base, and compare")
        add("--against-python", metavar="PATH", help="also run each test under this interpreter, and compare")
        add(
            "--accept",
            action="append",
            default=[],
            metavar="GLOB",
            help="tests that are meant to change; written like --test",
        )
    add = parser.add_argument_group("running tests").add_argument
    add("--device", type=str.lower, choices=DEVICE_CHOICES, default="auto", help=DEVICE_HELP)
    add(
        "--launcher",
        type=str.lower,
        choices=list(LAUNCHERS),
        default="auto",
        help="auto: warm, and torchrun for a test that needs it",
    )
    add("--jobs", type=count_up_to(1024), metavar="N", help="the most tests at once (default: what fills the machine)")
    add(
        "--timeout",
        type=_seconds,
        metavar="S",
        help=f"each test's deadline (default: the suite's, else {defaults.DEFAULT_TIMEOUT:g})",
    )
    add(
        "--stall-timeout",
        type=_seconds,
        metavar="S",
        help=f"how long a job may make no progress (default: the suite's, else {defaults.DEFAULT_STALL_TIMEOUT:g})",
    )
    add("--keep", type=str.lower, choices=["failed", "all"], default="failed", help="whose checkpoints to keep")
    add("--verbose", action="store_true", help="stream the ranks' output")
    add("--compile-cache", type=Path, metavar="DIR", help="the compile cache (default: in your cache folder)")
    add(
        "--compile-cache-mb",
        type=count_up_to(10**8),
        default=defaults.DEFAULT_COMPILE_CACHE_MB,
        metavar="N",
        help="its size limit (default %(default)s)",
    )
    add("--no-compile-cache", action="store_true", help="keep no compiled code between jobs")
    add(
        "--slurm",
        type=_resource,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a Slurm resource, such as partition=gpu; wins over the suite's; repeatable",
    )


def run_options(args: argparse.Namespace, out: Path) -> RunOptions:
    if args.slurm and args.launcher != "slurm":
        raise UsageError("--slurm needs --launcher slurm")
    return RunOptions(
        out=out,
        ngpu=args.ngpu,
        device=args.device,
        launcher=args.launcher,
        jobs=args.jobs,
        timeout=args.timeout,
        stall_timeout=args.stall_timeout,
        keep=args.keep,
        verbose=args.verbose,
        compile_cache=not args.no_compile_cache,
        compile_cache_dir=args.compile_cache,
        compile_cache_mb=args.compile_cache_mb,
        slurm=dict(args.slurm),
        against=_against(args),
    )


def _against(args: argparse.Namespace) -> Against | None:
    accept = tuple(glob.strip() for value in args.accept for glob in value.split(",") if glob.strip())
    for flag, value in [("--against", args.against), ("--against-python", args.against_python)]:
        if value is not None and not value.strip():
            raise UsageError(f"{flag} is empty")
    if not args.against and not args.against_python:
        if accept:
            raise UsageError("--accept needs --against or --against-python")
        return None
    python = args.against_python and os.path.expanduser(args.against_python)
    if python and os.sep in python:
        python = os.path.abspath(os.path.join(python, "bin", "python") if os.path.isdir(python) else python)
    return Against(
        args.against, python, accept, tuple(getattr(args, "override", ())), getattr(args, "config_dir", None)
    )


def against_flags(args: argparse.Namespace) -> tuple[str, ...]:
    given = [("--against", args.against), ("--against-python", args.against_python)]
    given += [("--accept", glob) for glob in args.accept]
    return tuple(word for flag, value in given if value for word in (flag, value))


def execute(args: argparse.Namespace) -> int:
    of_this_run = {"retries": args.retries, "fail_fast": args.fail_fast, "changed": args.changed}
    options = replace(run_options(args, args.out), **of_this_run, rerun=_rerun_command(args))
    note_unused_suites(args)
    if args.watch:
        _watch(args, options)
    selection = select_tests(args)
    refuse_empty_run(selection)
    unable = [test for test in selection.tests if test.cannot_run_here] if args.fail_on_skip else []
    if args.last_failed:
        passed = _still_valid_passes(selection, options)
        selection = select_tests(args, only={test.name for test in selection.tests} - set(passed))
        options = replace(options, passed_earlier=passed)
        if all(test.skip for test in selection.tests):
            print(f"Nothing to run: no selected test failed or was left out in {args.out}.")
            return _report_skips(unable)
    elif selection.shard is None:
        with suppress(UsageError):  # Earlier results that cannot be read are no obstacle to a new run.
            options = replace(options, passed_earlier=_passes_of_other_tests(selection, args.out))
    if args.dry_run:
        return _print_commands(selection, options)
    code = _run(selection, options)
    return 1 if _report_skips(unable) and code != 130 else code


def _watch(args: argparse.Namespace, options: RunOptions) -> NoReturn:
    for name, instead in _NOT_WITH_WATCH.items():
        if getattr(args, name):
            raise UsageError(f"--watch does not work with --{name.replace('_', '-')}; {instead}")
    from torchtitan_lite.cli.watch import WatchingRunner, watch

    def run_once(runner: WatchingRunner) -> None:
        with runner.loading():
            selection = select_tests(args)
        refuse_empty_run(selection)
        with TerminalReporter(options.verbose) as reporter:
            runner.run(selection, reporter)

    watch(options, run_once)


def _report_skips(tests: Sequence[TestDefinition]) -> int:
    for test in tests:
        print(f"--fail-on-skip: {one_line(f'{test.name} was skipped: {test.skip}')}", file=sys.stderr)
    return 1 if tests else 0


def _run(selection: Selection, options: RunOptions) -> int:
    runner = Runner(options)
    with on_stop_signals(runner.interrupt), runner, TerminalReporter(options.verbose) as reporter:
        result = runner.run(selection, reporter)
    publish(result)
    return exit_code(runner, result)


def exit_code(runner: Runner, result: RunResult) -> int:
    # The runner also stops by itself, when a process that holds a GPU cannot be killed.
    return 130 if runner.interrupted else result.exit_code(if_interrupted=1)


def _print_commands(selection: Selection, options: RunOptions) -> int:
    devices = find_devices(options)
    for test in selection.tests:
        if test.skip:
            print(f"# {test.name} is skipped: {' '.join(test.skip.split())}")
    for planned in plan_tests(selection, options.out.absolute(), devices.kind, devices.most_gpus):
        print(f"# {planned.relative_folder}")
        for job in build_jobs(planned, options):
            print(torchrun_command(job))
    return 0


def refuse_empty_run(selection: Selection) -> None:
    # One shard of many may well be left with nothing.
    if selection.shard is None and all(test.skip for test in selection.tests):
        reasons = "".join(f"\n  {test.name}: {test.skip}" for test in selection.tests[:20])
        raise UsageError(f"no test can run: every selected one is skipped{reasons}")


def _still_valid_passes(selection: Selection, options: RunOptions) -> dict[str, str]:
    if not (options.out / RESULTS).exists():
        return {}
    devices = find_devices(options)
    last = load_results(options.out)
    if options.against:  # A pass says nothing about a revision that it was not compared with.
        revision = options.against.revision
        commit = revision and find_repository(selection.tests, "--against").merge_base(revision, "--against")
        if not last.against or (last.against.commit, last.against.python) != (commit, options.against.python):
            return {}
    return still_valid_passes(last, selection, options, devices.kind)


def _passes_of_other_tests(selection: Selection, out: Path) -> dict[str, str]:
    selected = {test.name for test in selection.tests}
    return {name: digest for name, digest in earlier_passes(load_results(out)).items() if name not in selected}


def _rerun_command(args: argparse.Namespace) -> tuple[str, ...]:
    program = ["python", sys.argv[0]] if Path(sys.argv[0]).name == "test_runner.py" else ["titan-test", "run"]
    command = [*program, str(args.out), *selection_flags(args), *against_flags(args)]
    for name in _REPEATED_IN_A_RERUN:
        if (value := getattr(args, name)) not in (None, "auto"):
            command += [f"--{name.replace('_', '-')}", value if isinstance(value, str) else f"{value:g}"]
    for key, value in args.slurm:
        command += ["--slurm", f"{key}={value}"]
    return tuple(command)


@contextmanager
def on_stop_signals(stop: Callable[[], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a closed terminal must not stop the run.
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _seconds(text: str) -> float:
    if not 0 < (value := number_or_nan(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def _count(text: str) -> int:
    return 0 if text.strip() == "0" else count_up_to(1000)(text)


def _resource(text: str) -> tuple[str, str | int]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, int(value) if value.isdecimal() else value
