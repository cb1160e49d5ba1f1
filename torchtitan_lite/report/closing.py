"""What the terminal shows at the end of a run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from torchtitan_lite.core.folders import REPORT
from torchtitan_lite.core.text import duration, one_line, printable
from torchtitan_lite.report import words
from torchtitan_lite.report.console import Screen
from torchtitan_lite.results.model import RunResult, Status, TestResult

STATUS_STYLES: dict[Status, str] = {
    "failed": "bold red",
    "timeout": "bold red",
    "interrupted": "yellow",
    "flaky": "yellow",
    "passed": "green",
    "xfailed": "dim",
    "skipped": "dim",
}
GAP = 2
SHORTEST_NAME = 24
TRACEBACK_LINES = 7

# A narrow window loses the last of these first.
FIGURES: dict[str, Callable[[TestResult], str]] = {
    "time": lambda test: duration(test.seconds) if test.seconds else "",
    "ranks": lambda test: str(test.ngpu),
    "checks": words.check_count,
    "max error": words.largest_error,
    "loss": words.final_loss,
    "steps": lambda test: str(len(test.steps) or ""),
    "compile": lambda test: duration(test.compile.seconds) if test.compile else "",
}


def print_closing(screen: Screen, result: RunResult, out: Path) -> None:
    """The table, the sizes, and last what a reader of a red run needs first."""
    if result.tests:
        screen.say()
        screen.show(_table(screen, result.tests))
    screen.say()
    if sizes := words.sizes_line(result):
        screen.say(Text("artifacts  ", "dim"), sizes)
    if (out / REPORT).is_file():
        screen.say(Text("report     ", "dim"), one_line(str(out / REPORT)))
    first_with_error: dict[str, str] = {}
    for test in words.failures(result):
        _print_failure(screen, test, out, first_with_error)
    worst = words.worst_first(result.tests)[0].status if result.tests else "skipped"
    screen.say()
    screen.say(screen.text(one_line(words.headline(result)), f"bold {STATUS_STYLES[worst]}"))


def _table(screen: Screen, tests: Sequence[TestResult]) -> Table:
    names = [screen.text(one_line(test.name)) for test in tests]
    longest_name = max(name.cell_len for name in names)
    status_width = max(len("status"), *(len(test.status) for test in tests))
    room = screen.width - status_width - GAP - min(longest_name, max(SHORTEST_NAME, screen.width // 2))

    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("status", no_wrap=True, min_width=status_width)
    table.add_column("test", overflow="fold")
    columns = []
    for title, figure in FIGURES.items():
        cells = [figure(test) for test in tests]
        if not any(cells):
            continue
        room -= max(map(cell_len, [title, *cells])) + GAP
        if room < 0:
            break
        table.add_column(title, justify="right", no_wrap=True)
        columns.append(cells)
    for test, name, *cells in zip(tests, names, *columns, strict=True):
        table.add_row(Text(test.status, STATUS_STYLES[test.status]), name, *cells)
    return table


def _print_failure(screen: Screen, test: TestResult, out: Path, first_with_error: dict[str, str]) -> None:
    def field(label: str, value: str) -> None:
        first, *rest = printable(value).strip("\n").split("\n")
        screen.say(Text(f"  {label:<10}", "dim"), first)
        for line in rest:
            screen.say(Text(f"  {'|':>8}  ", "dim"), line)

    screen.say()
    screen.say(screen.text(f"{test.status.upper()} {one_line(test.name)}", STATUS_STYLES[test.status]))
    field("cause", words.cause(test))
    for failure in words.further_failures(test):
        field("also", failure)
    if error := "\n".join(words.error_ending(test, TRACEBACK_LINES)):
        field("error", f"as in {first_with_error[error]}" if error in first_with_error else error)
        first_with_error.setdefault(error, one_line(test.name))
    if test.folder:
        field("folder", str(out / test.folder))
    for command in words.torchrun_commands(test):
        field("torchrun", command)
    if test.rerun:
        field("rerun", test.rerun)
