"""The runner's side of simulated GPUs: their build for each interpreter, and their refusals."""

import os
import subprocess
from collections.abc import Callable

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.launch.compile_cache import cache_home
from torchtitan_lite.launch.job import BOOT, LIBRARIES_VARIABLE
from torchtitan_lite.results.model import Diagnosis
from torchtitan_lite.simulated_gpu import build

_BUILDING = "Building the simulated GPU for this torch, which takes about 20 s and is done once."


def needs_real_gpu(diagnosis: Diagnosis | None) -> bool:
    """Whether the job ended at something that has no meaning on the CPU. The device's Python and C++ both say this."""
    return diagnosis is not None and "needs a real GPU, and this rank has a simulated one" in diagnosis.summary


def device_library(python: str | None, notify: Callable[[str], None]) -> str:
    """Raises `BuildError`."""
    cache = cache_home() / "simulated_gpu"
    if python is None:
        return str(build.library(cache, lambda: notify(_BUILDING)))
    command = [python, BOOT, f"{build.__name__}:print_library", str(cache)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        with subprocess.Popen(command, env={**os.environ, LIBRARIES_VARIABLE: ""}, text=True, **pipes) as child:  # type: ignore[call-overload]
            if (line := child.stdout.readline()) == "\n":
                notify(_BUILDING)
                line = child.stdout.readline()
            error = child.stderr.read()
    except OSError as problem:
        raise UsageError(f"the interpreter {python} cannot be run: {problem.strerror}") from None
    if child.returncode:
        raise build.BuildError(error.strip())
    return line.rstrip("\n")
