"""The suite that `init` writes and that `try` runs."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchtitan_lite.cli.selection import count_up_to
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.probe.cuda_on_cpu import DEVICE_COUNT_VARIABLE
from torchtitan_lite.suite.model import MAX_RANKS
from torchtitan_lite.suite.script_source import calls_spawn, libraries_to_preload
from torchtitan_lite.suite.toml_suite import override_strings, toml_value

ONE_RANK = "one_rank"

_SETTINGS = """\
# Tests for titan-test. Paths are relative to this file.

# What is set here is the default for every test.
[suite]
script = {script}
# The folder that the ranks start in.
cwd = {cwd}
# Given to every job. {{output_dir}} becomes the test's own folder, and {{ngpu}} its number of ranks.
args = {args}
# The runner ends each job after this many optimizer steps, so the script keeps its own schedule.
max_steps = {steps}
# The deadline of each test, in seconds.
timeout = 600
# On CPU ranks, the script's "cuda" and "nccl" mean the CPU and gloo. It has no effect on GPUs.
cuda_on_cpu = true
# Checks the gradients of the first steps against a plain copy of the model.
replay = true
# Fails a test whose ranks all read the same samples. The other lints only warn.
fail_on = ["same_data"]
# Imported once, before the ranks are forked.
preload = {preload}

[[test]]
name = "{name}"
"""
_SPAWNING = """\
# The script starts its own workers, which are the ranks. Without a GPU it is told of {ngpu} devices.
ngpu = 1
env = {{ {variable} = "{ngpu}" }}
"""
_COMPARED = """
# Must compute the same gradients and weights as one rank, at every step.
[[test]]
name = "{name}"
ngpu = {ngpu}
matches = "{reference}"
# With other starting weights, other samples, dropout or batch norm, the result says so and the test does not fail.
# Once the two tests are comparable, remove this key so that they stay so.
if_comparable = true
"""
_RESUME = """
# Stops the job after step {stop}, starts it again with resume_args, and compares with an unbroken run.
# Put in your script's own flags.
# [[test]]
# name = "resume"
# ngpu = {ngpu}
# overrides = ["--checkpoint-dir {{output_dir}}/checkpoint"]
# resume_at = [{stop}]
# resume_args = ["--resume"]
"""


@dataclass(frozen=True)
class StarterSuite:
    script: Path
    args: list[str]
    ngpu: int
    steps: int
    tests: Literal["compared", "alone", "spawning"]
    """Several ranks compared with one; `ngpu` ranks alone; or one process that spawns the ranks."""

    @staticmethod
    def from_arguments(args: argparse.Namespace) -> "StarterSuite":
        script: Path = args.script
        if not os.path.isfile(script):
            nearby = [str(file) for file in script.parent.glob("*.py")] if os.path.isdir(script.parent) else []
            raise UsageError(f"there is no script {script}{did_you_mean(str(script), nearby)}")
        return StarterSuite(
            script, args.arguments, args.ngpu, args.steps, "spawning" if calls_spawn(script) else "compared"
        )

    def text(self, folder: Path) -> str:
        """For a file in `folder`. The ranks start in today's working directory."""
        name = {1: ONE_RANK, 2: "two_ranks", 4: "four_ranks"}.get(self.ngpu, f"{self.ngpu}_ranks")
        compares = self.tests == "compared" and self.ngpu > 1
        cwd = Path(os.path.relpath(Path.cwd(), folder.resolve()))
        text = _SETTINGS.format(
            script=toml_value(str(cwd / self.script)),
            cwd=toml_value(str(cwd)),
            args=toml_value(override_strings(self.args)),
            steps=self.steps,
            preload=toml_value(libraries_to_preload(self.script)),
            name="workers" if self.tests == "spawning" else ONE_RANK if compares else name,
        )
        if self.tests == "spawning":
            return text + _SPAWNING.format(ngpu=self.ngpu, variable=DEVICE_COUNT_VARIABLE)
        text += f"ngpu = {1 if compares else self.ngpu}\n"
        if compares:
            text += _COMPARED.format(name=name, ngpu=self.ngpu, reference=ONE_RANK)
        return text + _RESUME.format(ngpu=self.ngpu, stop=max(self.steps // 2, 1))

    def write(self, file: Path, overwrite: bool = False) -> None:
        try:
            data = self.text(file.parent).encode()
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb" if overwrite else "xb") as opened:
                opened.write(data)
        except UnicodeEncodeError:
            raise UsageError("the script's path or arguments are not valid UTF-8, which a suite file needs") from None
        except OSError as error:
            if isinstance(error, FileExistsError) and os.path.lexists(file):
                message = f"{file} exists already, and was left as it is; move it away to get a new one"
                raise UsageError(message) from None
            raise UsageError(f"{file}: cannot write it: {error.strerror}") from None


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("script", type=Path, metavar="SCRIPT", help="a training script that runs under torchrun")
    add("arguments", nargs="*", metavar="ARG", help="after --, the arguments that the script needs")
    add("--ngpu", type=count_up_to(MAX_RANKS), default=2, metavar="N", help="the number of ranks (default %(default)s)")
    add("--steps", type=count_up_to(10**6), default=8, metavar="N", help="optimizer steps (default %(default)s)")
