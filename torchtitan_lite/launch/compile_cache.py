"""Makes compiling cheaper: one cache for all ranks and runs, and a warm-up of the compiler before ranks are forked."""

import fcntl
import math
import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from torchtitan_lite import simulated_gpu
from torchtitan_lite.compat import compiler, inductor_cache
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.launch.environment import has_gpu_driver

WARM_UP = f"{__name__}:warm_up"

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_MARKER = ".titan-test-cache"
# Inductor puts paths into the compiler's command line without quotes.
_BREAKS_COMMANDS = re.compile(r"""[\s'"\\]""")


class CompileCache:
    """Open for the length of a run. The last runner to close it prunes the folder to its limit, if we own the folder.

    We own a folder that was empty when we first used it, but never the user's `TORCHINDUCTOR_CACHE_DIR`.
    """

    def __init__(self, folder: Path | None = None, enabled: bool = True, limit_mb: float = math.inf) -> None:
        users = _users_folder() if folder is None else None
        self.folder = (folder or users or cache_home() / "compile").absolute()
        self.warnings: list[str] = []
        self._enabled = enabled
        self._chosen = folder is not None or users is not None
        self._may_own = users is None
        self._limit_bytes = limit_mb * 1e6
        self._marker: IO[bytes] | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> "CompileCache":
        if self._enabled and (problem := self._open()):
            if self._chosen:
                raise UsageError(f"{self.folder}: cannot be the compile cache: {problem}")
            self.warnings.append(f"the compile cache lasts only for this run, since {self.folder} fails: {problem}")
        elif self._enabled:
            return self
        self.folder = self._cleanup.enter_context(_temporary_folder())
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        if self._marker is not None:
            with self._marker, suppress(OSError):
                fcntl.flock(self._marker, fcntl.LOCK_UN)
                fcntl.flock(self._marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _prune(self.folder, self._limit_bytes)
            self._marker = None

    @property
    def env(self) -> dict[str, str]:
        return {_VARIABLE: str(self.folder), inductor_cache.HEADERS_VARIABLE: str(self.folder / "precompiled_headers")}

    @contextmanager
    def for_job(self, cold: bool = False) -> Iterator[dict[str, str]]:
        """A job's variables. A cold job shares only the precompiled headers, which hold nothing of any model."""
        if self._enabled and not cold:
            yield self.env
            return
        with _temporary_folder() as folder:
            yield {**self.env, _VARIABLE: str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}

    def _open(self) -> str | None:
        if self._may_own and _BREAKS_COMMANDS.search(str(self.folder)):
            return "torch cannot build kernels under a path with spaces or quotes"
        marker = self.folder / _MARKER
        try:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if not os.access(self.folder, os.W_OK):
                return "it is not writable"
            if self._may_own and (not any(self.folder.iterdir()) or marker.exists()):
                self._marker = marker.open("a+b")
                fcntl.flock(self._marker, fcntl.LOCK_SH)
        except OSError as error:
            return error.strerror or str(error)
        return None


def warm_up() -> None:
    """Pays the compiler's fixed costs once, in the server that forks the jobs that compile."""
    import torch

    inductor_cache.adopt_environment()
    inductor_cache.repair_damaged_entries()
    compiler.load_compiler()
    # Any compile starts CUDA where there are GPUs, and no fork could use it afterwards.
    if has_gpu_driver() or simulated_gpu.is_on():
        return

    def tiny(x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x @ x)

    # The product needs no kernel of its own, so this builds the headers and little else.
    # It has no gradient: a backward pass may start autograd's threads, after which no fork can run one.
    with compiler.throwaway_compiles():
        torch.compile(tiny, fullgraph=True)(torch.ones(4, 4))


def remote_cache_env(url: str) -> dict[str, str]:
    """Graphs are looked up in Redis alone, since a hit in the local cache would hide it from the test."""
    return {
        "TORCHINDUCTOR_REDIS_URL": url,
        "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "1",
        "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "1",
        "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "1",
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    }


def missing_redis() -> str | None:
    """Without the package torch logs a warning and goes on with no remote cache."""
    if find_spec("redis") is None:
        return "a remote cache needs the redis package: pip install 'torchtitan-lite[redis]'"
    return None


def missing_compiler() -> str | None:
    """Why inductor could not build kernels here, or None when it can."""
    cxx = os.environ.get("CXX", "g++")
    if shutil.which(cxx):
        return None
    if "CXX" in os.environ:
        return f"torch.compile needs a C++ compiler, and CXX names {cxx!r}, which was not found"
    return f"torch.compile needs a C++ compiler, and {cxx} is not on PATH: install it, or name another in CXX"


def cache_home() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache")) / "torchtitan-lite"


def _users_folder() -> Path | None:
    if not os.environ.get(_VARIABLE):
        return None
    folder = Path(os.environ[_VARIABLE])
    # Importing torch's compiler, as a Python suite may, sets the variable to torch's own default.
    is_default = folder.parent == Path(tempfile.gettempdir()) and folder.name.startswith("torchinductor_")
    return None if is_default and "torch._dynamo" in sys.modules else folder


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="titan-test-cache-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _prune(folder: Path, limit_bytes: float) -> None:
    """Remove the entries used longest ago. An entry is the files that share a key, or a Triton kernel's folder."""
    entries: dict[tuple[str, str], list[tuple[str, os.stat_result]]] = defaultdict(list)
    for parent, _, names in os.walk(folder):
        whole_folder = parent.startswith(str(folder / "triton"))
        for name in names:
            if name != _MARKER:
                path = os.path.join(parent, name)
                entries[parent, "" if whole_folder else name.partition(".")[0]].append((path, os.lstat(path)))
    excess = sum(status.st_size for files in entries.values() for _, status in files) - limit_bytes
    for files in sorted(entries.values(), key=lambda files: max(max(s.st_atime, s.st_mtime) for _, s in files)):
        if excess <= 0:
            break
        for path, status in files:
            os.unlink(path)
            excess -= status.st_size
        with suppress(OSError):
            os.removedirs(os.path.dirname(path))  # The marker file stops this at the cache's root.
