"""Makes inductor's cache follow the job's variables, and mend damaged entries as it meets them.

torch trusts every file that exists, so a linker that was killed half-way would fail all later runs.
"""

import functools
import os
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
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
_SEAL = ".crc32"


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
def mend_damaged_entries() -> None:
    """torch itself passes over a damaged graph. This covers sources, kernels and precompiled headers."""
    intercept(WRITE_SOURCE, _write_source)
    intercept(WRITE_GRAPH_CODE, _write_graph_code)
    intercept(BUILD, _build_and_seal)


def _write_source(original: Callable[..., tuple[str, str]], content: Any, *args: Any, **kwargs: Any) -> tuple[str, str]:
    """torch asks for a source just before it looks for what was built from it."""
    key, path = original(content, *args, **kwargs)
    source = Path(path)
    _restore(source, content)
    for binary in (source.with_suffix(".so"), source.with_suffix(".o"), Path(f"{path}.gch"), Path(f"{path}.pch")):
        if _is_damaged(binary):
            with _build_lock(key, source):  # It may only be half-way through another rank's build.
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


def _build_and_seal(original: Callable[..., None], builder: Any) -> None:
    original(builder)
    target = Path(builder.get_target_file_path())
    if target.suffix in _BINARIES:
        with suppress(OSError):
            Path(f"{target}{_SEAL}").write_bytes(_checksum(target))


def _is_damaged(binary: Path) -> bool:
    try:
        return Path(f"{binary}{_SEAL}").read_bytes() != _checksum(binary)
    except FileNotFoundError:
        return binary.exists()


def _checksum(path: Path) -> bytes:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return b"%08x" % value
