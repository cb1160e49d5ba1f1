"""Two runs side by side, in the terminal and as compare.html."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from torchtitan_lite.compare.runs import Effect, RunComparison
from torchtitan_lite.core import text
from torchtitan_lite.core.folders import REPORT, RESULTS
from torchtitan_lite.core.text import one_line, plural
from torchtitan_lite.report import wording
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.html import evenly_spaced, render_page, to_json
from torchtitan_lite.results.model import RunResult, TestResult

MAX_CHARTS = 20
SECTIONS: dict[Effect, tuple[str, str]] = {
    "regression": ("Regressions", "bold red"),
    "improvement": ("Improvements", "bold green"),
    "note": ("Other changes", "bold"),
}


def verdict(comparison: RunComparison) -> str:
    regressed = {change.test for change in comparison.with_effect("regression")}
    if regressed:
        return f"{plural(len(regressed), 'test')} regressed"
    return f"No regression in {plural(len(comparison.pairs), 'test')}"


def print_comparison(screen: Screen, comparison: RunComparison) -> None:
    for effect, (title, style) in reversed(SECTIONS.items()):
        if changes := comparison.with_effect(effect):
            screen.say(screen.text(title, style))
            for change in changes:
                detail = f" ({change.detail})" if change.detail else ""
                screen.say("  ", one_line(f"{change.test}: {change.metric} {change.old} -> {change.new}{detail}"))
            screen.say()
    for caveat in comparison.caveats:
        screen.say(screen.text(one_line(caveat), "yellow"))
    screen.say(screen.text(verdict(comparison), "bold red" if comparison.with_effect("regression") else "bold green"))


def render_comparison(comparison: RunComparison, runs: Sequence[tuple[Path, RunResult]], folder: Path) -> str:
    """`runs` holds (path, result) for the old run, then the new run. Links are relative to `folder`."""
    first_steps: dict[str, int] = {}
    for change in comparison.changes:
        if change.step is not None:
            first_steps[change.test] = min(change.step, first_steps.get(change.test, change.step))
    links = [_test_links(path, run, folder) for path, run in runs]
    curves = [
        {
            "name": new.name,
            "link": links[1].get(new.name),
            "first": {key: _first_difference(old, new, key, step) for key in ("loss", "grad_norm")},
            "old": _steps(old, new, step),
            "new": _steps(new, new, step),
        }
        for old, new in comparison.pairs
        if (step := first_steps.get(new.name)) is not None
    ]
    return render_page(
        "compare.html",
        ["compare.js"],
        {"curves": to_json(curves[:MAX_CHARTS])},
        title=verdict(comparison),
        comparison=comparison,
        sections={effect: title for effect, (title, _) in SECTIONS.items()},
        runs=runs,
        links=links,
        wording=wording,
        text=text,
    )


def _first_difference(old: TestResult, new: TestResult, key: str, start: int) -> int | None:
    """A wrong update shows in the loss only a step later."""
    pairs = (pair for pair in zip(old.steps, new.steps, strict=False) if pair[1].step >= start)
    return next((theirs.step for ours, theirs in pairs if getattr(ours, key) != getattr(theirs, key)), None)


def _test_links(path: Path, run: RunResult, folder: Path) -> dict[str, str]:
    """The address of each test in the run's report.html, relative to `folder`. Empty if the run has no page."""
    page = (path if path.is_dir() else path.parent) / REPORT
    if not page.is_file() or not (path.is_dir() or path.name == RESULTS):
        return {}
    relative = quote(os.fsencode(os.path.relpath(page.resolve(), folder.resolve())))
    return {test.name: f"./{relative}#test={quote(test.name, safe='+')}" for test in run.tests}


def _steps(test: TestResult, spaced_like: TestResult, marked: int) -> list[dict[str, object]]:
    kept = set(evenly_spaced(spaced_like.steps))
    return [
        step.model_dump(include={"step", "job", "loss", "grad_norm"})
        for index, step in enumerate(test.steps)
        if index in kept or step.step in (marked, marked + 1)
    ]
