"""The adapter for any script or module."""

import ast
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Literal

from torchtitan_lite.adapters.base import Adapter, JobPlan, NoReference, TrainerPlan, fill_placeholders
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.suite.script_source import parse_script

_COMPILE_OPTION = re.compile(r"(--?)?((torch|use|do)[-_.]?)?compile(=(true|1|yes|on))?", re.IGNORECASE)
_COMPILER_VARIABLES = re.compile(r"CXX|PATH|TORCH(DYNAMO|_COMPILE)_DISABLE|TORCHDYNAMO_SUPPRESS_ERRORS")
# The nodes whose children run whenever the node does.
_ALWAYS_ENTERED = (ast.With, ast.Assign, ast.AnnAssign, ast.Expr, ast.Call, ast.keyword)


class ScriptAdapter(Adapter):
    name = "script"

    def validate(self, test: TestDefinition) -> None:
        """Nothing is known about a script's arguments."""

    def plan(self, test: TestDefinition, folder: Path, device: str) -> TrainerPlan:
        runs = [*test.runs, *[(*test.runs[0], *test.resume_args)] * len(test.resume_at)]
        limits = [*test.resume_at, *[test.max_steps] * len(test.runs)]
        jobs = [
            JobPlan(overrides, fill_placeholders(test, overrides, folder), max_steps=limit)
            for overrides, limit in zip(runs, limits, strict=True)
        ]
        return TrainerPlan(
            jobs,
            script=test.program.script,
            module=test.program.module,
            compiles=_compiles(test, jobs, device),
            features=test.tags,
            fake_world=test.fake_world,
            divisors={"the number of ranks": test.ngpu},
        )

    def derive_reference(self, test: TestDefinition) -> NoReference:
        if test.resume_at:
            return NoReference(None)  # The unbroken run is its reference.
        if test.reference_args is None:
            return NoReference("the test has no reference; set reference = true, or matches to another test's name")
        # Its one-rank job is a repeat, which is planned from the test's records.
        return NoReference("a one-rank reference is derived only for a test of one job" if test.runs[1:] else None)


def _compiles(test: TestDefinition, jobs: list[JobPlan], device: str) -> Literal["no", "maybe", "yes"]:
    """Only a compile that surely happens gives `yes`, since a sound script must not be refused."""
    always = test.program.script is not None and _always_compiles(test.program.script)
    is_plain_setup = device != "cuda" and not any(map(_COMPILER_VARIABLES.fullmatch, test.env))
    is_switched_off = "TORCHDYNAMO_DISABLE" in os.environ or "TORCH_COMPILE_DISABLE" in os.environ
    if always and is_plain_setup and not is_switched_off:
        return "yes"
    return "maybe" if always or any(_COMPILE_OPTION.fullmatch(arg) for job in jobs for arg in job.args) else "no"


@lru_cache(maxsize=256)
def _always_compiles(script: Path) -> bool:
    """Whether the script calls `torch.compile` with the default backend, outside any condition."""
    return any(map(_calls_compile, parse_script(script).body))


def _calls_compile(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "torch.compile":
        return not any(keyword.arg in ("backend", "disable", None) for keyword in node.keywords)
    is_main = isinstance(node, ast.FunctionDef) and node.name == "main"
    is_main_guard = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    is_entered = is_main or is_main_guard or isinstance(node, _ALWAYS_ENTERED)
    return is_entered and any(map(_calls_compile, ast.iter_child_nodes(node)))
