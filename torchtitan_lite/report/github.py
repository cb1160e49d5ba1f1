"""summary.md in GitHub's Markdown, and the step summary and annotations of GitHub Actions."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchtitan_lite.core.text import duration, name_list, one_line, printable
from torchtitan_lite.report import findings, wording
from torchtitan_lite.report.console import Screen
from torchtitan_lite.results.model import Finding, RunResult, TestResult

LEVELS = {"failed": "error", "timeout": "error", "inconclusive": "error", "flaky": "warning"}
_MESSAGE_ESCAPES = {"%": "%25", "\n": "%0A"}
_PROPERTY_ESCAPES = {**_MESSAGE_ESCAPES, ":": "%3A", ",": "%2C"}
# GitHub discards a step summary that is larger than 1 MiB.
FAILURES_BYTES = 450_000
CHANGES_BYTES = 20_000
LINTS_BYTES = 50_000
UNCHECKED_BYTES = 50_000
TABLE_BYTES = 400_000
TRACEBACK_LINES = 30

# An underscore inside a word is not markup. `://`, `www.` and `:name:` would become links and emoji.
_MARKUP = re.compile(r"[\\`*\[\]|~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def render_summary(result: RunResult) -> str:
    environment = result.environment
    facts = {
        "torch": environment.torch,
        "Python": environment.python,
        "commit": wording.short_commit(environment.commit or ""),
    }
    facts["artifacts"] = wording.sizes_line(result)
    rows = (_row(test, result.device) for test in wording.worst_first(result.tests))
    blocks = [
        f"## titan-test: {_text(wording.headline(result))}",
        *_changes(result),
        _text("; ".join(f"{name} {value}" for name, value in facts.items() if value)),
        *(f"**Warning:** {_text(warning)}" for warning in result.warnings[:20]),
        *_within(FAILURES_BYTES, map(_failure, wording.problems(result)), "More failures are in report.html."),
        *_unchecked(result),
        *_lints(result),
        "\n".join(
            [
                f"| Test | Status | Ranks | Time | Checks | {wording.MAX_ERROR.capitalize()} | Note |",
                "|---|---|--:|--:|--:|--:|---|",
                *_within(TABLE_BYTES, rows, "\nMore tests are in report.html."),
            ]
        ),
    ]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _changes(result: RunResult) -> list[str]:
    """The answer to a reviewer's question comes first. Tests that share a cause share a row."""
    if not result.against or not (tally := wording.change_tally(result)):
        return []
    rows: dict[tuple[str, ...], list[str]] = {}
    diffs: dict[tuple[str, ...], None] = {}
    for verdict in list(wording.CHANGE_TEXT)[:-1]:
        for test in (test for test in result.tests if test.change and test.change.verdict == verdict):
            rows.setdefault(_change_cells(test), []).append(test.name)
            diffs[tuple(wording.diff_lines(test, 2))] = None
    lines = (f"| {' | '.join(map(_text, [name_list(names), *cells]))} |" for cells, names in rows.items())
    table = [
        "| Tests | Training | From | Why |",
        "|---|---|---|---|",
        *_within(CHANGES_BYTES, lines, "\nMore are in report.html."),
    ]
    packages = name_list(result.against.package_changes, 20)
    return [
        f"**Training {_text(tally)}**",
        f"Packages that differ: {_text(packages)}" if packages else "",
        "\n".join(table) if rows else "",
        *(_fenced("diff", list(diff)) for diff in [diff for diff in diffs if diff][:2]),
    ]


def _change_cells(test: TestResult) -> tuple[str, ...]:
    change = test.change
    assert change
    module = change.module and change.module + (f" ({change.module_class})" if change.module_class else "")
    where = ", ".join(filter(None, [f"step {change.step}" if change.step else None, change.stage, module]))
    detail = wording.change_detail(test)
    why = re.sub(r"^.*? at step \d+[^:]*: ", "", detail) if change.step else detail.partition(": ")[2] or detail
    return (
        wording.CHANGE_TEXT[change.verdict],
        where,
        "float64 shows no difference"
        if change.verdict == "rounding"
        else one_line(re.split(r"; |\. (?=\D)", why)[0], 200),
    )


def _failure(test: TestResult) -> str:
    blocks = [f"### {wording.STATUS_TEXT[test.status].capitalize()}: {_text(test.name)}"]
    blocks.append(_listed(findings.failure_fields(test)))
    if error := wording.traceback_tail(test, TRACEBACK_LINES):
        blocks.append(_fenced("text", error))
    if test.folder:
        blocks.append(f"**Folder:** {_text(test.folder)}")
    if commands := [*filter(None, [test.rerun]), *wording.torchrun_commands(test)]:
        blocks.append(_fenced("sh", commands))
    return "\n\n".join(blocks)


def _listed(fields: Iterable[findings.Field]) -> str:
    """A finding's fields are nested below its cause."""
    return "\n".join(
        f"{'' if label in ('cause', 'also', 'accept') else '  '}- **{label.capitalize()}:** {_text(text)}"
        for label, text in fields
    )


def _unchecked(result: RunResult) -> list[str]:
    items = [f"- **Not checked:** {_text(line)}" for line in wording.unchecked_lines(result.tests)]
    listed = "\n".join(_within(UNCHECKED_BYTES, items, "- More are in report.html."))
    return [f"### {wording.unchecked_count(result.tests)}", listed] if items else []


def _lints(result: RunResult) -> list[str]:
    found = [(test.name, lint) for test in result.tests for lint in findings.lints_of(test)]
    items = [
        f"- **{_text(name)}**: {_text(one.reason)}\n{_listed(findings.fields(one))}".strip() for name, one in found
    ]
    if not items:
        return []
    listed = "\n".join(_within(LINTS_BYTES, items, "- More lints are in report.html."))
    return ["### Lints", listed]


def _row(test: TestResult, run_device: str) -> str:
    cells = [
        test.name,
        wording.status_with_marks(test, run_device),
        str(test.ngpu),
        duration(test.seconds) if test.seconds else "",
        wording.check_count(test),
        wording.max_error_text(test),
        one_line(wording.cause(test) or "; ".join(wording.other_warnings(test) + wording.measurements(test)), 200),
    ]
    return f"| {' | '.join(map(_text, cells))} |"


def _within(budget: int, blocks: Iterable[str], ending: str) -> Iterable[str]:
    for block in blocks:
        budget -= len(block.encode()) + 2
        if budget < 0:
            yield ending
            return
        yield block


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)


def _fenced(language: str, lines: list[str]) -> str:
    body = printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}"


def publish(result: RunResult) -> None:
    """Append the step summary and print annotations. Does nothing outside GitHub Actions."""
    summary_file = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary_file:
        try:
            with open(summary_file, "a", encoding="utf-8") as file:
                file.write("\n" + render_summary(result))
        except OSError as error:
            print(f"warning: GITHUB_STEP_SUMMARY: cannot write {summary_file}: {error.strerror}", file=sys.stderr)
    if summary_file or os.environ.get("GITHUB_ACTIONS") == "true":
        screen = Screen()
        for line in (line for test in wording.worst_first(result.tests) for line in _annotations(test)):
            with screen.ignore_write_errors():
                screen.out(screen.text(line).plain)


def _annotations(test: TestResult) -> Iterator[str]:
    """One for the cause, and one for each other lint that has a line to stand on."""
    problems = findings.problems_of(test) if test.status in LEVELS else []
    for cause in problems[:1]:
        lines = [cause.what, *findings.as_lines(findings.fields(cause)), *[f"rerun: {test.rerun}"] * bool(test.rerun)]
        title = f"{test.name} {wording.STATUS_TEXT[test.status]}"
        yield _annotation(LEVELS[test.status], _line_of(cause) or _line_of_test(test), title, lines)
    for lint in findings.lints_of(test):
        if (place := _line_of(lint)) and not (problems and lint.check == problems[0].check):
            level = "error" if lint.level == "failure" and problems else "warning"
            lines = [lint.what, *findings.as_lines(findings.fields(lint))]
            yield _annotation(level, place, f"{test.name}: {lint.lint}", lines)


def _line_of(finding: Finding) -> dict[str, str]:
    """Empty unless its file is in the checkout."""
    if not finding.place or os.path.isabs(file := _in_workspace(finding.place.path)):
        return {}
    return {"file": file, "line": str(finding.place.line)}


def _line_of_test(test: TestResult) -> dict[str, str]:
    if test.change and test.change.lines:
        return {"file": test.change.lines[0].file, "line": str(test.change.lines[0].line)}
    line = {"line": str(test.suite_line)} if test.suite_line else {}
    return {"file": _in_workspace(test.suite_file), **line} if test.suite_file else {}


def _annotation(level: str, place: dict[str, str], title: str, lines: list[str]) -> str:
    listed = ",".join(f"{key}={_escape(value, _PROPERTY_ESCAPES)}" for key, value in {**place, "title": title}.items())
    message = _escape("\n".join(lines), _MESSAGE_ESCAPES)
    return f"::{level} {listed}::{message}"


def _in_workspace(file: str) -> str:
    """GitHub expects a path relative to the root of the checkout."""
    path, root = Path(os.path.abspath(file)), os.path.abspath(os.environ.get("GITHUB_WORKSPACE") or ".")
    return str(path.relative_to(root)) if path.is_relative_to(root) else file


def _escape(text: str, escapes: dict[str, str]) -> str:
    return printable(text).translate(str.maketrans(escapes))
