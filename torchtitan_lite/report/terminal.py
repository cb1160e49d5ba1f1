"""A run in the terminal: live progress while it runs, then a table of the tests and each failure."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.cells import cell_len
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from torchtitan_lite.core.folders import REPORT
from torchtitan_lite.core.text import duration, one_line, plural, printable
from torchtitan_lite.report import findings, wording
from torchtitan_lite.report.console import Screen
from torchtitan_lite.results import events
from torchtitan_lite.results.earlier_failures import load_earlier_failures
from torchtitan_lite.results.model import RunResult, Status, TestResult

STATUS_STYLES: dict[Status, str] = {
    "failed": "bold red",
    "timeout": "bold red",
    "inconclusive": "bold yellow",
    "interrupted": "yellow",
    "flaky": "yellow",
    "passed": "green",
    "xfailed": "dim",
    "skipped": "dim",
}
BAR_WIDTH = 20
LABEL_WIDTH = 8
GAP = 2
MIN_NAME_WIDTH = 24
TRACEBACK_LINES = 7
UNCHECKED_LINES = 12

# A narrow window drops columns from the end.
COLUMNS: dict[str, Callable[[TestResult], str]] = {
    "time": lambda test: duration(test.seconds) if test.seconds else "",
    "ranks": lambda test: str(test.ngpu),
    "checks": wording.check_count,
    wording.MAX_ERROR: wording.max_error_text,
    "loss": wording.final_loss,
    "steps": lambda test: str(len(test.steps) or ""),
    "compile": lambda test: duration(test.compile.seconds) if test.compile else "",
    **wording.MEASUREMENTS,
}


def print_closing(screen: Screen, result: RunResult, out: Path, with_findings: bool = True) -> None:
    """Print the table, the artifact sizes and then the failures, which come last so that they stay on screen."""
    if result.tests:
        screen.say()
        screen.show(_table(screen, result))
    screen.say()
    if sizes := wording.sizes_line(result):
        screen.say(Text("artifacts  ", "dim"), sizes)
    if (out / REPORT).is_file():
        screen.say(Text("report     ", "dim"), one_line(str(out / REPORT)))
    if with_findings and (lint_help := wording.lint_help(result.tests)):
        screen.say(Text("lints      ", "dim"), one_line(lint_help))
    unchecked = wording.unchecked_lines(result.tests) if with_findings else []
    if unchecked[UNCHECKED_LINES + 1 :]:
        unchecked[UNCHECKED_LINES:] = [f"{len(unchecked) - UNCHECKED_LINES:,} more are in {REPORT}"]
    for line in unchecked:
        screen.say(Text("unchecked  ", "dim"), findings.openable(one_line(line, 1000), out))
    earlier: dict[str, list[str]] = {}
    for test in (failure.test for failure in load_earlier_failures(out, result)):
        earlier.setdefault("inconclusive" if test.status == "inconclusive" else "failed", []).append(test.name)
    for status, names in earlier.items():
        screen.say(Text("earlier    ", "dim"), one_line(f"{status} in an earlier run, not rerun: {', '.join(names)}"))
    first_with_error: dict[str, str] = {}
    for test in wording.problems(result) if with_findings else ():
        screen.say()
        screen.say(screen.text(f"{test.status.upper()} {one_line(test.name)}", STATUS_STYLES[test.status]))
        print_fields(screen, [*findings.failure_fields(test, out), *context_fields(test, out, first_with_error)])
    worst = wording.worst_first(result.tests)[0].status if result.tests else "skipped"
    screen.say()
    if tally := wording.change_tally(result):
        screen.say(screen.text(one_line(tally), "bold"))
    screen.say(screen.text(one_line(wording.headline(result)), f"bold {STATUS_STYLES[worst]}"))


def _table(screen: Screen, result: RunResult) -> Table:
    tests = result.tests
    names = [screen.text(one_line(test.name)) for test in tests]
    longest_name = max(name.cell_len for name in names)
    status_width = max(len("status"), *(len(test.status) for test in tests))
    room = screen.width - status_width - GAP - min(longest_name, max(MIN_NAME_WIDTH, screen.width // 2))

    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("status", no_wrap=True, min_width=status_width)
    table.add_column("test", overflow="fold")
    columns = []
    marks = {"note": lambda test: one_line(", ".join(wording.marks(test, result.device)))}
    for title, cell in (marks | COLUMNS).items():
        cells = [cell(test) for test in tests]
        if not any(cells):
            continue
        room -= max(map(cell_len, [title, *cells])) + GAP
        if room < 0:
            break
        table.add_column(title, justify="left" if title in marks else "right", no_wrap=True)
        columns.append(cells)
    for test, name, *cells in zip(tests, names, *columns, strict=True):
        table.add_row(Text(test.status, STATUS_STYLES[test.status]), name, *cells)
    return table


def print_fields(screen: Screen, fields: Iterable[findings.Field], indent: int = 2) -> None:
    previous = None
    for label, value in fields:
        first, *rest = printable(value).strip("\n").split("\n")
        shown = "" if label == previous == "evidence" else label
        screen.say(Text(f"{'':{indent}}{shown:<10}", "dim"), screen.text(first, "bold" if label == "cause" else ""))
        for line in rest:
            screen.say(Text(f"{'':{indent}}{'|':>8}  ", "dim"), line)
        previous = label


def context_fields(test: TestResult, out: Path, first_with_error: dict[str, str]) -> Iterator[findings.Field]:
    """What follows a test's findings. A diff or a traceback that an earlier test had too is not printed again."""
    for label, lines in [("diff", wording.diff_lines(test)), ("error", wording.traceback_tail(test, TRACEBACK_LINES))]:
        if text := "\n".join(lines):
            yield label, f"same as in {first_with_error[text]}" if text in first_with_error else text
            first_with_error.setdefault(text, one_line(test.name))
    if test.folder:
        yield "folder", str(out / test.folder)
    yield from (("then" if job else "torchrun", line) for job, line in enumerate(wording.torchrun_commands(test)))
    if test.rerun:
        yield "rerun", test.rerun


@dataclass(frozen=True)
class _Progress:
    ngpu: int
    started: float = field(default_factory=time.monotonic)
    phase: str = "starting"
    step: int = 0


class TerminalReporter:
    """Prints the run's events. Use it as a context manager, so that the cursor is restored."""

    def __init__(self, verbose: bool = False, with_findings: bool = True) -> None:
        """Without `with_findings`, the caller lists the findings and what was not checked, as `try` does."""
        self._verbose, self._with_findings = verbose, with_findings
        self._out: Path | None = None
        self._screen = Screen()
        self._live: Live | None = None
        self._started = time.monotonic()
        self._total = 0
        self._device = ""
        self._verdicts: list[TestResult] = []
        self._running: dict[str, _Progress] = {}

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
            case events.JobsStarted(name, ngpu, is_reference):
                self._running[name] = _Progress(ngpu)
                if not self._live:
                    purpose = wording.job_purpose(name) if is_reference else ""
                    kind = "reference, " if is_reference and not purpose else ""
                    self._say("start", "dim", f"{name} ({kind}{plural(ngpu, 'rank')}){purpose and f': {purpose}'}")
            case events.JobProgressed(name, phase, step) if name in self._running:
                self._running[name] = replace(self._running[name], phase=phase, step=step)
            case events.JobsEnded(name):
                self._running.pop(name, None)
            case events.RankOutput(name, rank, line) if self._verbose:
                prefix = self._screen.text(f"[{one_line(name)} rank {rank}] ", "dim")
                for part in printable(line).rstrip("\n").split("\n"):
                    self._screen.say(prefix, part)
            case events.TestJudged(result):
                self._verdict(result)
            case events.RunFinished(out, result):
                self._stop_redrawing()
                print_closing(self._screen, result, out, self._with_findings)

    def _start(self, event: events.RunStarted) -> None:
        self._total, self._device, self._out = event.tests, event.device, event.out
        self._started = time.monotonic()
        self._say(
            "run", "bold", f"{plural(event.tests, 'test')} on {wording.device_name(event.device)}, into {event.out}"
        )
        if self._screen.can_redraw:
            self._live = Live(
                console=self._screen, get_renderable=self._progress, transient=True, redirect_stderr=False
            )
            with self._screen.ignore_write_errors():
                self._live.start(refresh=True)

    def _stop_redrawing(self) -> None:
        if self._live:
            with self._screen.ignore_write_errors():
                self._live.stop()
            self._live = None

    def _verdict(self, test: TestResult) -> None:
        self._verdicts.append(test)
        self._running.pop(test.name, None)
        count = f"[{len(self._verdicts):>{len(str(self._total))}}/{self._total}]"
        facts = [duration(test.seconds)] if test.seconds and not test.cached else []
        facts += wording.marks(test, self._device)
        took = f" ({', '.join(facts)})" if facts else ""
        why = f": {findings.openable(one_line(cause, 400), self._out)}" if (cause := wording.cause(test)) else ""
        self._say(test.status, STATUS_STYLES[test.status], f"{count} {test.name}{took}{why}")
        for lint in findings.lints_of(test):
            if lint.reason != test.reason:
                self._say("lint", "yellow", f"{test.name}: {lint.reason}")
            if self._with_findings and lint.level == "warning":  # One that fails is among the failures.
                print_fields(self._screen, findings.fields(lint, self._out), LABEL_WIDTH)
        for warning in wording.other_warnings(test):
            self._say("warning", "yellow", f"{test.name}: {warning}")

    def _say(self, label: str, style: str, text: str) -> None:
        self._screen.say(Text(label.ljust(LABEL_WIDTH - 1), style), " ", one_line(text, 2000))

    def _progress(self) -> Group:
        """Runs on rich's refresh thread, so it copies the state before reading it."""
        now, verdicts, running = time.monotonic(), list(self._verdicts), list(self._running.items())
        filled = BAR_WIDTH * len(verdicts) // max(self._total, 1)
        bar = "#" * filled + "-" * (BAR_WIDTH - filled) + " " if self._screen.width >= 70 else ""
        so_far = f"  {wording.tally(verdicts)}" if verdicts else ""
        lines = [Text(f"{bar}{len(verdicts)}/{self._total}  {duration(now - self._started)}{so_far}", "bold")]
        room = max(self._screen.height - 4, 1)
        for name, job in running[:room]:
            step = f"step {job.step}, " if job.step else ""
            state = f"  {step}{job.phase}, {plural(job.ngpu, 'rank')}"
            state += f": {purpose}" if (purpose := wording.job_purpose(name)) else ""
            lines.append(
                Text(f"{duration(now - job.started):>11}  ", "dim")
                + self._screen.text(one_line(name))
                + self._screen.text(state.replace("\n", " "), "dim")
            )
        if len(running) > room:
            lines.append(Text(f"{'':13}and {len(running) - room} more", "dim"))
        for line in lines:
            line.no_wrap, line.overflow = True, "crop"
        return Group(*lines)
