"""`--watch`, for `run` and `try`."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from rich.text import Text

from torchtitan_lite.cli.run import on_stop_signals
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.text import name_list, one_line
from torchtitan_lite.report.console import Screen
from torchtitan_lite.runner.not_started import replace_results
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.watch.runner import NeedsNewProcess, WatchingRunner


def watch(options: RunOptions, run_once: Callable[[WatchingRunner], None]) -> NoReturn:
    """Call `run_once` now and after each save, until Ctrl-C."""
    screen = Screen()

    def say(text: str) -> None:
        screen.say(Text("watch   ", "bold cyan"), one_line(text.replace(f"{Path.cwd()}/", ""), 2000))

    runner = WatchingRunner(options, say)
    try:
        with on_stop_signals(runner.stop), runner:
            _run_rounds(runner, run_once, options.out, say)
    except NeedsNewProcess as file:
        if not runner.stopped:
            say(f"titan-test starts again, because it has imported {file}, which changed.")
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    raise KeyboardInterrupt


def _run_rounds(
    runner: WatchingRunner, run_once: Callable[[WatchingRunner], None], out: Path, say: Callable[[str], None]
) -> None:
    keys = "Enter runs every test, and Ctrl-C stops." if _call_on_enter(runner.run_everything) else "Ctrl-C stops."
    while not runner.stopped:
        runner.begin()
        try:
            run_once(runner)
        except UsageError as error:
            if not runner.has_files_to_watch:
                raise
            print(f"error: {error}", file=sys.stderr, flush=True)
            with suppress(OSError):
                replace_results(out, error)
        is_dropped = runner.interrupted
        runner.end()
        if not runner.interrupted:
            say(f"Waiting for a save. {keys}")
        saved = runner.wait()
        if not runner.stopped:
            cause = f"{name_list(saved, 3)} changed" if saved else "Running every test"
            Screen().say()
            say(f"{cause}, so the run in progress was dropped." if is_dropped else f"{cause}.")


def _call_on_enter(function: Callable[[], None]) -> bool:
    """Only in the foreground of a terminal, since reading would stop a background job."""
    try:
        if os.tcgetpgrp(0) != os.getpgrp():
            return False
    except OSError:
        return False

    def read_lines() -> None:
        with suppress(OSError):
            while os.read(0, 4096):
                function()

    threading.Thread(target=read_lines, daemon=True).start()
    return True
