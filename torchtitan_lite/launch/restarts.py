"""Keeps the probe in a script that starts itself again with `os.execv`."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.core.records import UnfollowedRecord
from torchtitan_lite.launch.isolation import guard
from torchtitan_lite.launch.isolation.view import View
from torchtitan_lite.launch.job import BOOT, LIBRARIES_VARIABLE, JobSpec
from torchtitan_lite.launch.rank import RankProcess, run_rank

_SPEC_VARIABLE = "TITAN_TEST_RESTART"


def follow_restarts(process: RankProcess, libraries: str) -> None:
    """Every `os.exec*` function ends in one of the two that are wrapped."""
    pid, execve = os.getpid(), os.execve

    def restart(original: Callable[..., Any], path: Any, argv: Sequence[Any], env: Mapping | None = None) -> Any:
        context = process.context
        if os.getpid() == pid and os.access(path, os.X_OK):
            spec = _same_job(process.spec, [os.fsdecode(arg) for arg in argv[1:]])
            if spec and not context.steps_done and os.path.samefile(path, sys.executable):
                ours = {_SPEC_VARIABLE: spec.to_json(), LIBRARIES_VARIABLE: libraries}
                execve(
                    path, [argv[0], "-u", BOOT, f"{__name__}:main"], {**(os.environ if env is None else env), **ours}
                )
            context.write(UnfollowedRecord("exec", context.steps_done + 1))
        return original(path, argv, *([] if env is None else [env]))

    intercept(("os", "execv"), restart)
    intercept(("os", "execve"), restart)


def _same_job(spec: JobSpec, words: list[str]) -> JobSpec | None:
    """None unless Python's arguments are a script or a module, with no option that changes the interpreter."""
    spec = replace(spec, cwd=os.getcwd(), env={})
    match words[1:] if words[:1] == ["-u"] else words:
        case ["-m", module, *args]:
            return replace(spec, script=None, module=module, args=args)
        case [script, *args] if not script.startswith("-"):
            return replace(spec, script=script, module=None, args=args)
    return None


def main() -> int:
    spec = JobSpec.from_json(os.environ.pop(_SPEC_VARIABLE))
    if spec.view:  # The kernel's part of the isolation outlives an exec, and Python's does not.
        guard.install(View.of(spec.view))
    return run_rank(spec, {}, full_exit=True)
