"""`titan-test check`."""

import argparse
import math
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from torchtitan_lite.cli.report import rewrite_reports, show_result
from torchtitan_lite.cli.selection import number_or_nan
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.core.folders import RESULTS
from torchtitan_lite.core.manifest import Tolerance
from torchtitan_lite.results.output_folder import hold_output_folder
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.recheck import Recheck


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="OUT", help="the output folder of a run, here or copied")
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a tolerance for every test, such as gradient=1e-3; wins over the suite's; repeatable",
    )
    parser.epilog = "Rewrites the folder's reports, and exits as `run` does."


def execute(args: argparse.Namespace) -> int:
    out = args.out.parent if args.out.name == RESULTS and args.out.is_file() else args.out
    if not (out / RESULTS).is_file():
        raise UsageError(f"{args.out}: not an output folder, since it has no {RESULTS}")
    with hold_output_folder(out):
        stored = load_results(out)
        metrics = (name for test in stored.tests for step in test.steps for name in step.metrics)
        _refuse_unknown_keys(dict(args.tolerance), dict.fromkeys([*Tolerance.model_fields, *metrics]))
        recheck = Recheck(out.absolute(), Tolerance(**dict(args.tolerance)))
        result = recheck.run(stored)
        unwritten = rewrite_reports(result, out, with_results=result is not stored)
    show_result(result, out, recheck.notes)
    for problem in unwritten:
        print(f"warning: {problem}", file=sys.stderr)
    return result.exit_code(if_interrupted=130)


def _refuse_unknown_keys(keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            hint = did_you_mean(key, known) or f"; the keys are {', '.join(known)}"
            raise UsageError(f"--tolerance: unknown key {key!r}{hint}")


def _tolerance(text: str) -> tuple[str, float]:
    key, _, value = (part.strip() for part in text.partition("="))
    if not 0 <= (number := number_or_nan(value)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not {key}=NUMBER with a number of 0 or more")
    return key, number
