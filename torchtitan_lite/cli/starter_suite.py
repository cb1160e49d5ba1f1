"""The suite that `init` writes and that `try` runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan_lite.cli.selection import count_up_to
from torchtitan_lite.cli.settings import parse_settings, with_paths_below
from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.core.secrets import name_secrets
from torchtitan_lite.simulated_gpu import COUNT_VARIABLE
from torchtitan_lite.suite.entries import Entry, SuiteTable
from torchtitan_lite.suite.model import MAX_RANKS
from torchtitan_lite.suite.script_source import calls_spawn, libraries_to_preload
from torchtitan_lite.suite.toml_suite import override_strings, toml_value

_COMMENTS = {
    "cwd": "The folder that the ranks start in.",
    "args": "Given to every job. {output_dir} becomes the test's own folder, and {ngpu} its number of ranks.",
    "max_steps": "The runner ends each job after this many optimizer steps, so the script keeps its own schedule.",
    "timeout": "The deadline of each test, in seconds.",
    "cuda_on_cpu": "Where a test gets no real GPUs, its ranks get simulated ones.",
    "replay": "Checks the gradients of this many steps against a plain copy of the model.",
    "fail_on": "Lints that fail a test. The others only warn.",
    "allow_unchecked": "Checks that may lack evidence without making a test inconclusive.",
    "preload": "Imported once, before the ranks are forked.",
    "reference": "Must train the same as on one rank. The runner derives that job, and feeds it the same samples.",
    "reference_args": "Added to the arguments of the one-rank job.",
    "expect": "With checked_gradients, the test is inconclusive unless replay or matches checked each step.",
}
# `--set` gives these keys to the test. Any other key goes into [suite].
_OF_THE_LAST_TEST = {"reference", "reference_args", "expect", "xfail", "nnodes", "resume_at", "resume_args"} | (
    Entry.model_fields.keys() - SuiteTable.model_fields.keys()
)
_SPAWNS = f"""\
# The script starts its own workers, which are the ranks. {COUNT_VARIABLE} is the number of GPUs that it sees.
"""
_RESUME = """
# Stops the job after step {stop}, starts it again with resume_args, and compares with an unbroken run.
# Put in your script's own flags.
# [[test]]
# name = "resume"
{ranks}# overrides = ["--checkpoint-dir {{output_dir}}/checkpoint"]
# resume_at = [{stop}]
# resume_args = ["--resume"]
"""


@dataclass(frozen=True)
class StarterSuite:
    script: Path
    args: list[str]
    ngpu: int
    steps: int
    spawns: bool
    """Whether the script is started once, and starts the ranks itself."""
    settings: dict[str, Any]
    """From `--set`."""
    has_counted_workers: bool = False
    simulates_gpus: bool = True

    @staticmethod
    def from_arguments(args: argparse.Namespace) -> "StarterSuite":
        settings = parse_settings(args.set)
        script = Path(settings.pop("script", args.script))
        if not os.path.isfile(script):
            nearby = [str(file) for file in script.parent.glob("*.py")] if os.path.isdir(script.parent) else []
            raise UsageError(f"there is no script {script}{did_you_mean(str(script), nearby)}")
        ngpu, steps = settings.pop("ngpu", args.ngpu), settings.pop("max_steps", args.steps)
        if args.reference_args:
            settings["reference_args"] = [args.reference_args]
        arguments, settings = _with_variables(args.arguments, settings)
        return StarterSuite(script, arguments, ngpu, steps, calls_spawn(script), settings)

    def text(self, folder: Path) -> str:
        """For a file in `folder`. The ranks start in today's working directory."""
        cwd = Path(os.path.relpath(Path.cwd(), folder.resolve()))
        suite, test = self._defaults(cwd), self._last_test()
        for key, value in with_paths_below(cwd, self.settings).items():
            table = test if key in _OF_THE_LAST_TEST else suite
            if key == "allow_unchecked":
                # The defaults accept `replay` only where `matches` stands in for it. The user accepts it everywhere.
                value = list(dict.fromkeys([*suite[key], *value, *["checked_gradients"] * ("replay" in value)]))
            table[key] = table.get(key, {}) | value if isinstance(value, dict) else value
        blocks = [
            "# Tests for titan-test. Paths are relative to this file.\n",
            _table("# What is set here is the default for every test.\n[suite]", suite, _COMMENTS),
        ]
        blocks.append(_table(f"{_SPAWNS if self.spawns else ''}[[test]]", test, _COMMENTS))
        ranks = "".join(f"# {key} = {toml_value(value)}\n" for key, value in self._ranks(self.ngpu).items())
        return "\n".join(blocks) + _RESUME.format(ranks=ranks, stop=max(self.steps // 2, 1))

    def _ranks(self, count: int) -> dict[str, Any]:
        return {"ngpu": 1, "env": {COUNT_VARIABLE: str(count)}} if self.spawns else {"ngpu": count}

    def _defaults(self, cwd: Path) -> dict[str, Any]:
        return {
            "script": str(cwd / self.script),
            "cwd": str(cwd),
            "args": override_strings(self.args),
            "max_steps": self.steps,
            "timeout": 600,
            **({"cuda_on_cpu": True} if self.simulates_gpus else {}),
            "replay": self.steps,
            "fail_on": ["same_data"],
            "allow_unchecked": ["replay", "matches", "lint:same_data"],
            "preload": libraries_to_preload(self.script),
        }

    def _last_test(self) -> dict[str, Any]:
        name = {1: "one_rank", 2: "two_ranks", 4: "four_ranks"}.get(self.ngpu, f"{self.ngpu}_ranks")
        test: dict[str, Any] = {"name": "workers" if self.spawns else name, **self._ranks(self.ngpu)}
        return test | {"reference": True, "expect": {"checked_gradients": True}}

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


def _with_variables(arguments: list[str], settings: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Both with `{env:NAME}` in place of each secret. This process sets the variables, so that `try` can run."""
    names: dict[str, str] = {}

    def named(args: Sequence[str]) -> list[str]:
        args, variables = name_secrets(args, os.environ)
        os.environ.update(variables)
        names.update(variables)
        return args

    def setting(key: str, value: Any) -> Any:
        if key in ("args", "overrides", "resume_args", "reference_args"):
            return override_strings(named(split_args(value)))
        if key == "runs":
            return [setting("overrides", run) for run in value]
        if key == "env":
            return {name: named([f"{name}={text}"])[0].partition("=")[2] for name, text in value.items()}
        return named([value])[0] if key == "remote_cache" else value

    both = named(arguments), {key: setting(key, value) for key, value in settings.items()}
    if names:
        print(f"note: a suite holds no secrets, so export {', '.join(names)} before you run it", file=sys.stderr)
    return both


def _table(header: str, keys: dict[str, Any], comments: dict[str, str]) -> str:
    lines = [header]
    for key, value in keys.items():
        if key in comments:
            lines.append(f"# {comments[key]}")
        lines.append(f"{key} = {toml_value(value)}")
    return "\n".join(lines) + "\n"


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("script", type=Path, metavar="SCRIPT", help="a training script that runs under torchrun")
    add("arguments", nargs="*", metavar="ARG", help="after --, the arguments that the script needs")
    add("--ngpu", type=count_up_to(MAX_RANKS), default=2, metavar="N", help="the number of ranks (default %(default)s)")
    add("--steps", type=count_up_to(10**6), default=8, metavar="N", help="optimizer steps (default %(default)s)")
    add("--reference-args", metavar="ARGS", help="arguments for the one-rank job, as in --reference-args='--tp 1'")
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a suite key, such as timeout=60, tolerance.loss=1e-3 or env.MODE=fast; repeatable",
    )
