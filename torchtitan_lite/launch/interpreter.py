"""Makes a forked process start and end as `python -u program` would."""

import atexit
import builtins
import contextlib
import gc
import importlib
import io
import os
import runpy
import sys
import tempfile
import threading
import time
import types
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader

from torchtitan_lite.launch.processes import libc


def become_fresh() -> None:
    """Drop what a new interpreter would not have inherited. Python reseeds `random` by itself."""
    tempfile.tempdir = None
    time.tzset()
    importlib.invalidate_caches()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def prepare_main(script: str | None, module: str | None, args: list[str]) -> None:
    sys.argv = [script or "-m", *args]
    sys.orig_argv = [sys.executable, "-u", *([script] if script else ["-m", str(module)]), *args]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    if script and os.path.isdir(script):
        sys.path.insert(0, os.path.abspath(script))
    elif not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)) if script else os.getcwd())


def forget_shadowed_modules() -> None:
    """A `profile.py` beside the script wins over the library's, even though that one was imported first."""
    with contextlib.suppress(OSError):
        for name in {entry.removesuffix(".py") for entry in os.listdir(sys.path[0])} & set(sys.modules):
            loaded = getattr(sys.modules[name], "__spec__", None)
            local = PathFinder.find_spec(name, sys.path[:1])
            if name == "torchtitan_lite" or not (loaded and loaded.has_location and local and local.origin):
                continue
            if not os.path.samefile(local.origin, loaded.origin):
                for stale in [other for other in sys.modules if other.partition(".")[0] == name]:
                    del sys.modules[stale]


def run_main(script: str | None, module: str | None) -> None:
    if script is None or os.path.isdir(script):
        # This is what `python -m` calls. `run_module` would take `__main__` away before exit handlers run.
        runpy._run_module_as_main(module or "__main__", script is None)  # type: ignore[attr-defined]
        return
    path = os.path.join(os.getcwd(), script)
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(code, namespace)


def shut_down() -> None:
    """Do what a program can rely on at exit, and skip taking torch's thousands of modules apart."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    threading.excepthook = lambda _: None  # Python would have frozen the daemon threads by now.
    namespace = vars(sys.modules["__main__"])
    for name, value in reversed(list(namespace.items())):
        if not name.startswith("__") and not issubclass(type(value), (type, types.ModuleType, types.FunctionType)):
            namespace[name] = value = None
    _close_files()
    libc.fflush(None)


def _close_files() -> None:
    streams = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for stream in streams:
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    # Every file derives from this class, and testing for it is much faster than for the abstract `IOBase`.
    file_type = io.IOBase.__mro__[1]
    files = [item for item in gc.get_objects() if issubclass(type(item), file_type)]
    for file in sorted(files, key=_layer):
        with contextlib.suppress(Exception):
            if file.writable() and not any(file is stream for stream in streams):
                file.close()


def _layer(file: object) -> int:
    """Text, then such layers as gzip, then buffers, then descriptors: each writes into the next as it closes."""
    if isinstance(file, io.TextIOWrapper):
        return 0
    if isinstance(file, (io.BufferedWriter, io.BufferedRandom)):
        return 2
    return 3 if isinstance(file, io.FileIO) else 1
