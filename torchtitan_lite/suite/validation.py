"""What can be known about a test before a rank starts. Nothing here imports torch or the user's code."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from torchtitan_lite.core.errors import DoesNotFit, UsageError, did_you_mean
from torchtitan_lite.suite.model import TestDefinition

ValidateForTrainer = Callable[[TestDefinition], str | None]
"""`Adapter.validate` of the test's adapter. Adapters are a layer above suites, so callers pass it in."""


def validated(test: TestDefinition, validate: ValidateForTrainer) -> tuple[TestDefinition, str | None]:
    """The test, and what this machine lacks to run it. A matrix's combination that does not fit comes back skipped."""
    if test.skip:
        return test, None
    try:
        _check_files(test)
        return test, _check_jobs(test, validate)
    except UsageError as error:
        if test.matrix and isinstance(error, DoesNotFit):
            return replace(test, skip=f"does not fit: {error}"), None
        raise UsageError(f"{test.origin}: {error}") from None


def fits(test: TestDefinition, validate: ValidateForTrainer) -> bool:
    """Whether the test's settings go together on its ranks. Any other fault is reported when it is selected."""
    try:
        _check_jobs(test, validate)
    except UsageError as error:
        return not isinstance(error, DoesNotFit)
    return True


def _check_jobs(test: TestDefinition, validate: ValidateForTrainer) -> str | None:
    if test.ngpu % test.nnodes:
        raise DoesNotFit(f"{test.ngpu} ranks cannot be spread evenly over {test.nnodes} nodes")
    if test.resume_at and len(test.runs) > 1:
        raise UsageError("'resume_at' makes several jobs out of one; give 'overrides', not 'runs'")
    if any(later <= earlier for earlier, later in pairwise(test.resume_at)):
        raise UsageError(f"the steps of 'resume_at' must rise, and are {list(test.resume_at)}")
    if test.resume_at and test.max_steps and test.resume_at[-1] >= test.max_steps:
        raise UsageError(
            f"'resume_at' has step {test.resume_at[-1]}, but 'max_steps' is {test.max_steps}: "
            "nothing would be left to resume"
        )
    return validate(test)


def _check_files(test: TestDefinition) -> None:
    program = test.program
    if program.config:
        _require_file(program.config, "job config")
    if program.script:
        _require_file(program.script, "script")
    if test.accelerate_config:
        _require_file(test.accelerate_config, "Accelerate config")
    if program.python and not shutil.which(program.python):
        raise UsageError(f"there is no interpreter {program.python!r}")
    if program.module and not program.python:
        _require_module(program.module, test)
    for function in (*test.hooks, *test.checks):
        location, _, name = function.rpartition(":")
        if location.endswith(".py"):
            _require_function(Path(location), name)
        elif not program.python:
            _require_module(location, test)
    if test.remote_cache and not test.remote_cache.startswith(("redis://", "rediss://", "unix://")):
        raise UsageError("'remote_cache' takes a URL that starts with redis://, rediss:// or unix://")


def _require_file(file: Path, kind: str) -> None:
    if not os.path.isfile(file):
        try:
            neighbours = os.listdir(file.parent)
        except OSError:
            neighbours = []
        raise UsageError(f"there is no {kind} {file}{did_you_mean(file.name, neighbours)}")


def _require_module(module: str, test: TestDefinition) -> None:
    """Only the top package is looked up, because finding one inside it would import it."""
    package = module.partition(".")[0]
    folders = [str(test.cwd / folder) for folder in ["", *test.env.get("PYTHONPATH", "").split(os.pathsep)]]
    if test.program.script:
        folders.append(str(test.program.script.parent))
    try:
        found = PathFinder.find_spec(package, folders) or find_spec(package)
    except ValueError:  # imported already, and without a spec
        return
    if not found:
        raise UsageError(f"the module {package!r} is neither in {test.cwd} nor installed")


def _require_function(file: Path, name: str) -> None:
    _require_file(file, "file")
    try:
        text = file.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"{file}: cannot read it: {error.strerror}") from None
    # A name may also be assigned or imported, so only one that never occurs is surely wrong.
    if "import *" not in text and not re.search(rf"\b{name}\b", text):
        defined = re.findall(r"^def (\w+)", text, re.MULTILINE)
        raise UsageError(f"{file} has no function {name!r}{did_you_mean(name, defined)}")
