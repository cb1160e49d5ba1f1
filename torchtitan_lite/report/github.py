"""The step summary and the annotations of GitHub Actions."""

import os
import sys
from pathlib import Path

from torchtitan_lite.core.text import printable
from torchtitan_lite.report import words
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.summary import render_summary
from torchtitan_lite.results.model import RunResult, TestResult

LEVELS = {"failed": "error", "timeout": "error", "flaky": "warning"}
_MESSAGE_ESCAPES = {"%": "%25", "\n": "%0A"}
_PROPERTY_ESCAPES = {**_MESSAGE_ESCAPES, ":": "%3A", ",": "%2C"}


def publish(result: RunResult) -> None:
    """Does nothing outside GitHub Actions."""
    summary_file = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary_file:
        try:
            with open(summary_file, "a", encoding="utf-8") as file:
                file.write("\n" + render_summary(result))
        except OSError as error:
            print(f"warning: GITHUB_STEP_SUMMARY: cannot write {summary_file}: {error.strerror}", file=sys.stderr)
    if summary_file or os.environ.get("GITHUB_ACTIONS") == "true":
        screen = Screen()
        for test in words.worst_first(result.tests):
            if test.status in LEVELS:
                with screen.tolerating_hangup():
                    screen.out(screen.text(_annotation(test)).plain)


def _annotation(test: TestResult) -> str:
    properties = {}
    if test.suite_file:
        properties["file"] = _in_workspace(test.suite_file)
        if test.suite_line:
            properties["line"] = str(test.suite_line)
    properties["title"] = f"{test.name} {words.STATUS_WORDS[test.status]}"
    listed = ",".join(f"{key}={_escape(value, _PROPERTY_ESCAPES)}" for key, value in properties.items())
    message = words.cause(test) + (f"\nRerun: {test.rerun}" if test.rerun else "")
    return f"::{LEVELS[test.status]} {listed}::{_escape(message, _MESSAGE_ESCAPES)}"


def _in_workspace(file: str) -> str:
    """GitHub places an annotation by its path from the root of the checkout."""
    path, root = Path(os.path.abspath(file)), os.path.abspath(os.environ.get("GITHUB_WORKSPACE") or ".")
    return str(path.relative_to(root)) if path.is_relative_to(root) else file


def _escape(text: str, escapes: dict[str, str]) -> str:
    return printable(text).translate(str.maketrans(escapes))
