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
from torchtitan_lite.cli.start_command import Start, find_script
from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.secrets import name_secrets
from torchtitan_lite.launch.accelerate import accelerate_launch
from torchtitan_lite.simulated_gpu import COUNT_VARIABLE
from torchtitan_lite.suite.entries import Entry, SuiteTable
from torchtitan_lite.suite.model import MAX_RANKS
from torchtitan_lite.suite.script_source import calls_spawn, module_file
from torchtitan_lite.suite.toml_suite import override_strings, toml_value

RESUME = "resume"
_DEFAULT_RANKS = 2
_COMMENTS = {
    "cwd": "The folder that the ranks start in.",
    "accelerate": "The ranks get what `accelerate launch` would give them.",
    "args": "Given to every job. {output_dir} becomes the test's own folder, and {ngpu} its number of ranks.",
    "max_steps": "The runner ends each job after this many optimizer steps, so the script keeps its own schedule.",
    "timeout": "The deadline of each test, in seconds.",
    "cuda_on_cpu": "Where a test gets no real GPUs, its ranks get simulated ones.",
    "replay": "Checks the gradients of this many steps against a plain copy of the model.",
    "fail_on": "Lints that fail a test, beside those that always do.",
    "allow_unchecked": "Checks that may lack evidence without making a test inconclusive.",
    "preload": "The libraries that the program imports are imported once, before the ranks are forked.",
    "resume_at": "The job is stopped after this step, started again, and compared with an unbroken run.",
    "resume_args": "Added when it starts again. {checkpoint} is the file saved last, and {checkpoint_dir} its folder.",
    "private": "Its checkpoints stay private also in /tmp and ~/.cache.",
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
{ranks}# overrides = ["--save-every {stop}"]
# resume_at = [{stop}]
# resume_args = ["--resume {{checkpoint}}"]
"""


@dataclass(frozen=True)
class StarterSuite:
    program: dict[str, str]
    """The key `script` or `module`."""
    args: list[str]
    ngpu: int
    steps: int
    spawns: bool
    """Whether the script is started once, and starts the ranks itself."""
    settings: dict[str, Any]
    """From `--set`."""
    resume_args: list[str] | None = None
    """From `--resume-args`."""
    resume: dict[str, Any] | None = None
    """The keys of a test of its resume."""
    has_counted_workers: bool = False
    simulates_gpus: bool = True

    @staticmethod
    def from_arguments(args: argparse.Namespace) -> "StarterSuite":
        start: Start = args.start
        settings = parse_settings(args.set)
        if "env" in start.keys:
            settings["env"] = start.keys["env"] | settings.get("env", {})
        settings = start.keys | settings
        for key in ("accelerate", "reference_args", "resume_args"):
            if (text := getattr(args, key)) is not None:
                settings[key] = [text] if key.endswith("args") else text
        program, source = _find_program(settings)
        ngpu = settings.pop("ngpu", args.ngpu) or start.ranks or _ranks_of_accelerate(settings) or _DEFAULT_RANKS
        steps = settings.pop("max_steps", args.steps)
        arguments, settings = _with_variables(start.args, settings)
        resume_args = None if "resume_at" in settings else settings.pop("resume_args", None)
        spawns = source is not None and not start.ranks and calls_spawn(source)
        return StarterSuite(program, arguments, ngpu, steps, spawns, settings, resume_args)

    @property
    def has_several_jobs(self) -> bool:
        """Whether `--set` has made the first test one of a resume."""
        return not self.settings.keys().isdisjoint(("resume_at", "runs", "matrix"))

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
        if self.resume:
            overrides = [*test.get("overrides", []), *self.resume.get("overrides", [])]
            keys = {"name": RESUME, **self._ranks(self.ngpu), **self.resume, "replay": False, "private": True}
            keys |= {"overrides": overrides} if overrides else {}
            comments = {key: _COMMENTS[key] for key in ("resume_at", "resume_args", "private")}
            return "\n".join([*blocks, _table("[[test]]", keys, comments)])
        ranks = "".join(f"# {key} = {toml_value(value)}\n" for key, value in self._ranks(self.ngpu).items())
        return "\n".join(blocks) + _RESUME.format(ranks=ranks, stop=max(self.steps // 2, 1))

    def _ranks(self, count: int) -> dict[str, Any]:
        return {"ngpu": 1, "env": {COUNT_VARIABLE: str(count)}} if self.spawns else {"ngpu": count}

    def _defaults(self, cwd: Path) -> dict[str, Any]:
        return {
            **with_paths_below(cwd, self.program),
            "cwd": str(cwd),
            "args": override_strings(self.args),
            "max_steps": self.steps,
            "timeout": 600,
            **({"cuda_on_cpu": True} if self.simulates_gpus else {}),
            "replay": self.steps,
            "fail_on": ["same_data"],
            "allow_unchecked": ["replay", "matches", "lint:same_data"],
            "preload": ["auto"],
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


def _find_program(settings: dict[str, Any]) -> tuple[dict[str, str], Path | None]:
    """Takes the program's key out of the settings. Returns it with the program's source, if that can be found."""
    script, module = settings.pop("script", None), settings.pop("module", None)
    if module:
        return {"module": module}, module_file(module, Path.cwd())
    if not script:
        raise UsageError("name a script, a module after -m, or the command that starts it, such as torchrun train.py")
    file = find_script(script)
    return {"script": str(file)}, file


def _ranks_of_accelerate(settings: dict[str, Any]) -> int | None:
    if not (config := settings.get("accelerate", "accelerate_args" in settings)):
        return None
    file = Path(config).expanduser() if isinstance(config, str) else None
    flags = split_args(settings.get("accelerate_args", ()))
    return accelerate_launch(flags, file, settings.get("python"), Path.cwd()).ranks_per_node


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
    # `start_command.split_words` reads the program and its arguments.
    parser.usage = "%(prog)s [options] SCRIPT | -m MODULE | COMMAND... [options] [-- ARGS]"
    parser.epilog = (
        "COMMAND is torchrun, accelerate launch, deepspeed or python, with its flags, its script and the script's "
        "arguments, as you would type it; put the options above before it."
    )
    ranks = f"the number of ranks (default: as in COMMAND or Accelerate's config, or else {_DEFAULT_RANKS})"
    add("--ngpu", type=count_up_to(MAX_RANKS), metavar="N", help=ranks)
    add("--steps", type=count_up_to(10**6), default=8, metavar="N", help="optimizer steps (default %(default)s)")
    add("--reference-args", metavar="ARGS", help="arguments for the one-rank job, as in --reference-args='--tp 1'")
    add(
        "--resume-args", metavar="ARGS", help="arguments that make it resume, as in --resume-args='--load {checkpoint}'"
    )
    add("--accelerate", metavar="FILE", help="give the ranks what `accelerate launch --config_file FILE` would")
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a suite key, such as timeout=60, tolerance.loss=1e-3 or env.MODE=fast; repeatable",
    )
