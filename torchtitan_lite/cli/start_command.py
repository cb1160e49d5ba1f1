"""What `try` and `init` are told to start: a script, a module, or a launcher's command as its users type it."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchtitan_lite.core.arguments import is_option, split_args
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.suite.toml_suite import override_strings

_PYTHON = re.compile(r"python[\d.]*")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate-launch",
    "accelerate.commands.accelerate_cli": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
_LAUNCHERS = {*_MODULES.values(), "python"}
# The launchers' flags that take no value, without dashes or underscores. Any flag before a `.py` file is one too.
_SWITCHES = {
    *("m", "module", "nopython", "standalone", "runpath", "useenv", "virtuallocalrank"),
    *("nolocalrank", "nossh", "nosshcheck", "forcemulti", "bindcorestorank", "savepid", "q", "quiet"),
    *("cpu", "multigpu", "tpu", "usedeepspeed", "usefsdp", "usemegatronlm", "useparallelismconfig", "debug"),
    *("samenetwork", "enablecpuaffinity", "dynamousefullgraph", "dynamousedynamic", "dynamouseregionalcompilation"),
    *("u", "B", "E", "s", "O", "OO"),
}
_SET_FOR_EACH_JOB = ("CUDA_VISIBLE_DEVICES", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK")


@dataclass
class Start:
    keys: dict[str, Any] = field(default_factory=dict)
    """Of a suite, with paths as they were typed."""
    args: list[str] = field(default_factory=list)
    ranks: int | None = None
    """On one machine, if the command says."""


def split_words(words: list[str], parser: argparse.ArgumentParser) -> tuple[list[str], Start, UsageError | None]:
    """Our own arguments, and the program with its arguments. Ours come before a launcher's program, or before `--`.

    An error is returned, since the reports of an output folder among our arguments should show it.
    """
    reader = _Reader(words, parser)
    try:
        return reader.ours, reader.read(), None
    except UsageError as error:
        return reader.ours, Start(), error


class _Reader:
    def __init__(self, words: list[str], parser: argparse.ArgumentParser) -> None:
        self.ours: list[str] = []
        self._words = list(words)
        self._takes_value = {_plain(flag): action.nargs != 0 for flag, action in parser._option_string_actions.items()}
        self._start = Start()

    def read(self) -> Start:
        start, words = self._start, self._words
        while words and words[0].startswith("-") and words[0] not in ("-m", "--module", "--"):
            self._take_ours()
        if words[:1] == ["--"]:
            del words[0]
        if words and " " in words[0] and not os.path.exists(words[0]) and not words[0].endswith(".py"):
            words[:1] = split_args(words[:1])  # A command in quotes.
        while words and _ASSIGNMENT.match(words[0]) and not os.path.isfile(words[0]):
            name, _, value = words.pop(0).partition("=")
            start.keys.setdefault("env", {}).update({} if name in _SET_FOR_EACH_JOB else {name: value})
        if words and (launcher := _launcher_named(words[0])):
            self._read_command(launcher, words.pop(0))
        elif words:
            is_module = words[0] in ("-m", "--module") and bool(words.pop(0))
            while words and self._is_ours(words[0]):
                self._take_ours()
            self._read_program(is_module)
            self._read_until_dashes()
        return start

    def _read_until_dashes(self) -> None:
        """Words that are no flag's value are the program's, also before `--`."""
        while self._words and self._words[0] != "--":
            if self._words[0].startswith("-"):
                self._take_ours()
            else:
                self._start.args.append(self._words.pop(0))
        self._start.args += self._words[1:]

    def _is_ours(self, word: str) -> bool:
        return word.startswith("--") and _plain(word) in self._takes_value.keys() - {"module"}

    def _take_ours(self) -> None:
        self.ours.append(flag := self._words.pop(0))
        if "=" not in flag and self._takes_value.get(_plain(flag)) and self._words and self._words[0] != "--":
            value = self._words.pop(0)
            # argparse would take a value that starts with a dash for a flag.
            self.ours[-1:] = [f"{flag}={value}"] if flag.endswith("args") else [flag, value]

    def _read_program(self, is_module: bool) -> None:
        if not self._words or self._words[0] == "--":
            raise UsageError("name the script to start, or a module after -m")
        self._start.keys["module" if is_module else "script"] = self._words.pop(0)

    def _read_command(self, launcher: str, typed: str) -> None:
        start, words = self._start, self._words
        if launcher == "python" and os.sep in typed and os.path.abspath(typed) != sys.executable:
            start.keys["python"] = typed
        if launcher == "accelerate":
            while words and self._is_ours(words[0]):
                self._take_ours()
            if not words or words.pop(0) != "launch":
                raise UsageError("of Accelerate's commands, only `accelerate launch` starts a training script")
        flags = self._launcher_flags()
        names = {_plain(flag): value for flag, value in flags}
        is_module = bool(names.keys() & {"m", "module"})
        if launcher == "python" and is_module and words and words[0] in _MODULES:
            return self._read_command(_MODULES[words.pop(0)], typed)
        if launcher == "python" and "c" in names:
            raise UsageError("`python -c` cannot be tested; put the code into a file")
        self._read_program(is_module)
        if launcher.startswith("accelerate"):
            start.keys["accelerate"] = names.get("configfile") or True
            if rest := _without(flags, {"m", "module", "nopython", "configfile"}):
                start.keys["accelerate_args"] = override_strings(rest)
        elif launcher == "deepspeed" and "nolocalrank" not in names:
            start.args.append("--local_rank={local_rank}")
        elif launcher == "torch.distributed.launch" and "useenv" not in names:
            start.args.append("--local-rank={local_rank}")
        start.ranks = _count_ranks(names)
        if "--" in words and (words[0] == "--" or self._is_ours(words[0])):
            return self._read_until_dashes()
        start.args += words
        return None

    def _launcher_flags(self) -> list[tuple[str, str | None]]:
        flags: list[tuple[str, str | None]] = []
        words = self._words
        while words and is_option(words[0]):
            if self._is_ours(words[0]) and _plain(words[0]) != "launcher":  # DeepSpeed has that flag too.
                self._take_ours()
                continue
            flag, equals, value = words.pop(0).partition("=")
            takes_next = not equals and words and _plain(flag) not in _SWITCHES
            if takes_next and not is_option(words[0]) and not words[0].endswith(".py"):
                equals, value = "=", words.pop(0)
            flags.append((flag, value if equals else None))
        return flags


def _plain(flag: str) -> str:
    return re.sub("[-_]", "", flag.partition("=")[0])


def _without(flags: list[tuple[str, str | None]], names: Collection[str]) -> list[str]:
    return [word for pair in flags if _plain(pair[0]) not in names for word in pair if word is not None]


def _launcher_named(word: str) -> str | None:
    name = "python" if _PYTHON.fullmatch(os.path.basename(word)) else os.path.basename(word)
    return name if name in _LAUNCHERS else None


def _count_ranks(flags: dict[str, str | None]) -> int | None:
    if devices := (flags.get("include") or flags.get("i") or "").partition("@")[0].partition(":")[2]:
        return len(devices.split(","))
    count = flags.get("nprocpernode") or flags.get("numgpus") or flags.get("numaccelerators")
    if count in (None, "auto", "gpu", "cpu", "-1"):
        return None
    if not str(count).isdecimal() or not int(str(count)):
        raise UsageError(f"the command's number of processes should be a whole number above 0, and is {count!r}")
    return int(str(count))


def find_script(typed: str) -> Path:
    """A file, or an installed command that is written in Python, such as a package's console script."""
    script = Path(typed)
    if not os.path.isfile(script) and os.sep not in typed and (installed := shutil.which(typed)):
        script = Path(installed)
    if not os.path.isfile(script):
        nearby = [str(file) for file in script.parent.glob("*.py")] if os.path.isdir(script.parent) else []
        raise UsageError(f"there is no script {typed}{did_you_mean(typed, nearby)}")
    if script.suffix != ".py" and not _is_python(script):
        raise UsageError(f"{typed} is no Python script; give the torchrun or python command that it runs instead")
    return script


def _is_python(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            start = opened.read(512)
    except OSError as error:
        raise UsageError(f"{file}: cannot read it: {error.strerror}") from None
    if start.startswith(b"#!"):  # pip hides a long path to Python behind a shell's `exec`.
        return b"python" in start.partition(b"\n")[0] or b"\n'''exec'" in start
    return file.suffix != ".sh" and b"\0" not in start
