"""One rank, under every launcher: it installs the probe, and runs the program as `python -u program` would."""

import atexit
import builtins
import contextlib
import ctypes
import gc
import importlib
import io
import os
import re
import runpy
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Mapping
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader
from typing import Any

from torchtitan_lite.core.live import LAUNCH, STOP_REQUEST, TEARDOWN, Frame, RankError
from torchtitan_lite.core.records import Record
from torchtitan_lite.core.secrets import hide, redact, secret_values
from torchtitan_lite.launch.job import JobSpec
from torchtitan_lite.probe import liveness
from torchtitan_lite.probe.context import ProbeContext

_LONGEST_ERROR = 20_000


class _RankContext(ProbeContext):
    """Data loader workers and other forks inherit the probe, but they are not the rank."""

    def __init__(self, *args: Any) -> None:
        self.pid = os.getpid()
        super().__init__(*args)

    def write(self, record: Record) -> None:
        if os.getpid() == self.pid:
            super().write(record)

    def finish_step(self) -> None:
        if os.getpid() == self.pid:
            super().finish_step()


def run_rank(spec: JobSpec, rank_env: Mapping[str, str]) -> int:
    """Run the program with the probe in it, and return its exit code."""
    os.environ.update({**spec.env, **rank_env})
    os.environ.pop("TITAN_TEST_LIBRARIES", None)
    secrets = secret_values(os.environ)  # The program may remove them from the environment.
    _share_cores()
    _reset_inherited_state()
    context = _RankContext(spec.settings, spec.folders, int(os.environ["RANK"]), spec.device)
    reporter = liveness.Reporter(context)

    def program() -> None:
        with context.in_phase(LAUNCH):
            reporter.start()
            os.chdir(spec.cwd)
            from torchtitan_lite.probe.install import install_probe

            _prepare_main(spec.script, spec.module, spec.args)
            install_probe(context)
            _forget_shadowed_modules()
        reporter.report()
        _run_main(spec.script, spec.module)

    def attempt(function: Callable[[], None], first: bool) -> int:
        try:
            function()
        except BaseException as error:
            code = _exit_code(error)
            if first and os.getpid() == context.pid:
                if code:
                    _record_error(
                        error, spec, context.rank, context.phase if function is program else TEARDOWN, secrets
                    )
                    reporter.snapshot()
                elif not _is_normal_exit(error):
                    exit_frames.extend(_frames(error))
            _print_error(error)
            return code
        return 0

    exit_frames: list[Frame] = []
    code = attempt(program, first=True)
    if os.getpid() == context.pid:
        reporter.program_ended(exit_frames)
        while context.exit_listeners:  # A listener that raises must not prevent the others from running.
            failure = attempt(context.finish, first=not code)
            code = code or failure
    _shut_down()
    return code


def _share_cores() -> None:
    """With more ranks than cores, a rank that wakes up should not preempt one that computes."""
    with contextlib.suppress(AttributeError, OSError):
        if int(os.environ["LOCAL_WORLD_SIZE"]) > len(os.sched_getaffinity(0)):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _exit_code(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 1
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def _program_traceback(error: BaseException) -> types.TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return frames


def _frames(error: BaseException) -> list[Frame]:
    return [
        Frame(frame.filename, frame.lineno or 0, frame.name)
        for frame in traceback.extract_tb(_program_traceback(error))
    ]


def _is_normal_exit(error: BaseException) -> bool:
    """`sys.exit(main())`, or a command-line library's exit, is a program's ordinary end."""
    last = traceback.extract_tb(error.__traceback__, limit=-1)[-1]
    return "-packages" in last.filename or bool(re.search(r"[eE]xit\(\s*[\w.]+\(", last.line or ""))


def _print_error(error: BaseException) -> None:
    with contextlib.suppress(Exception):
        if not isinstance(error, SystemExit):
            frames = _program_traceback(error)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        elif error.code is not None and not isinstance(error.code, int):
            print(error.code, file=sys.stderr)


def _record_error(error: BaseException, spec: JobSpec, rank: int, phase: str, secrets: list[str]) -> None:
    if STOP_REQUEST in spec.live.names():
        return  # The error comes from its peers being killed.

    def masked(text: str) -> str:
        return redact(hide(text, secrets), os.environ)

    now = time.time()
    report = traceback.TracebackException(type(error), error, _program_traceback(error))
    text = masked("".join(report.format()))
    if len(text) > _LONGEST_ERROR:
        text = f"{text[: _LONGEST_ERROR // 2]}\n[...]\n{text[-_LONGEST_ERROR // 2 :]}"
    name = type(error).__name__
    message = f"{name}: {error}" if isinstance(error, SyntaxError) else "".join(report.format_exception_only())
    state = RankError(now, name, masked(message).strip()[:2000], text, _frames(error), phase)
    spec.live.write(f"rank{rank}.error", state)


def _reset_inherited_state() -> None:
    """Reset what a new interpreter would not inherit. Python reseeds `random` by itself."""
    tempfile.tempdir = None
    time.tzset()
    importlib.invalidate_caches()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _prepare_main(script: str | None, module: str | None, args: list[str]) -> None:
    sys.argv = [script or "-m", *args]
    sys.orig_argv = [sys.executable, "-u", *([script] if script else ["-m", str(module)]), *args]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    if script and os.path.isdir(script):
        sys.path.insert(0, os.path.abspath(script))
    elif not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)) if script else os.getcwd())


def _forget_shadowed_modules() -> None:
    """A `profile.py` beside the script shadows the standard library's, even though the server imported that first."""
    with contextlib.suppress(OSError):
        for name in {entry.removesuffix(".py") for entry in os.listdir(sys.path[0])} & set(sys.modules):
            loaded = getattr(sys.modules[name], "__spec__", None)
            local = PathFinder.find_spec(name, sys.path[:1])
            if name == "torchtitan_lite" or not (loaded and loaded.has_location and local and local.origin):
                continue
            if not os.path.samefile(local.origin, loaded.origin):
                for stale in [other for other in sys.modules if other.partition(".")[0] == name]:
                    del sys.modules[stale]


def _run_main(script: str | None, module: str | None) -> None:
    if script is None or os.path.isdir(script):
        # This is what `python -m` calls. `run_module` would remove `__main__` before exit handlers run.
        runpy._run_module_as_main(module or "__main__", script is None)  # type: ignore[attr-defined]
        return
    path = os.path.join(os.getcwd(), script)
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(code, namespace)


def _shut_down() -> None:
    """Do what a program can rely on at exit, but skip the slow teardown of torch's modules."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    threading.excepthook = lambda _: None  # Python would have frozen the daemon threads by now.
    namespace = vars(sys.modules["__main__"])
    for name, value in reversed(list(namespace.items())):
        if not name.startswith("__") and not issubclass(type(value), (type, types.ModuleType, types.FunctionType)):
            namespace[name] = value = None
    _close_files()
    ctypes.CDLL(None).fflush(None)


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
    """The order of closing: text, codecs such as gzip, buffers, descriptors. Each flushes into the next."""
    if isinstance(file, io.TextIOWrapper):
        return 0
    if isinstance(file, (io.BufferedWriter, io.BufferedRandom)):
        return 2
    return 3 if isinstance(file, io.FileIO) else 1
