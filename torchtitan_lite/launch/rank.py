"""The life of one rank, under every launcher."""

import contextlib
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

from torchtitan_lite.core.live import STOP_REQUEST
from torchtitan_lite.core.records import Record
from torchtitan_lite.core.secrets import redact
from torchtitan_lite.launch import interpreter
from torchtitan_lite.launch.spec import JobSpec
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
    _share_cores()
    interpreter.become_fresh()
    context = _RankContext(spec.settings, spec.folders, int(os.environ["RANK"]), spec.device)
    reporter = liveness.Reporter(context)

    def program() -> None:
        with context.in_phase(liveness.LAUNCH):
            reporter.start()
            os.chdir(spec.cwd)
            from torchtitan_lite.probe.install import install_probe

            interpreter.prepare_main(spec.script, spec.module, spec.args)
            install_probe(context)
            interpreter.forget_shadowed_modules()
        reporter.report()
        interpreter.run_main(spec.script, spec.module)

    def attempt(function: Callable[[], None], first: bool) -> int:
        try:
            function()
        except BaseException as error:
            code = _exit_code(error)
            if first and os.getpid() == context.pid:
                if code:
                    _record(error, spec, context, ended=function is not program)
                    reporter.snapshot()
                elif not _ends_main(error):
                    exit_frames.extend(_frames(error))
            _show(error)
            return code
        return 0

    exit_frames: list[list[Any]] = []
    code = attempt(program, first=True)
    if os.getpid() == context.pid:
        reporter.program_ended(exit_frames)
        while context.exit_listeners:  # One that raises does not cost the others their turn.
            failure = attempt(context.finish, first=not code)
            code = code or failure
    interpreter.shut_down()
    return code


def _share_cores() -> None:
    """When ranks take turns on the cores, a rank that wakes should not push out one that computes."""
    with contextlib.suppress(AttributeError, OSError):
        if int(os.environ["LOCAL_WORLD_SIZE"]) > len(os.sched_getaffinity(0)):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _exit_code(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 1
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def _program_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (__file__, interpreter.__file__):
        frames = frames.tb_next
    return frames


def _frames(error: BaseException) -> list[list[Any]]:
    return [[frame.filename, frame.lineno, frame.name] for frame in traceback.extract_tb(_program_frames(error))]


def _ends_main(error: BaseException) -> bool:
    """`sys.exit(main())`, or a command-line library's exit, is a program's ordinary end."""
    last = traceback.extract_tb(error.__traceback__, limit=-1)[-1]
    return "-packages" in last.filename or bool(re.search(r"[eE]xit\(\s*[\w.]+\(", last.line or ""))


def _show(error: BaseException) -> None:
    with contextlib.suppress(Exception):
        if not isinstance(error, SystemExit):
            frames = _program_frames(error)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        elif error.code is not None and not isinstance(error.code, int):
            print(error.code, file=sys.stderr)


def _record(error: BaseException, spec: JobSpec, context: ProbeContext, ended: bool) -> None:
    if STOP_REQUEST in spec.live.names():
        return  # Its peers are being killed.
    now = time.time()
    report = traceback.TracebackException(type(error), error, _program_frames(error))
    text = redact("".join(report.format()), os.environ)
    if len(text) > _LONGEST_ERROR:
        text = f"{text[: _LONGEST_ERROR // 2]}\n[...]\n{text[-_LONGEST_ERROR // 2 :]}"
    message = f"{type(error).__name__}: {error}" if isinstance(error, SyntaxError) else None
    spec.live.write(
        f"rank{context.rank}.error",
        time=now,
        type=type(error).__name__,
        message=redact(message or "".join(report.format_exception_only()), os.environ).strip()[:2000],
        traceback=text,
        frames=_frames(error),
        phase=liveness.TEARDOWN if ended else context.phase,
        steps_done=context.steps_done,
    )
