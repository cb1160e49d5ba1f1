"""Runs a module of ours that needs torch. A fork of the warm server does that seconds sooner than a new interpreter."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.launch.job import Job, JobControl, Launcher

RunTool = Callable[[str, Sequence[str]], str]


def run_tool(launcher: Launcher, module: str, args: Sequence[str]) -> str:
    """Returns what the module writes into the file that is its last argument. Raises `UsageError` if it fails."""
    with tempfile.TemporaryDirectory(prefix="titan-test-") as name:
        folders, answer = JobFolders(Path(name)), Path(name, "answer")
        job = Job(module, folders, Path(name), 1, module=module, args=(*args, str(answer)), plain_fork=True)
        # It reports no progress, and reading a large checkpoint takes as long as it takes.
        outcome = launcher.run(replace(job, timeout=math.inf, stall_timeout=math.inf), JobControl())
        if outcome.finished:
            return answer.read_text(encoding="utf-8")
        last_line = folders.log(0).read_text(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(outcome.failure.summary if outcome.failure else last_line or f"{module} did not finish")
