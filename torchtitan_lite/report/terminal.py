"""A run as it happens: redrawn in a terminal, one plain line an event anywhere else."""

import time
from dataclasses import dataclass, field, replace

from rich.console import Group
from rich.live import Live
from rich.text import Text

from torchtitan_lite.core.text import duration, one_line, plural, printable
from torchtitan_lite.report import words
from torchtitan_lite.report.closing import STATUS_STYLES, print_closing
from torchtitan_lite.report.console import Screen
from torchtitan_lite.results import events
from torchtitan_lite.results.model import TestResult

BAR_WIDTH = 20
LABEL_WIDTH = 8


@dataclass(frozen=True)
class _Work:
    ngpu: int
    started: float = field(default_factory=time.monotonic)
    phase: str = "starting"
    step: int = 0


class TerminalReporter:
    """A listener for the run's events. Use it as a context manager, which gives the cursor back."""

    def __init__(self, verbose: bool = False) -> None:
        self._verbose = verbose
        self._screen = Screen()
        self._live: Live | None = None
        self._started = time.monotonic()
        self._total = 0
        self._verdicts: list[TestResult] = []
        self._running: dict[str, _Work] = {}

    def __enter__(self) -> "TerminalReporter":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_redrawing()

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                self._start(event)
            case events.Notice(text):
                self._say("note", "cyan", text)
            case events.WorkStarted(name, ngpu, is_reference):
                self._running[name] = _Work(ngpu)
                if not self._live:
                    kind = "reference, " if is_reference else ""
                    self._say("start", "dim", f"{name} ({kind}{plural(ngpu, 'rank')})")
            case events.WorkProgressed(name, phase, step) if name in self._running:
                self._running[name] = replace(self._running[name], phase=phase, step=step)
            case events.WorkEnded(name):
                self._running.pop(name, None)
            case events.RankOutput(name, rank, line) if self._verbose:
                prefix = self._screen.text(f"[{one_line(name)} rank {rank}] ", "dim")
                for part in printable(line).rstrip("\n").split("\n"):
                    self._screen.say(prefix, part)
            case events.Verdict(result):
                self._verdict(result)
            case events.RunFinished(out, result):
                self._stop_redrawing()
                print_closing(self._screen, result, out)

    def _start(self, event: events.RunStarted) -> None:
        self._total = event.tests
        self._started = time.monotonic()
        self._say("run", "bold", f"{plural(event.tests, 'test')} on {event.device}, into {event.out}")
        if self._screen.can_redraw:
            self._live = Live(
                console=self._screen, get_renderable=self._progress, transient=True, redirect_stderr=False
            )
            with self._screen.tolerating_hangup():
                self._live.start(refresh=True)

    def _stop_redrawing(self) -> None:
        if self._live:
            with self._screen.tolerating_hangup():
                self._live.stop()
            self._live = None

    def _verdict(self, test: TestResult) -> None:
        self._verdicts.append(test)
        self._running.pop(test.name, None)
        count = f"[{len(self._verdicts):>{len(str(self._total))}}/{self._total}]"
        took = f" ({duration(test.seconds)})" if test.seconds else ""
        why = f": {one_line(cause, 400)}" if (cause := words.cause(test)) else ""
        self._say(test.status, STATUS_STYLES[test.status], f"{count} {test.name}{took}{why}")
        for warning in test.warnings:
            self._say("warning", "yellow", f"{test.name}: {warning}")

    def _say(self, label: str, style: str, text: str) -> None:
        self._screen.say(Text(label.ljust(LABEL_WIDTH - 1), style), " ", one_line(text, 2000))

    def _progress(self) -> Group:
        """Called from the thread that redraws, so it reads copies."""
        now, verdicts, running = time.monotonic(), list(self._verdicts), list(self._running.items())
        filled = BAR_WIDTH * len(verdicts) // max(self._total, 1)
        bar = "#" * filled + "-" * (BAR_WIDTH - filled) + " " if self._screen.width >= 70 else ""
        so_far = f"  {words.tally(verdicts)}" if verdicts else ""
        lines = [Text(f"{bar}{len(verdicts)}/{self._total}  {duration(now - self._started)}{so_far}", "bold")]
        room = max(self._screen.height - 4, 1)
        for name, work in running[:room]:
            step = f"step {work.step}, " if work.step else ""
            state = f"  {step}{work.phase}, {plural(work.ngpu, 'rank')}"
            lines.append(
                Text(f"{duration(now - work.started):>11}  ", "dim")
                + self._screen.text(one_line(name))
                + self._screen.text(state.replace("\n", " "), "dim")
            )
        if len(running) > room:
            lines.append(Text(f"{'':13}and {len(running) - room} more", "dim"))
        for line in lines:
            line.no_wrap, line.overflow = True, "crop"
        return Group(*lines)
