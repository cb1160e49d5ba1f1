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

from torchtitan_lite.compat.gloo_threads import let_workers_finish
from torchtitan_lite.core.live import LAUNCH, STOP_REQUEST, TEARDOWN, Frame, RankError
from torchtitan_lite.core.secrets import fill_variables
from torchtitan_lite.launch import masking
from torchtitan_lite.launch.job import LIBRARIES_VARIABLE, JobSpec
from torchtitan_lite.launch.piped_input import connect_input
from torchtitan_lite.launch.placeholders import fill_in_rank
from torchtitan_lite.launch.preload import rebind_torch_functions
from torchtitan_lite.probe import liveness
from torchtitan_lite.probe.context import ProbeContext
from torchtitan_lite.probe.control.seed import seed_generators

_LONGEST_ERROR = 20_000


class RankProcess:
    """Runs the program's code in one rank, and reports to the watchdog how that goes."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.context = ProbeContext(spec.settings, spec.folders, spec.device, masking.masked_record)
        self.exit_code: int | None = None
        masking.install(spec)
        self._exit_frames: list[Frame] = []

    def run_program(self, full_exit: bool) -> int:
        rank = int(os.environ["RANK"])
        self._start(rank, f"rank{rank}")
        self.exit_code = self._attempt(self._program)
        self._finish()
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        # A daemon thread that is inside torch aborts the process as Python exits. That exit takes most of a second.
        has_threads = any(map(_may_enter_torch, threading.enumerate()[1:]))
        if full_exit or (has_threads and not self.exit_code and not self.spec.plain_fork):
            self._prepare_for_exit()
            ctypes.pythonapi.Py_Exit(self.exit_code)
        _exit_quickly()
        return self.exit_code

    def run_as_worker(self, rank: int, function: Callable[[], None]) -> None:
        """`multiprocessing` prints a worker's error, and ends its process."""
        is_fork = self.context.rank >= 0  # A fork inherits torch's generator, also without the runner.
        self._start(rank, f"worker{rank}")
        if not is_fork:
            seed_generators(self.context)
        self._reporter.report()
        self.context.is_muted = False  # The probe mutes itself in a fork.
        self.context.add(self._reporter)
        self.exit_code = 0
        try:
            function()
        except BaseException as error:
            self.exit_code = self._note_exception(error, self.context.phase)
            raise
        finally:
            if STOP_REQUEST not in self.spec.live.names():  # Otherwise its parent was killed, and it did not finish.
                self._finish()
            self._prepare_for_exit()

    def _start(self, rank: int, name: str) -> None:
        self._pid, self._name = os.getpid(), name
        self.context.start_recording(rank)
        self._reporter = liveness.Reporter(self.context, name)
        self._reporter.start()

    def _program(self) -> None:
        spec = self.spec
        with self.context.in_phase(LAUNCH):
            libraries = os.environ.pop(LIBRARIES_VARIABLE, "")
            os.chdir(spec.cwd)
            from torchtitan_lite.launch.restarts import follow_restarts
            from torchtitan_lite.launch.spawn import track_workers
            from torchtitan_lite.probe.install import install_probe

            args = [fill_variables(arg, os.environ) for arg in fill_in_rank(spec.args, spec.folders)]
            _prepare_main(spec.script, spec.module, args)
            connect_input(self.context.rank)
            install_probe(self.context)
            if spec.ngpu == 1 and not spec.plain_fork:
                track_workers(self, libraries)
            follow_restarts(self, libraries)
            rebind_torch_functions()
            _forget_shadowed_modules()
            seed_generators(self.context)
        self._reporter.report()
        _run_main(spec.script, spec.module)

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            self._reporter.program_ended(self._exit_frames)
            failure = self._attempt(self.context.finish, TEARDOWN)
            if failure:  # A hook that raises at the last step must not keep the instruments from finishing.
                self._attempt(self.context.finish, TEARDOWN)
            self.exit_code = self.exit_code or failure

    def _attempt(self, function: Callable[[], None], phase: str | None = None) -> int:
        try:
            function()
        except BaseException as error:
            code = self._note_exception(error, phase or self.context.phase)
            _print_error(error)
            return code
        return 0

    def _note_exception(self, error: BaseException, phase: str) -> int:
        code = _exit_code(error)
        if os.getpid() == self._pid and not self.exit_code:
            if code:
                self._record_error(error, phase)
                self._reporter.snapshot()
            elif not _is_normal_exit(error):
                self._exit_frames = _frames(error)
        return code

    def _record_error(self, error: BaseException, phase: str) -> None:
        if STOP_REQUEST in self.spec.live.names():
            return  # The error comes from its peers being killed.

        now = time.time()
        masking.learn_from_other_processes()
        report = traceback.TracebackException(type(error), error, _program_traceback(error))
        text = masking.masked("".join(report.format()))
        if len(text) > _LONGEST_ERROR:
            text = f"{text[: _LONGEST_ERROR // 2]}\n[...]\n{text[-_LONGEST_ERROR // 2 :]}"
        name = type(error).__name__
        message = f"{name}: {error}" if isinstance(error, SyntaxError) else "".join(report.format_exception_only())
        state = RankError(now, name, masking.masked(message).strip()[:2000], text, _frames(error), phase)
        self.spec.live.write(f"{self._name}.error", state)

    def _prepare_for_exit(self) -> None:
        """Neither our own thread nor a late gloo worker may be what aborts the process."""
        if os.getpid() == self._pid:
            self._reporter.stop()
            let_workers_finish()


def run_rank(spec: JobSpec, rank_env: Mapping[str, str], full_exit: bool = False) -> int:
    """Run the program with the probe in it, and return its exit code. With `full_exit`, Python exits instead."""
    # torch's `@record` would write an error there with its secrets. The rank's own record of the error is masked.
    os.environ.update({**spec.env, **rank_env, "TORCHELASTIC_ERROR_FILE": os.devnull})
    _share_cores()
    _reset_inherited_state()
    return RankProcess(spec).run_program(full_exit)


def _share_cores() -> None:
    """With more ranks than cores, a rank that wakes up should not preempt one that computes."""
    with contextlib.suppress(OSError):
        if int(os.environ["LOCAL_WORLD_SIZE"]) > len(os.sched_getaffinity(0)):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _may_enter_torch(thread: threading.Thread) -> bool:
    """Every progress bar of tqdm leaves a thread behind, which only redraws the bar."""
    return not thread.name.startswith("titan-test") and type(thread).__module__ != "tqdm._monitor"


def _exit_code(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 1
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def _program_traceback(error: BaseException) -> types.TracebackType | None:
    frames = error.__traceback__
    while frames and os.path.dirname(frames.tb_frame.f_code.co_filename) == os.path.dirname(__file__):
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


def _exit_quickly() -> None:
    """Do what a program can rely on at exit, but skip the slow teardown of torch's modules."""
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
