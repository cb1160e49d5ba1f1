"""Makes inductor's cache follow the job's variables, repair damaged entries, and compile each graph only once."""

import functools
import os
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import wrapt

from torchtitan_lite.compat.interception import Target, intercept

HEADERS_VARIABLE = "TITAN_TEST_HEADER_CACHE"

WRITE_SOURCE: Target = ("torch._inductor.codecache", "write")
WRITE_GRAPH_CODE: Target = ("torch._inductor.output_code", "CompiledFxGraph.write_to_disk")
BUILD: Target = ("torch._inductor.cpp_builder", "CppBuilder.build")

# torch reads these once, at import, which in a warm fork is before the job's variables were set.
SWITCHES = {
    "TORCHINDUCTOR_FX_GRAPH_CACHE": ("torch._inductor.config", "fx_graph_cache"),
    "TORCHINDUCTOR_AUTOGRAD_CACHE": ("torch._functorch.config", "enable_autograd_cache"),
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": ("torch._inductor.config", "fx_graph_remote_cache"),
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": ("torch._functorch.config", "enable_remote_autograd_cache"),
    "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": ("torch._inductor.config", "autotune_remote_cache"),
}

_BINARIES = (".so", ".gch", ".pch", ".o")
_CHECKSUM_SUFFIX = ".crc32"


def adopt_environment() -> None:
    for variable, (module_name, option) in SWITCHES.items():
        if module_name in sys.modules and os.environ.get(variable) in ("0", "1"):
            setattr(sys.modules[module_name], option, os.environ[variable] == "1")
    if HEADERS_VARIABLE in os.environ:
        wrapt.register_post_import_hook(_move_headers, "torch._inductor.codecache")


def _move_headers(codecache: Any) -> None:
    """torch keeps precompiled headers, of 150 MB each, in TMPDIR for ever, whatever its cache folder is."""
    codecache._HEADER_DIR = os.environ.get(HEADERS_VARIABLE, codecache._HEADER_DIR)
    codecache._HEADER_LOCK_DIR = os.path.join(codecache._HEADER_DIR, "locks")


@functools.cache
def repair_damaged_entries() -> None:
    """Check sources, kernels and precompiled headers. torch itself skips only a damaged graph.

    torch trusts every other file that exists, so a linker that was killed half-way would fail all later jobs.
    """
    intercept(WRITE_SOURCE, _write_source)
    intercept(WRITE_GRAPH_CODE, _write_graph_code)
    intercept(BUILD, _build_with_checksum)


def _write_source(original: Callable[..., tuple[str, str]], content: Any, *args: Any, **kwargs: Any) -> tuple[str, str]:
    """torch asks for a source just before it looks for what was built from it."""
    key, path = original(content, *args, **kwargs)
    source = Path(path)
    _restore(source, content)
    for binary in (source.with_suffix(".so"), source.with_suffix(".o"), Path(f"{path}.gch"), Path(f"{path}.pch")):
        if _is_damaged(binary):
            with _build_lock(key, source):  # Another rank may still be building the binary.
                if _is_damaged(binary):
                    binary.unlink()
    return key, path


def _write_graph_code(original: Callable[..., str], graph: Any) -> str:
    path = original(graph)
    _restore(Path(path), graph.source_code)
    return path


def _restore(path: Path, content: str | bytes) -> None:
    from torch._inductor.codecache import write_atomic

    wanted = content.encode() if isinstance(content, str) else content
    if path.read_bytes().strip() != wanted.strip():
        write_atomic(str(path), wanted)


def _build_lock(key: str, source: Path) -> Any:
    from filelock import FileLock
    from torch._inductor import codecache

    folder = codecache._HEADER_LOCK_DIR if source.parent == Path(codecache._HEADER_DIR) else codecache.get_lock_dir()
    return FileLock(os.path.join(folder, f"{key}.lock"), timeout=codecache.LOCK_TIMEOUT)


def _build_with_checksum(original: Callable[..., None], builder: Any) -> None:
    original(builder)
    target = Path(builder.get_target_file_path())
    if target.suffix in _BINARIES:
        with suppress(OSError):
            Path(f"{target}{_CHECKSUM_SUFFIX}").write_bytes(_checksum(target))


def _is_damaged(binary: Path) -> bool:
    try:
        return Path(f"{binary}{_CHECKSUM_SUFFIX}").read_bytes() != _checksum(binary)
    except FileNotFoundError:
        return binary.exists()


def _checksum(path: Path) -> bytes:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return b"%08x" % value


MESH_STATE: Target = ("torch.distributed.device_mesh", "DeviceMesh.__getstate__")


def keep_keys_stable() -> None:
    """A graph's key covers its pickled device meshes, and a mesh remembers a hash that differs in each process."""
    intercept(MESH_STATE, lambda original, mesh: {**original(mesh), "_hash": None})


COMPILE_GRAPH: Target = ("torch._inductor.compile_fx", "_compile_fx_inner")
LOAD_GRAPH: Target = ("torch._inductor.codecache", "FxGraphCache.load_with_key")

# The lock only saves work. If its holder is stuck or waits for other ranks, they go on after this timeout.
_LOCK_TIMEOUT_SECONDS = 120

_compiling = threading.local()


def compile_each_graph_once() -> None:
    """One process compiles a graph, while the others wait and then load it from the cache.

    torch does this for each C++ kernel, but lowers and schedules the whole graph in every rank.
    """
    intercept(COMPILE_GRAPH, _compile_graph)
    intercept(LOAD_GRAPH, _load_graph)


def _compile_graph(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outer = getattr(_compiling, "locks", None)
    with ExitStack() as _compiling.locks:
        try:
            return original(*args, **kwargs)
        finally:
            _compiling.locks = outer


def _load_graph(original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
    from filelock import FileLock
    from torch._inductor import codecache, config

    locks = getattr(_compiling, "locks", None)
    if locks is not None and config.fx_graph_cache:
        lock = FileLock(os.path.join(codecache.get_lock_dir(), f"{key}.graph.lock"), timeout=_LOCK_TIMEOUT_SECONDS)
        with suppress(OSError):  # filelock.Timeout is an OSError.
            lock.acquire()
            locks.callback(lock.release)
            if os.listdir(codecache.FxGraphCache._get_tmp_dir_for_key(key)):
                lock.release()  # The graph is cached, so all ranks can load it at once.
    return original(key, *args, **kwargs)
