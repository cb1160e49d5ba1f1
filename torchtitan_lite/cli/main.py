"""The `titan-test` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

from torchtitan_lite.core.errors import UsageError, did_you_mean

# Each command is a module with `add_arguments(parser)` and `execute(args)`, imported only when it is used.
COMMANDS = {
    "run": ("run", "run tests on real ranks and check what they trained"),
    "list": ("list_tests", "show the tests that would run"),
    "try": ("try_script", "test a training script as it is, with no suite"),
    "init": ("init", "write a suite for a training script"),
    "check": ("check", "judge an output folder again, without training"),
    "report": ("report", "rebuild the reports of an output folder, or merge shards"),
    "explain": ("explain", "say what a check proves, or what a lint means and how to fix it"),
    "compare": ("compare", "compare two output folders"),
    "bisect": ("bisect", "find the first commit at which a test changes or fails"),
    "profile": ("profile", "show self and total time per operator of a profiler trace"),
    "compile-trace": ("compile_trace", "show compile time, recompiles and graph breaks of a TORCH_TRACE dump"),
    "compile-cost": ("compile_cost", "gate compile time on a count that repeats"),
    "doctor": ("doctor", "check this machine with jobs whose right verdicts are known"),
    "shrink": ("shrink", "cut a failing test down to the fewest overrides and ranks"),
}
_TAKE_SCRIPT_ARGS = ("try", "init")
_RUN_INTO_A_FOLDER = ("run", "try")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(arguments)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Point stdout away so that the flush at exit stays quiet.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        return _overview(arguments)
    name = arguments[0].replace("_", "-")
    if name not in COMMANDS:
        raise UsageError(f"unknown command {arguments[0]!r}{did_you_mean(name, COMMANDS)}")
    module_name, summary = COMMANDS[name]
    command = import_module(f"torchtitan_lite.cli.{module_name}")
    parser = argparse.ArgumentParser(prog=f"titan-test {name}", description=summary, allow_abbrev=False)
    command.add_arguments(parser)
    ours, args, problem = arguments[1:], argparse.Namespace(), None
    if name in _TAKE_SCRIPT_ARGS:  # The script's arguments must reach it as they were typed.
        from torchtitan_lite.cli.start_command import split_words

        ours, args.start, problem = split_words(ours, parser)
    try:
        _, unknown = parser.parse_known_args(_respell(ours, parser), args)
    except SystemExit as refusal:
        if not refusal.code:  # --help
            raise
        with _guard_reports(name, args):  # argparse may have read the folder before the faulty argument.
            raise
    with _guard_reports(name, args):
        if unknown:
            hint = did_you_mean(unknown[0].partition("=")[0], parser._option_string_actions)
            hint += "; the script's own arguments go after --" if name in _TAKE_SCRIPT_ARGS else ""
            raise UsageError(f"unknown argument {unknown[0]!r}{hint}")
        if problem:
            raise problem
        return int(command.execute(args))


def _guard_reports(name: str, args: argparse.Namespace) -> AbstractContextManager[None]:
    if name not in _RUN_INTO_A_FOLDER or args.out is None or getattr(args, "dry_run", False):
        return nullcontext()
    from torchtitan_lite.runner.not_started import reporting_a_failed_start

    return reporting_a_failed_start(args.out)


def _respell(arguments: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """Let flags take `-` or `_` alike, and let `--override` take a value that starts with dashes."""
    flags = {flag.replace("_", "-"): flag for flag in parser._option_string_actions}
    spelled = []
    rest = iter(arguments)
    for arg in rest:
        flag, equals, value = arg.partition("=")
        flag = flags.get(flag.replace("_", "-"), flag)
        if flag == "--override" and not equals and (following := next(rest, None)) is not None:
            equals, value = "=", following
        spelled.append(flag + equals + value)
    return spelled


def _overview(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        from importlib.metadata import version

        print(version("torchtitan-lite"))
        return 0
    asked = arguments in (["-h"], ["--help"])
    lines = [f"  {name:<15}{summary}" for name, (_, summary) in COMMANDS.items()]
    text = "\n".join(["usage: titan-test COMMAND [options]", "", *lines, "", "Each command takes --help."])
    print(text, file=sys.stdout if asked else sys.stderr)
    return 0 if asked else 2
