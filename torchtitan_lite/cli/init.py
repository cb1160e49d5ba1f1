"""`titan-test init`."""

import argparse
import os
import shlex
from pathlib import Path

from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.suite.toml_suite import override_strings, toml_value

TEMPLATE = """\
# Tests for titan-test. Paths are relative to this file, and the ranks start in its folder.

# What is set here is the default for every test.
[suite]
script = {script}
# Given to every run. {{output_dir}} becomes the test's own folder, and {{ngpu}} its number of ranks.
args = {args}
# The deadline of each test, in seconds. A few steps of a small model are enough to show a fault.
timeout = 600

# Passes when the script takes optimizer steps, its values stay finite and its weights move.
[[test]]
name = "one_rank"
ngpu = 1

# Passes when two ranks compute the same gradients and weights as one, at every step. For that the starting
# weights and each step's global batch must not depend on the number of ranks, and dropout must be off.
# If the script takes a batch size per rank, give each test its own, as in the comment below.
[[test]]
name = "two_ranks"
ngpu = 2
matches = "one_rank"
# overrides = ["--batch-size 4"]

# Two runs that share {{output_dir}}. Joined end to end, they must train the same as the unbroken run.
# Put in your script's own flags.
# [[test]]
# name = "resume"
# ngpu = 2
# matches = "two_ranks"
# runs = [
#     ["--checkpoint-dir {{output_dir}}/checkpoint", "--stop-after 3"],
#     ["--checkpoint-dir {{output_dir}}/checkpoint", "--resume"],
# ]
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path, metavar="SCRIPT", help="a training script that runs under torchrun")
    parser.add_argument("arguments", nargs="*", metavar="ARG", help="after --, the arguments that the script needs")


def execute(args: argparse.Namespace) -> int:
    script: Path = args.script
    if not os.path.isfile(script):
        nearby = [str(file) for file in script.parent.glob("*.py")] if os.path.isdir(script.parent) else []
        raise UsageError(f"there is no script {script}{did_you_mean(str(script), nearby)}")
    suite = Path(f"{script.stem}_suite.toml")
    _create(suite, TEMPLATE.format(script=toml_value(str(script)), args=toml_value(override_strings(args.arguments))))
    print(f"Wrote {suite}. Run it with:\n\n    titan-test run outputs --ngpu 2 --suite {shlex.quote(str(suite))}")
    return 0


def _create(suite: Path, text: str) -> None:
    try:
        data = text.encode()
        with suite.open("xb") as file:
            file.write(data)
    except UnicodeEncodeError:
        raise UsageError("the script's path or arguments are not valid UTF-8, which a suite file needs") from None
    except FileExistsError:
        raise UsageError(f"{suite} exists already, and was left as it is; move it away to get a new one") from None
    except OSError as error:
        raise UsageError(f"{suite}: cannot write it: {error.strerror}") from None
