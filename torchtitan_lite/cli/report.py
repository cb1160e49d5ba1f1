"""`titan-test report`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import RESULTS
from torchtitan_lite.report import merge
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.report.github import publish
from torchtitan_lite.report.terminal import print_closing
from torchtitan_lite.results.model import RunResult
from torchtitan_lite.results.output_folder import hold_output_folder
from torchtitan_lite.results.storage import load_results, save_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("outs", metavar="OUT", nargs="+", type=Path, help="an output folder, or one for each shard")
    parser.add_argument("--into", metavar="DIR", type=Path, help="merge the shards into this folder")
    parser.epilog = "A rebuild exits 0 once the reports are written. A merge exits as one run would have."


def execute(args: argparse.Namespace) -> int:
    if len(args.outs) > 1 and args.into is None:
        raise UsageError("several output folders need --into DIR, the folder to merge them into")
    sources = [merge.Source(out, load_results(out / RESULTS)) for out in map(_output_folder, args.outs)]
    if args.into is not None:
        sources = merge.in_shard_order(sources)
        merge.refuse_overlap(sources, args.into)

    out, result = args.into or sources[0].out, sources[0].result
    with hold_output_folder(out):
        if args.into is not None:
            result = merge.merge(sources, out)
        unwritten = rewrite_reports(result, out, with_results=args.into is not None)
    show_result(result, out)
    for problem in unwritten:
        print(f"error: {problem}", file=sys.stderr)
    if unwritten:
        return 2
    return _exit_code(result) if args.into is not None and sources[0].result.shard else 0


def rewrite_reports(result: RunResult, out: Path, with_results: bool) -> list[str]:
    """Returns a warning for each report that could not be written."""
    try:
        if with_results:
            save_results(result, out)
    except OSError as error:
        raise UsageError(f"cannot write {out / RESULTS}: {error.strerror}") from None
    return write_reports(result, out)


def show_result(result: RunResult, out: Path, notes: Sequence[str] = ()) -> None:
    screen = Screen()
    for label, texts in [("warning: ", result.warnings), ("note: ", notes)]:
        for text in texts:
            screen.say(label, " ".join(text.split()))
    publish(result)
    print_closing(screen, result, out)


def _output_folder(path: Path) -> Path:
    if path.is_dir():
        return path
    if path.name == RESULTS:
        return path.parent
    raise UsageError(f"{path}: {'not an output folder' if path.exists() else 'no such folder'}")


def _exit_code(merged: RunResult) -> int:
    if all(test.status == "skipped" for test in merged.tests):
        raise UsageError("no test ran in any shard")
    return merged.exit_code()
