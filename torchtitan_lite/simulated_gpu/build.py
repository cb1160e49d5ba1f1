"""Builds the device, once for each installation of torch."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from torchtitan_lite.core.errors import UsageError

_SOURCES = Path(__file__).with_name("native")
# `load` would need ninja, and its lock outlives a killed runner.
_TORCH_FLAGS = (
    "from torch.utils.cpp_extension import include_paths, library_paths\n"
    "print(*(f'-I{path}' for path in include_paths()), *(f'-L{path}' for path in library_paths()), sep='\\n')"
)
_FLAGS = ("-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fvisibility-inlines-hidden", "-DUSE_DISTRIBUTED")


class BuildError(UsageError):
    pass


def library(cache: Path, on_build: Callable[[], None] = lambda: None) -> Path:
    """The device for this interpreter's torch. A second caller waits for the first one's build."""
    path = cache / f"{_digest()}.so"
    if path.exists():
        return path
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise BuildError(
            f"simulated GPUs need a C++ compiler, and there is no {compiler[0]}; "
            "install one, as with `apt install g++` or `dnf install gcc-c++`, or name it in CXX"
        )
    on_build()
    try:
        cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                unfinished = path.with_suffix(f".{os.getpid()}.part")
                flags = _run([sys.executable, "-c", _TORCH_FLAGS], cache).splitlines()
                source = str(_SOURCES / "device.cpp")
                _run([*compiler, *_FLAGS, source, *flags, "-lc10", "-ltorch_cpu", "-o", str(unfinished)], cache)
                unfinished.replace(path)
    except OSError as error:
        raise BuildError(
            f"{cache}: cannot build the simulated GPU there: {error.strerror}; set XDG_CACHE_HOME"
        ) from None
    return path


def print_library(cache: str) -> str | None:
    """For a test under another interpreter. Prints an empty line before a build, and returns the error."""
    try:
        print(library(Path(cache), lambda: print(flush=True)))
    except BuildError as error:
        return str(error)
    return None


def _digest() -> str:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise BuildError(f"{sys.executable} has no torch")
    files = [Path(torch.origin).with_name("version.py"), *sorted(_SOURCES.iterdir())]
    return hashlib.sha256(repr([os.uname().machine, _FLAGS, *map(Path.read_bytes, files)]).encode()).hexdigest()[:24]


def _run(command: list[str], cwd: Path) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines()
        errors = "\n".join([line for line in lines if "error" in line.lower()][:5] or lines[-5:])
        raise BuildError(
            f"the simulated GPU did not build, which needs a compiler with C++20; name one in CXX\n{errors}"
        )
    return done.stdout
