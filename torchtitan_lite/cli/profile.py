"""`titan-test profile`."""

import argparse
import json
from pathlib import Path

from torchtitan_lite.cli.trace_paths import reading_progress, trace_files, warn
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import PROFILE_TRACE
from torchtitan_lite.evidence.traces.profile import profile_files, summarize_profile_files
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.traces import print_profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "trace",
        metavar="TRACE",
        type=Path,
        help="a profiler trace, plain or gzipped, or a folder with one for each rank",
    )
    add("--json", action="store_true", help="print every value as JSON")
    add("--top", type=int, default=20, metavar="N", help="the table's rows, 0 for all (default: %(default)s)")


def execute(args: argparse.Namespace) -> int:
    if args.top < 0:
        raise UsageError(f"--top must be 0 or more, not {args.top}")
    files = trace_files(args.trace, PROFILE_TRACE, profile_files, "profiler trace (.json or .json.gz)")
    with reading_progress(files) as progress:
        summary = summarize_profile_files(files, progress)
    if not summary.ops:
        raise UsageError(summary.warnings[0])
    warn(summary.warnings)
    if args.json:
        print(json.dumps(summary.model_dump(), indent=2))
    else:
        print_profile(Screen(), summary, args.top or len(summary.ops))
    return 0
