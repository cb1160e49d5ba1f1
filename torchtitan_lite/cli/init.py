"""`titan-test init`."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from torchtitan_lite.cli.starter_suite import StarterSuite, add_script_arguments

add_arguments = add_script_arguments


def execute(args: argparse.Namespace) -> int:
    starter = StarterSuite.from_arguments(args)
    if starter.resume_args is not None:
        starter = replace(
            starter, resume={"resume_at": [max(starter.steps // 2, 1)], "resume_args": starter.resume_args}
        )
    name = starter.program.get("module", "").rpartition(".")[2] or Path(starter.program["script"]).stem
    file = Path(f"{name}_suite.toml")
    starter.write(file)
    print(f"Wrote {file}. Run it with:\n")
    print(f"    titan-test run outputs --ngpu {starter.ngpu} --suite {shlex.quote(str(file))}")
    return 0
