"""`titan-test init`."""

import argparse
import shlex
from pathlib import Path

from torchtitan_lite.cli.starter_suite import StarterSuite, add_script_arguments

add_arguments = add_script_arguments


def execute(args: argparse.Namespace) -> int:
    starter = StarterSuite.from_arguments(args)
    file = Path(f"{starter.script.stem}_suite.toml")
    starter.write(file)
    print(f"Wrote {file}. Run it with:\n")
    print(f"    titan-test run outputs --ngpu {starter.ngpu} --suite {shlex.quote(str(file))}")
    return 0
