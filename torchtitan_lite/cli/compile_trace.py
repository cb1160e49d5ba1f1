"""`titan-test compile-trace`."""

import argparse
import json
from pathlib import Path

from torchtitan_lite.cli.trace_paths import reading_progress, trace_files, warn
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import COMPILE_TRACE
from torchtitan_lite.evidence.traces.compile import compile_trace_files, summarize_compile_files
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.traces import print_compile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", type=Path, help="a test's folder, a TORCH_TRACE folder, or one dump")
    parser.add_argument("--json", action="store_true", help="print every value as JSON")


def execute(args: argparse.Namespace) -> int:
    files = trace_files(args.path, COMPILE_TRACE, compile_trace_files, "TORCH_TRACE dump (.log or .log.gz)")
    with reading_progress(files) as progress:
        summary = summarize_compile_files(files, progress)
    if not summary.ranks:
        raise UsageError(summary.warnings[0])
    warn(summary.warnings)
    if args.json:
        print(json.dumps(summary.model_dump(), indent=2))
    else:
        print_compile(Screen(), summary)
    return 0
