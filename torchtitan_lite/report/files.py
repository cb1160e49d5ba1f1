"""Writes the reports into an output folder."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torchtitan_lite.core.files import write_atomically
from torchtitan_lite.core.folders import JUNIT, REPORT, SUMMARY
from torchtitan_lite.report.github import render_summary
from torchtitan_lite.report.html import render_html
from torchtitan_lite.report.junit import render_junit
from torchtitan_lite.results.model import RunResult


def write_reports(result: RunResult, out: Path) -> list[str]:
    """Write each report, and return a warning for each that could not be written."""
    renderers = {
        JUNIT: lambda: render_junit(result),
        SUMMARY: lambda: render_summary(result),
        REPORT: lambda: render_html(result, out),
    }
    return write_each(out, renderers)


def write_each(out: Path, renderers: Mapping[str, Callable[[], str]]) -> list[str]:
    warnings = []
    for name, render in renderers.items():
        try:
            write_atomically(out / name, render())
        except Exception as error:  # One broken report must not change the verdicts or stop the others.
            warnings.append(f"{out / name} was not written: {getattr(error, 'strerror', None) or repr(error)}")
    return warnings
